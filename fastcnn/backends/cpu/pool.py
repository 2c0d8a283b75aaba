"""Pooling on the CPU."""

from typing import Any

from ...executor import Buffer, Buffers, ProgramBuilder, Routine
from ...problems import BackwardConfig, PoolProblem
from .. import Kernel
from . import get_vector_width, make_native_kernel
from .launch import make_separable_kernel

# Narrower outputs leave so many lanes unused that transposing is faster.
_MIN_2X2_OUTPUT_WIDTH = 4
_PLAN_NAMES = {  # By the variant's name in `explain`.
    "global": "pool_global",
    "halving": "pool_2x2s2",
    "bands": "pool_row_vectorized",
    "channels": "pool_channel_vectorized",
}


def _is_2x2_stride_2(problem: PoolProblem) -> bool:
    height, width = problem.input_size
    return (
        problem.kernel_size == problem.stride == (2, 2)
        and problem.padding == (0, 0)
        and problem.dilation == (1, 1)
        and problem.output_size == (height // 2, width // 2)
    )


def _list_variants(problem: PoolProblem) -> list[str]:
    if problem.kind == "avg" and problem.is_global:
        return ["global"]
    pixel_size = problem.channels if problem.channels_last else 1
    if 2 * pixel_size >= get_vector_width():
        return ["channels"]
    if (
        pixel_size == 1
        and _is_2x2_stride_2(problem)
        and problem.output_size[1] >= _MIN_2X2_OUTPUT_WIDTH
    ):
        return ["halving", "bands"]
    return ["bands", "channels"] if pixel_size > 1 else ["bands"]


def _make_plan(problem: PoolProblem, variant: str, backward: bool) -> Any:
    return make_native_kernel(
        _PLAN_NAMES[variant], problem, output_size=problem.output_size, backward=backward
    )


def _make_forward_kernel(problem: PoolProblem, variant: str) -> Kernel:
    return make_separable_kernel(f"cpu/{variant}", _make_plan(problem, variant, False), problem)


def _make_backward_kernel(problem: PoolProblem, variant: str) -> Kernel:
    native_kernel = _make_plan(problem, variant, True)

    def emit(builder: ProgramBuilder, grad: Buffer, mask: Buffer | None) -> Buffers:
        grad_input = builder.allocate(problem.input)
        builder.launch(native_kernel, grad, grad_input, mask)
        return (grad_input,)

    return Kernel(f"cpu/{variant}", Routine(problem.device, emit))


def forward(problem: PoolProblem) -> list[Kernel]:
    return [_make_forward_kernel(problem, variant) for variant in _list_variants(problem)]


def backward(problem: PoolProblem, config: BackwardConfig) -> list[Kernel]:
    return [_make_backward_kernel(problem, variant) for variant in _list_variants(problem)]
