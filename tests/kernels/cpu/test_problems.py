"""The C++ kernels, over layouts, instruction sets and thread counts."""

import contextlib

import pytest
import torch

from fastcnn.backends import cpu
from tests.support import cases
from tests.support.kernel_harness import check_problem

ISAS = cpu.supported_isas()


def parametrize_problems(problems):
    return pytest.mark.parametrize("problem", problems, ids=cases.get_test_id)


@contextlib.contextmanager
def use_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def test_the_extension_is_built():
    assert cpu.get_unavailable_reason() is None
    assert ISAS[-1] in ("baseline", "neon")


@parametrize_problems(cases.SMALL)
def test_small_problems(isa, problem):
    with use_threads(1):
        check_problem("cpu", problem)


@parametrize_problems(cases.to_other_layout(cases.SMALL))
def test_small_problems_in_the_other_layout(isa, problem):
    with use_threads(2):
        check_problem("cpu", problem, quick=True)


@parametrize_problems(cases.SMALL)
def test_nonfinite_and_misaligned_data(isa, problem):
    check_problem("cpu", problem, quick=True, nonfinite=True, misaligned=True)


@parametrize_problems(cases.LARGE)
def test_large_problems(problem):
    with use_threads(2):
        check_problem("cpu", problem, kinds=["reals"])


@parametrize_problems(cases.LARGE)
def test_large_problems_on_an_odd_thread_count(isa, problem):
    with use_threads(3):
        check_problem("cpu", problem, quick=True)


@parametrize_problems(cases.to_other_layout(cases.LARGE) + cases.LARGE_LINEAR + cases.LARGE_LOSS)
def test_large_nonfinite_problems_on_one_thread(problem):
    with use_threads(1):
        check_problem("cpu", problem, quick=True, nonfinite=True, misaligned=True)


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 2, 7])
@parametrize_problems(cases.LARGE + cases.to_other_layout(cases.LARGE))
def test_large_problems_in_every_combination(isa, count, problem):
    with use_threads(count):
        check_problem("cpu", problem)
