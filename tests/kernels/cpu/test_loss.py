"""The CPU cross-entropy: its vectorization axes, exp and log, reductions and target check."""

import math

import pytest
import torch

from fastcnn import backends
from tests.support import cases
from tests.support.kernel_harness import check_problem

ULP = torch.finfo(torch.float32).eps


def run_all_kernels(problem, logits, target):
    """Each kernel's loss and grad_logits."""
    kernels = backends.list_kernels("cpu", problem)
    assert kernels
    return [kernel.run(logits, target, None) for kernel in kernels]


@pytest.mark.parametrize("classes", [1, 2, 3, 4, 5, 8, 9, 15, 16])
def test_short_rows_on_both_vectorization_axes(isa, classes):
    problem = cases.make_loss(277, classes, reduction="none", has_weight=True, ignore_index=1)
    assert check_problem("cpu", problem, quick=True) == {"cpu/samples", "cpu/classes", "cpu/scale"}


def test_exp_is_within_two_ulp(isa):
    # Next to a logit of 0 these exponentials vanish from the sum, so grad_logits equals exp(x).
    x = torch.linspace(-87, -17, 20_001)
    logits = torch.stack([torch.zeros_like(x), x], 1)
    problem = cases.make_loss(len(x), 2, reduction="sum")
    for _, grad_logits in run_all_kernels(problem, logits, torch.zeros(len(x), dtype=torch.int64)):
        assert (grad_logits[:, 1] / x.double().exp() - 1).abs().max() <= 2 * ULP


def test_log_is_within_two_ulp(isa):
    # Row n has n + 1 equal classes, and the rest are impossible.
    logits = torch.full((500, 500), -math.inf).triu(1)
    problem = cases.make_loss(500, 500, reduction="none")
    expected = torch.arange(1, 501).double().log()
    for loss, _ in run_all_kernels(problem, logits, torch.zeros(500, dtype=torch.int64)):
        assert ((loss - expected).abs() <= 2 * ULP * expected).all()


@pytest.mark.parametrize(("batch", "classes"), [(1_000_000, 2), (1, 100_000)])
def test_long_sums_of_equal_terms_do_not_drift(isa, batch, classes):
    logits = torch.full((batch, classes), -0.7)
    logits[:, 0] = 0
    expected = -logits[0].double().log_softmax(0)[0]
    target = torch.zeros(batch, dtype=torch.int64)
    for loss, _ in run_all_kernels(cases.make_loss(batch, classes), logits, target):
        assert abs(loss / expected - 1) <= 8 * ULP


@pytest.mark.parametrize("bad", [3, -1, 2**32, 2**32 - 100])
@pytest.mark.parametrize("batch", [5, 70_000])
def test_the_first_bad_target_is_named(isa, set_threads, batch, bad):
    set_threads(3)
    target = torch.zeros(batch, dtype=torch.int64)
    target[batch // 2], target[-1] = bad, 7
    kernels = backends.list_kernels("cpu", cases.make_loss(batch, 3, has_weight=True))
    assert kernels
    for kernel in kernels:
        with pytest.raises(IndexError, match=rf"^Target {bad} is out of bounds\.$"):
            kernel.run(torch.zeros(batch, 3), target, torch.ones(3))


def test_an_ignore_index_is_compared_in_all_its_bits(isa):
    problem = cases.make_loss(2, 3, reduction="none", ignore_index=2**32 + 1)
    for loss, _ in run_all_kernels(problem, torch.zeros(2, 3), torch.tensor([1, 2**32 + 1])):
        assert loss.tolist() == pytest.approx([math.log(3), 0])
