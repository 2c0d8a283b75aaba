"""The C++ kernels of group norm, layer norm, scale and upsample."""

import pytest
import torch
import torch.nn.functional as F

import fastcnn
from fastcnn import backends, ops
from tests.support.affine_cases import (
    AFFINE,
    LARGE_AFFINE,
    LARGE_UPSAMPLE,
    UPSAMPLE,
    list_both_layouts,
)
from tests.support.calls import assert_close
from tests.support.kernel_harness import check_problem

from .test_problems import parametrize_problems, use_threads

SMALL = list_both_layouts(AFFINE + UPSAMPLE)
LARGE = list_both_layouts(LARGE_AFFINE + LARGE_UPSAMPLE)


@parametrize_problems(SMALL)
def test_small_problems(isa, problem):
    with use_threads(1):
        assert check_problem("cpu", problem) == {f"cpu/{problem.op_name}"}
        check_problem("cpu", problem, quick=True, nonfinite=True, misaligned=True)
    assert backends.list_kernels("cpu", problem)[0].is_batch_separable


@parametrize_problems(LARGE)
def test_large_problems(isa, problem):
    for thread_count, kind in ((2, "offset" if problem.saved else "integers"), (3, "reals")):
        with use_threads(thread_count):
            check_problem("cpu", problem, quick=True, kinds=[kind])


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 2, 7])
@parametrize_problems(LARGE)
def test_large_problems_in_every_combination(isa, count, problem):
    with use_threads(count):
        check_problem("cpu", problem)


@pytest.mark.parametrize(
    "mode", [("nearest", None), ("bilinear", False), ("bilinear", True)], ids=str
)
def test_upsample_reads_the_coordinates_that_torch_reads(mode):
    """Rounding decides the nearest pixel. On a long row, torch's own bilinear kernels differ by an
    ulp of the coordinate from layout to layout."""
    targets = [((2, size), None) for size in (*range(1, 60), 1999)]
    targets += [(None, (1, factor)) for factor in (0.7, 1.05, 1.1, 1.3, 2.6, 3, 10 / 3)]
    for width in (23, 26, 1000) if mode[0] == "nearest" else (23, 26):
        x = torch.randn(1, 2, 2, width)
        for target in targets:
            with fastcnn.use_backend("cpu"):
                actual = ops.upsample(x, *target, *mode)
            assert_close(actual, F.interpolate(x, *target, *mode))
