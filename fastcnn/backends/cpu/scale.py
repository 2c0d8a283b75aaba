"""The broadcast multiply and add on the CPU."""

from ...problems import BackwardConfig, Pair, ScaleProblem
from .. import Kernel
from .affine import list_backward_kernels, list_forward_kernels


def _get_strides(problem: ScaleProblem) -> dict[str, Pair]:
    return dict(zip(("scale_strides", "shift_strides"), problem.factor_strides, strict=True))


def forward(problem: ScaleProblem) -> list[Kernel]:
    return list_forward_kernels(problem, **_get_strides(problem))


def backward(problem: ScaleProblem, config: BackwardConfig) -> list[Kernel]:
    return list_backward_kernels(problem, config, **_get_strides(problem))
