"""Describes the launch of a native CPU kernel: its operands, and the results to allocate."""

from collections.abc import Hashable
from typing import Any

from ...executor import Buffer, Buffers, ProgramBuilder, Routine
from ...problems import BackwardConfig, ConvProblem, Problem
from .. import Kernel
from . import get_isa, load_extension

# The position of ForwardOperand::kPrepared: see csrc/cpu/runtime/operands.h.
_PREPARED_INDEX = 10
_NORM_INDEX = 3  # Of the first operand after x, weight and bias.


class ForwardRoutine(Routine):
    """`native_kernel` takes the operands, with the two results inserted at `result_index`."""

    def __init__(self, native_kernel: object, problem: Problem, result_index: int = 3) -> None:
        def emit(builder: ProgramBuilder, *operands: Buffer | None) -> Buffers:
            output = builder.allocate(problem.output, problem.slack_bytes)
            results = output, builder.allocate(problem.saved)
            before, after = operands[:result_index], operands[result_index:]
            builder.launch(native_kernel, *before, *results, *after)
            return results

        super().__init__(problem.device, emit)
        self.native_kernel = native_kernel


class PreparedRoutine(Routine):
    """A conv or linear layer whose work on the weights alone is a launch that can be folded.

    Two kernels with equal `format_key`s prepare the same weights in the same way.
    """

    def __init__(self, native_kernel: object, problem: Problem, format_key: Hashable) -> None:
        key = get_isa(), format_key

        def emit_launch(
            builder: ProgramBuilder,
            kernel: object,
            operands: Buffers,
            output: Buffer | None,
            prepared: Buffer,
        ) -> None:
            arguments = *operands[:3], output, None, *operands[3:]
            builder.launch(
                kernel, *arguments, *[None] * (_PREPARED_INDEX - len(arguments)), prepared
            )

        def emit(builder: ProgramBuilder, *operands: Buffer | None) -> Buffers:
            preparation, size = load_extension().make_preparation(native_kernel)

            def emit_preparation(
                inner: ProgramBuilder, result: Buffer, *weights: Buffer | None
            ) -> None:
                emit_launch(inner, preparation, weights, None, result)

            indices = problem.weight_indices
            weights = [each if index in indices else None for index, each in enumerate(operands)]
            prepared = builder.fold(key, emit_preparation, problem.make_spec(size), *weights)
            output = builder.allocate(problem.output, problem.slack_bytes)
            # `prepared` replaces a norm's vectors, and reading each one's address takes time.
            required = [
                None if i >= _NORM_INDEX and i in indices else each
                for i, each in enumerate(operands)
            ]
            emit_launch(builder, native_kernel, tuple(required), output, prepared)
            return output, None

        super().__init__(problem.device, emit)


def make_separable_kernel(
    name: str, native_kernel: object, problem: Problem, format_key: Hashable = None, **traits: Any
) -> Kernel:
    """Returns a forward kernel that computes each image on its own.

    With a `format_key`, it prepares constant weights once: see `PreparedRoutine`.
    """
    routine = (
        PreparedRoutine(native_kernel, problem, (name, format_key))
        if format_key is not None and problem.has_constant_weights
        else ForwardRoutine(native_kernel, problem)
    )
    return Kernel(name, routine, is_batch_separable=True, **traits)


def get_conv_format_key(problem: ConvProblem) -> Hashable:
    """Returns what prepared weights depend on besides the algorithm and the weights' tensors."""
    return problem.groups, problem.weight_channels_last, getattr(problem, "eps", None)


def make_backward_routine(
    native_kernel: object, problem: Problem, config: BackwardConfig
) -> Routine:
    """`native_kernel` takes the backward kernel's arguments, then one gradient per operand."""

    def emit(builder: ProgramBuilder, *arguments: Buffer | None) -> Buffers:
        gradients = tuple(map(builder.allocate, problem.select_gradient_specs(config.output_mask)))
        builder.launch(native_kernel, *arguments, *gradients)
        return gradients

    return Routine(problem.device, emit)
