"""The kernels that read or write batch-blocked activations."""

from typing import Any

from ...problems import BackwardConfig, BlockedProblem, ConvProblem, DropoutProblem
from .. import Kernel
from . import conv, dropout, make_native_kernel
from .launch import ForwardRoutine, make_backward_routine


def _make_native_kernel(problem: BlockedProblem, direction: str, **options: Any) -> object:
    options |= {"input_blocked": problem.input_blocked, "output_blocked": problem.output_blocked}
    return make_native_kernel(f"{problem.plain.op_name}_{direction}", problem.plain, **options)


def _get_name(problem: BlockedProblem) -> str:
    return conv.PATCHES.name if isinstance(problem.plain, ConvProblem) else "cpu/gemm"


def forward(problem: BlockedProblem) -> list[Kernel]:
    if isinstance(problem.plain, DropoutProblem):
        image_size = problem.plain.output.numel // problem.plain.shape[0]
        return [dropout.make_kernel(problem, problem.plain.p, (image_size, problem.block_size))]
    native_kernel = _make_native_kernel(problem, "forward")
    return [Kernel(_get_name(problem), ForwardRoutine(native_kernel, problem))]


def backward(problem: BlockedProblem, config: BackwardConfig) -> list[Kernel]:
    if isinstance(problem.plain, DropoutProblem):
        return forward(problem)
    native_kernel = _make_native_kernel(problem, "backward", **conv.get_backward_options(config))
    return [Kernel(_get_name(problem), make_backward_routine(native_kernel, problem, config))]
