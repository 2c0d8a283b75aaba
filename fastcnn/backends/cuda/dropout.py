"""Dropout. The kernel reads its seed from device memory, so a CUDA graph can replay it."""

import math

from ...problems import BackwardConfig, DropoutProblem
from .. import Kernel
from . import make_struct
from .launch import make_forward_routine, make_native_kernel


def forward(problem: DropoutProblem) -> list[Kernel]:
    images, channels, *size = problem.shape if problem.channels_last else (1, 1, *problem.shape)
    shape = make_struct(
        "DropoutShape",
        dtype=problem.dtype,
        images=images,
        pixels=math.prod(size),
        channels=channels,
        threshold=problem.threshold,
        scale=problem.scale,
    )
    native_kernel = make_native_kernel("apply_dropout", problem, shape)
    return [Kernel("cuda/philox", make_forward_routine(native_kernel, problem))]


def backward(problem: DropoutProblem, config: BackwardConfig) -> list[Kernel]:
    return forward(problem)
