"""Runs every kernel that a backend lists for a problem, against float64."""

import contextlib
import dataclasses

import torch

from fastcnn.problems.affine import AffineProblem

from . import memory
from .data import DataGenerator
from .kernel_checker import KernelChecker, UpsampleKernelChecker
from .norm_checkers import AffineKernelChecker, NormKernelChecker

_CHECKERS = {
    "norm": NormKernelChecker,
    "upsample": UpsampleKernelChecker,
    **dict.fromkeys(("group_norm", "layer_norm", "scale"), AffineKernelChecker),
}


def check_problem(
    backend, problem, *, quick=False, nonfinite=False, misaligned=False, kinds=None, only=None
):
    """Checks both passes, and returns the names of the kernels that ran.

    quick       one kind of data, training only, all gradients at once, no repeat: for emulators
    nonfinite   data with NaN and infinities instead of the finite kinds
    misaligned  every argument starts one element past an aligned address
    kinds       the `DataGenerator` kinds to use, which overrides `quick` and `nonfinite`
    only        a function from a list of kernels to those to run
    """
    if kinds is None and nonfinite:
        kinds = ("nonfinite", "-inf") if problem.op_name in ("pool", "loss") else ("nonfinite",)
    elif kinds is None and quick:
        kinds = ("reals",) if problem.op_name == "loss" else ("integers",)
    elif kinds is None and (
        problem.op_name in ("group_norm", "layer_norm")
        or (problem.op_name == "norm" and problem.statistics == "batch")
    ):
        kinds = ("integers", "reals", "offset")
    trains = not isinstance(problem, AffineProblem) or problem.supports_backward
    problem = dataclasses.replace(problem, training=trains)
    checker = _CHECKERS.get(problem.op_name, KernelChecker)
    names = set()
    with _use_problem_flags(problem), memory.poison_allocations() as assert_guards_intact:
        for kind in kinds or ("integers", "reals"):
            check = checker(backend, DataGenerator(problem, kind), quick, misaligned, only or list)
            check.assert_guards_intact = assert_guards_intact
            check.forward(problem)
            if trains and not quick:
                check.forward(dataclasses.replace(problem, training=False))
            if trains:
                check.backward()
            names |= check.names
    return names


@contextlib.contextmanager
def use_gpu_flags(*, tf32):
    """Makes cuDNN deterministic, and sets whether cuDNN and cuBLAS may use TF32."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    before = cudnn.deterministic, cudnn.allow_tf32, matmul.allow_tf32
    cudnn.deterministic, cudnn.allow_tf32, matmul.allow_tf32 = True, tf32, tf32
    try:
        yield
    finally:
        cudnn.deterministic, cudnn.allow_tf32, matmul.allow_tf32 = before


@contextlib.contextmanager
def _use_problem_flags(problem):
    tf32, cudnn = getattr(problem, "tf32", False), torch.backends.cudnn
    # cuDNN's 5x5 weight gradient uses a Winograd algorithm with a relative error of 1e-3.
    is_inaccurate = (
        problem.op_name == "conv"
        and problem.kernel_size == (5, 5)
        and problem.dtype == torch.float32
    )
    before, cudnn.enabled = cudnn.enabled, tf32 or not is_inaccurate
    try:
        with (
            use_gpu_flags(tf32=tf32) if problem.device.type == "cuda" else contextlib.nullcontext()
        ):
            yield
    finally:
        cudnn.enabled = before
