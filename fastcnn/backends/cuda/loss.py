"""Softmax cross-entropy."""

from typing import Any

from ...executor import Buffer, Buffers, ProgramBuilder, Routine
from ...problems import BackwardConfig, LossProblem
from .. import Kernel
from . import load_extension, make_struct
from .launch import make_forward_routine, make_native_kernel, make_workspace_spec

# Up to these sizes, a single block is faster than several blocks and a reduction launch.
_ONE_BLOCK_LOGITS = 8192
_ONE_BLOCK_ROWS = 512
# Shorter rows are always faster in registers or shared memory.
_MIN_STREAMED_CLASSES = 1024
# The kernels' offsets within one sample are 32-bit.
_MAX_SAMPLE_LOGITS = 2**30


def _make_shape(problem: LossProblem, method: str = "resident") -> Any:
    return make_struct(
        "LossShape",
        dtype=problem.dtype,
        method=getattr(load_extension().LossMethod, method),
        reduction=getattr(load_extension().Reduction, problem.reduction),
        batch_size=problem.batch_size,
        positions=problem.positions,
        classes=problem.classes,
        soft_target=problem.soft_target,
        ignore_index=problem.ignore_index,
        smoothing=problem.smoothing,
    )


def forward(problem: LossProblem) -> list[Kernel]:
    if problem.classes * problem.positions > _MAX_SAMPLE_LOGITS:
        return []
    row_count = problem.batch_size * problem.positions
    fits_one_block = row_count <= _ONE_BLOCK_ROWS and problem.input.numel <= _ONE_BLOCK_LOGITS
    workspace = None
    if problem.reduction != "none" and not fits_one_block:
        workspace = make_workspace_spec(problem, load_extension().LOSS_WORKSPACE_FLOATS)

    def make_kernel(method: str) -> Kernel:
        native_kernel = make_native_kernel("loss_forward", problem, _make_shape(problem, method))
        routine = make_forward_routine(native_kernel, problem, problem.saved, workspace)
        return Kernel(f"cuda/{method}", routine)

    may_stream = problem.positions > 1 or problem.classes >= _MIN_STREAMED_CLASSES
    return (
        [make_kernel("resident"), make_kernel("streamed")]
        if may_stream
        else [make_kernel("resident")]
    )


def backward(problem: LossProblem, config: BackwardConfig) -> list[Kernel]:
    if problem.classes * problem.positions > _MAX_SAMPLE_LOGITS:
        return []
    in_place = config.frees_saved and problem.saved == problem.input
    native_kernel = make_native_kernel("loss_backward", problem, _make_shape(problem))

    def emit(builder: ProgramBuilder, grad: Buffer, saved: Buffer) -> Buffers:
        grad_logits = saved if in_place else builder.allocate(problem.input)
        builder.launch(native_kernel, grad, saved, grad_logits)
        return grad_logits, None, None

    return [Kernel("cuda/scale", Routine(problem.device, emit))]
