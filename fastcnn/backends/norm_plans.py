"""Launch logic of the norms and of `scale` that several backends share."""

import math
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from ..activations import compute_gradient_from_output
from ..executor import Buffer, Buffers, ProgramBuilder, Routine
from ..problems import BackwardConfig, NormProblem
from ..problems.affine import AffineProblem

# Without statistics the op is elementwise, so the input is viewed as rows of at most this length.
_MAX_ROW_LENGTH = 2**20


class Extents(NamedTuple):
    """The input's shape when viewed as a contiguous 3-D array."""

    outer: int
    channels: int
    inner: int


def compute_extents(problem: NormProblem) -> Extents:
    if problem.statistics == "none":
        inner = math.gcd(problem.input.numel // problem.batch_size, _MAX_ROW_LENGTH)
        return Extents(problem.input.numel // inner, 1, inner)
    if problem.channels_last and problem.channels > 1:
        return Extents(problem.reduction_size, problem.channels, 1)
    return Extents(problem.batch_size, problem.channels, problem.pixels)


def get_written_gradients(
    problem: AffineProblem, config: BackwardConfig
) -> tuple[bool, bool, bool, bool]:
    """Which of dx, dweight, dbias and dresidual a kernel writes. The others are aliases."""
    dx, dweight, dbias, dresidual, *_ = config.output_mask
    has_activation = problem.activation != "none"
    if problem.scales_input:
        return dx, dweight, dbias, dresidual and has_activation
    return (dx or dresidual) and has_activation, dweight, dbias, False


def make_backward_routine(
    problem: AffineProblem, config: BackwardConfig, emit_launch: Callable[..., object]
) -> Routine:
    """`emit_launch` takes the builder, the kernel's arguments, then the four written gradients."""
    is_written = get_written_gradients(problem, config)
    specs = [
        spec if flag else None for spec, flag in zip(problem.operands, is_written, strict=False)
    ]

    def emit(builder: ProgramBuilder, grad: Buffer, *saved: Buffer | None) -> Buffers:
        dx, dweight, dbias, dresidual = map(builder.allocate, specs)
        if any(is_written):
            emit_launch(builder, grad, *saved, dx, dweight, dbias, dresidual)
        dz = (dresidual if problem.scales_input else dx) or grad
        gradients = dx if problem.scales_input else dz, dweight, dbias, dz, None, None
        pairs = zip(gradients, config.output_mask, strict=False)
        return tuple(gradient if is_required else None for gradient, is_required in pairs)

    if (
        isinstance(problem, NormProblem)
        and problem.uses_output_as_mask
        and problem.activation != "relu"
    ):
        return _make_aten_backward_routine(problem, config)
    return Routine(problem.device, emit)


def _make_aten_backward_routine(problem: NormProblem, config: BackwardConfig) -> Routine:
    """The GPU's batch norm kernels read only a ReLU's output. For any other activation the whole
    pass is one elementwise operator of torch's."""

    def compute_dz(grad: Tensor, y: Tensor) -> Tensor:
        return problem.input.to_layout(compute_gradient_from_output(grad, y, problem.activation))

    def emit(builder: ProgramBuilder, grad: Buffer, *saved: Buffer | None) -> Buffers:
        *_, y, _stats = saved
        dz = builder.call(compute_dz, grad, y, result=problem.input)
        return tuple(dz if is_required else None for is_required in config.output_mask)

    return Routine(problem.device, emit)


def needs_channel_reduction(problem: NormProblem, config: BackwardConfig) -> bool:
    """Whether a backward pass sums over each channel."""
    dx, dweight, dbias, *_ = config.output_mask
    return dweight or dbias or (dx and problem.statistics == "batch")
