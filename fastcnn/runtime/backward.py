"""Differentiates an execution plan: the reverse traversal, and the program that it emits."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..executor import Buffer, Buffers, ProgramBuilder
from ..problems import TensorSpec
from .step import Step


class SavedItem(NamedTuple):
    """An argument of a backward pass, as a region of one of the saved tensors."""

    tensor_index: int
    offset: int  # In bytes.
    spec: TensorSpec
    # The value that a second derivative reaches through it, if autograd does not know its history.
    hidden_value: int | None


class ForwardRecord(Protocol):
    """What a forward pass leaves for its backward passes."""

    input_specs: Sequence[TensorSpec | None]
    steps: Sequence[Step]
    value_specs: Mapping[int, TensorSpec | None]
    saved_specs: Sequence[TensorSpec]
    saved_items: Sequence[tuple[SavedItem | None, ...]]  # For each step.
    hidden_items: Sequence[SavedItem]


def propagate_gradients[Gradient](
    record: ForwardRecord,
    initial: Iterable[tuple[int | None, Gradient | None]],
    run_step: Callable[[Step, Gradient, tuple[SavedItem | None, ...]], Sequence[Gradient | None]],
    accumulate: Callable[[dict[int, Gradient], int, Gradient], None],
) -> list[Gradient | None]:
    """Runs the steps in reverse from the `initial` gradients of values. Returns the inputs'."""
    gradients: dict[int, Gradient] = {}

    def add_gradients(pairs: Iterable[tuple[int | None, Gradient | None]]) -> None:
        for value, gradient in pairs:
            if value is not None and gradient is not None:
                accumulate(gradients, value, gradient)

    add_gradients(initial)
    for step, items in zip(reversed(record.steps), reversed(record.saved_items), strict=True):
        if step.output in gradients and any(step.output_mask):
            results = run_step(step, gradients.pop(step.output), items)
            add_gradients(zip(step.operands, results, strict=True))
    return [gradients.get(value) for value in range(len(record.input_specs))]


class BackwardEmitter:
    """With `frees_saved`, no later pass reads the saved tensors, so kernels may overwrite them."""

    def __init__(self, record: ForwardRecord, builder: ProgramBuilder, frees_saved: bool) -> None:
        self.record, self.builder, self.frees_saved = record, builder, frees_saved
        self.is_cacheable = True
        self.saved: list[Buffer] = []

    def emit(self, grad: Buffer | None, handle_grad: Buffer | None, *saved: Buffer) -> Buffers:
        """Returns the gradient of each of the plan's inputs."""
        self.saved = list(map(self._restore_saved, saved, self.record.saved_specs))
        initial = [(self.record.steps[-1].output, grad), *self._split_handle_grad(handle_grad)]
        gradients = propagate_gradients(self.record, initial, self._emit_step, self._accumulate)
        # Autograd copies a tensor that two leaves receive, but would let each keep a view of one.
        first_views: dict[Buffer, Buffer] = {}
        return tuple(
            self.builder.call(Tensor.clone, gradient, result=gradient.spec)
            if gradient and first_views.setdefault(gradient.locate()[0], gradient) is not gradient
            else gradient
            for gradient in gradients
        )

    def _restore_saved(self, buffer: Buffer, expected: TensorSpec) -> Buffer:
        """Saved-tensor hooks, and assignments to `.data`, can change a tensor after it is saved."""
        if buffer.spec._replace(strides=expected.strides) != expected:
            raise RuntimeError(
                f"a tensor saved for backward as {expected} has become {buffer.spec}"
            )
        return self.builder.convert(buffer, expected)

    def _split_handle_grad(self, handle_grad: Buffer | None) -> Iterator[tuple[int | None, Buffer]]:
        if handle_grad is None:
            return
        handle_grad, offset = self.builder.convert(handle_grad, handle_grad.spec.as_dense()), 0
        for item in self.record.hidden_items:
            spec = handle_grad.spec.reshape(item.spec.shape)
            yield item.hidden_value, Buffer(spec, base=handle_grad, offset=offset)
            offset += spec.nbytes

    def _get_region(self, item: SavedItem) -> Buffer:
        root = self.saved[item.tensor_index]
        is_whole = (item.spec.shape, item.spec.dtype) == (root.spec.shape, root.spec.dtype)
        return root if is_whole else Buffer(item.spec, base=root, offset=item.offset)

    def _emit_step(self, step: Step, grad: Buffer, items: tuple[SavedItem | None, ...]) -> Buffers:
        op, problem, builder = step.op, step.plan.problem, self.builder
        if compute := op.bind_view_gradients(problem):
            pairs = zip(op.get_gradient_specs(problem, grad.spec), step.output_mask, strict=True)
            views = [
                _get_view_spec(spec, grad.spec) if spec and mask else None for spec, mask in pairs
            ]
            return builder.run(compute, (grad,), views)
        required = {index for index, is_required in enumerate(step.output_mask) if is_required}
        if op.get_passthrough_index(problem) == 0 and required <= {
            0,
            op.get_duplicate_index(problem),
        }:
            grad.may_be_aliased |= len(required) > 1
            return tuple(grad if is_required else None for is_required in step.output_mask)
        selection = step.plan.select_backward(step.output_mask, self.frees_saved, grad.spec)
        self.is_cacheable &= selection.is_cacheable
        saved = [item and self._get_region(item) for item in items[: problem.saved_tensor_count]]
        arguments = builder.convert(grad, selection.grad_spec), *saved
        specs = problem.select_gradient_specs(step.output_mask)
        gradients = list(builder.run(selection.kernel.run, arguments, specs))
        for index, spec in enumerate(op.get_gradient_specs(problem, grad.spec)):
            if specs[index] is None or spec is None:
                gradients[index] = None
            elif index == op.get_passthrough_index(problem):
                gradients[index] = grad
            elif index == op.get_duplicate_index(problem) and gradients[0] is not None:
                # A callback may return one tensor twice, which two buffers would conceal.
                gradients[index] = builder.convert(gradients[0], spec)
            else:
                gradients[index] = builder.convert(gradients[index], spec)
        for gradient in filter(None, gradients):
            gradient.may_be_aliased |= gradients.count(gradient) > 1
        return tuple(gradients)

    def _accumulate(self, gradients: dict[int, Buffer], value: int, gradient: Buffer) -> None:
        spec = self.record.value_specs[value]
        assert spec is not None
        if gradient.spec.shape != spec.shape:
            gradient = self.builder.convert(gradient, spec.as_dense())
        elif gradient.spec.dtype != spec.dtype:
            gradient = self.builder.convert(
                gradient, spec.as_dense().match_axis_order(gradient.spec)
            )
        previous = gradients.pop(value, None)
        if previous is None:
            gradients[value] = gradient
            return
        # As in autograd, the sum has the first term's layout, unless that term is expanded.
        terms = (previous, gradient) if 0 not in previous.spec.strides else (gradient, previous)
        total_spec = spec.as_dense().match_axis_order(terms[0].spec)
        pending = {other.locate()[0] for other in gradients.values()}
        for total, other in terms, terms[::-1]:
            is_private = total.is_allocated and not total.may_be_aliased and total not in pending
            if is_private and total_spec.has_layout(total.spec.strides):
                self.builder.call(Tensor.add_, total, other)
                break
        else:
            total = self.builder.allocate(total_spec)
            self.builder.call(_add_into, total, *terms)
        gradients[value] = total


def _get_view_spec(spec: TensorSpec, base: TensorSpec) -> TensorSpec:
    """A view with more elements than its base is expanded. Its strides then say only that, so
    every consumer copies it."""
    return spec._replace(strides=(0,) * len(spec.shape)) if spec.numel > base.numel else spec


def _add_into(total: Tensor, first: Tensor, second: Tensor) -> Any:
    return torch.add(first, second, out=total)
