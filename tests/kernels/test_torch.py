"""The torch backend. It must follow the kernel contract, so that backends can be mixed by pass."""

import dataclasses

import pytest
import torch

from tests.support import affine_cases, cases
from tests.support.kernel_harness import check_problem


@pytest.mark.parametrize("problem", cases.SMALL, ids=cases.get_test_id)
def test_small_problems(problem):
    check_problem("torch", problem)
    check_problem("torch", problem, quick=True, nonfinite=True, misaligned=True)


@pytest.mark.parametrize("problem", cases.to_other_layout(cases.SMALL), ids=cases.get_test_id)
def test_the_other_layout(problem):
    check_problem("torch", problem, quick=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize("problem", cases.SMALL[1::3], ids=cases.get_test_id)
def test_other_types(problem, dtype):
    problem = dataclasses.replace(problem, dtype=dtype)
    check_problem("torch", problem, quick=True, kinds=["integers", "reals"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("problem", affine_cases.AFFINE, ids=cases.get_test_id)
def test_affine_problems(problem, dtype):
    problem = dataclasses.replace(problem, dtype=dtype, channels_last=dtype != torch.float32)
    check_problem("torch", problem, kinds=["reals"])


@pytest.mark.parametrize("problem", affine_cases.UPSAMPLE, ids=cases.get_test_id)
def test_upsample_problems(problem):
    check_problem("torch", problem)
