"""Nearest-neighbour and bilinear resizing on the CPU."""

from ...problems import BackwardConfig, UpsampleProblem
from .. import Kernel
from . import make_native_kernel
from .launch import make_backward_routine, make_separable_kernel


def forward(problem: UpsampleProblem) -> list[Kernel]:
    native_kernel = make_native_kernel("upsample", problem, backward=False)
    return [make_separable_kernel("cpu/upsample", native_kernel, problem)]


def backward(problem: UpsampleProblem, config: BackwardConfig) -> list[Kernel]:
    native_kernel = make_native_kernel("upsample", problem, backward=True)
    return [Kernel("cpu/upsample", make_backward_routine(native_kernel, problem, config))]
