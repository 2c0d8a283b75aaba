"""Dropout on the CPU."""

from ...problems import BackwardConfig, DropoutProblem, Pair, Problem
from .. import Kernel
from . import make_native_kernel
from .launch import ForwardRoutine


def make_kernel(problem: Problem, p: float, matrix: Pair) -> Kernel:
    """In memory, the tensor is a stack of such matrices, each transposed from row-major order."""
    options = {"size": problem.output.numel, "p": p, "matrix": matrix}
    return Kernel(
        "cpu/dropout", ForwardRoutine(make_native_kernel("dropout", problem, **options), problem)
    )


def forward(problem: DropoutProblem) -> list[Kernel]:
    matrix = 1, problem.output.numel
    if problem.channels_last:
        _, channels, height, width = problem.shape
        matrix = height * width, channels
    return [make_kernel(problem, problem.p, matrix)]


def backward(problem: DropoutProblem, config: BackwardConfig) -> list[Kernel]:
    return forward(problem)
