"""Cross-entropy on the CPU."""

import torch

from ...executor import Buffer, Buffers, ProgramBuilder, Routine
from ...problems import BackwardConfig, LossProblem
from .. import Kernel
from . import get_vector_width, make_native_kernel
from .launch import ForwardRoutine

# For rows of up to this many vectors, horizontal reductions cost more than a transpose.
_MAX_TRANSPOSED_ROW_VECTORS = 4


def _list_vector_axes(problem: LossProblem) -> list[str]:
    """Return the axes that the kernel can vectorize over, fastest first."""
    if problem.classes > torch.iinfo(torch.int32).max:
        return []
    if problem.positions > 1:
        return ["samples"]
    return (
        ["samples", "classes"]
        if problem.classes <= _MAX_TRANSPOSED_ROW_VECTORS * get_vector_width()
        else ["classes"]
    )


def _make_forward_kernel(problem: LossProblem, vector_axis: str) -> Kernel:
    native_kernel = make_native_kernel("loss_forward", problem, vector_axis=vector_axis)
    return Kernel(f"cpu/{vector_axis}", ForwardRoutine(native_kernel, problem))


def forward(problem: LossProblem) -> list[Kernel]:
    return [
        _make_forward_kernel(problem, vector_axis) for vector_axis in _list_vector_axes(problem)
    ]


def backward(problem: LossProblem, config: BackwardConfig) -> list[Kernel]:
    native_kernel = make_native_kernel("loss_backward", problem)

    def emit(builder: ProgramBuilder, grad: Buffer, saved: Buffer) -> Buffers:
        grad_logits = saved if config.frees_saved else builder.allocate(problem.input)
        builder.launch(native_kernel, grad, saved, grad_logits)
        return grad_logits, None, None

    return [Kernel("cpu/scale", Routine(problem.device, emit))]
