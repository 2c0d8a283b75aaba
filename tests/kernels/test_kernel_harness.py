"""The kernel harness must detect each fault that is injected into a correct kernel."""

import dataclasses

import pytest
import torch

from fastcnn import backends
from fastcnn.problems import ACTIVATIONS
from tests.support import cases
from tests.support.kernel_harness import check_problem

PROBLEM = cases.make_conv(2, 3, 12, 8, 3, "max")


def corrupt_last_element(problem, arguments, results):
    results[0][-1, -1, -1, -1] += 1e-2


def scale_output(problem, arguments, results):
    results[0].mul_(1 + 2e-5)


def select_last_argmax(problem, arguments, results):
    x, weight, bias = arguments
    windows = torch.conv2d(x, weight, bias).unfold(2, 2, 2).unfold(3, 2, 2).flatten(4)
    results[1].copy_((3 - windows.flip(-1).argmax(-1)).masked_fill(results[0] <= 0, 255))


def leave_mask_unwritten(problem, arguments, results):
    results[1] = problem.saved.empty()


def leave_output_unwritten(problem, arguments, results):
    results[0] = problem.output.empty()


def overwrite_input(problem, arguments, results):
    arguments[1].neg_()


def write_past_the_end(problem, arguments, results):
    problem.output.empty().as_strided((problem.output.numel + 1,), (1,)).zero_()


def change_layout(problem, arguments, results):
    results[0] = results[0].contiguous(memory_format=torch.channels_last)


def add_random_noise(problem, arguments, results):
    results[0].mul_(1 + 3e-7 * torch.rand(results[0].shape))


def inject_fault(monkeypatch, fault, *, in_backward=False):
    original = backends.list_kernels

    def list_faulty_kernels(backend, problem, config=None):
        kernel = original("torch", problem, config)[0]._replace(exact=True)

        def run(*arguments):
            results = list(kernel.run(*arguments))
            if in_backward == (config is not None):
                fault(problem, arguments, results)
            return tuple(results)

        return [kernel._replace(run=run)]

    monkeypatch.setattr(backends, "list_kernels", list_faulty_kernels)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (corrupt_last_element, "the output is wrong"),
        (scale_output, "the output is (off|wrong)"),
        (select_last_argmax, "the mask differs"),
        (leave_mask_unwritten, "the mask differs"),
        (leave_output_unwritten, "the output is wrong"),
        (overwrite_input, "wrote argument 1"),
        (write_past_the_end, "wrote outside"),
        (change_layout, "result 0 is TensorSpec"),
        (add_random_noise, "does not repeat"),
    ],
)
def test_a_forward_fault_is_caught(monkeypatch, fault, message):
    inject_fault(monkeypatch, fault)
    with pytest.raises(AssertionError, match=message):
        check_problem("faulty", PROBLEM)


def test_a_backward_fault_is_caught(monkeypatch):
    inject_fault(monkeypatch, corrupt_last_element, in_backward=True)
    with pytest.raises(AssertionError, match="the input gradient is wrong"):
        check_problem("faulty", dataclasses.replace(PROBLEM, dtype=torch.bfloat16, out_channels=1))


def test_a_wrong_mask_is_caught_on_reals(monkeypatch):
    inject_fault(monkeypatch, lambda problem, arguments, results: results[1].clamp_(min=1))
    with pytest.raises(AssertionError, match="the mask is wrong"):
        check_problem("faulty", PROBLEM, kinds=["reals"])


def test_a_lost_nan_is_caught(monkeypatch):
    inject_fault(monkeypatch, lambda problem, arguments, results: results[0].nan_to_num_())
    with pytest.raises(AssertionError, match="a non-finite value is lost"):
        check_problem("faulty", PROBLEM, nonfinite=True)


def test_a_backend_without_a_kernel_fails():
    with pytest.raises(AssertionError, match="lists no kernel"):
        check_problem("cpu", dataclasses.replace(PROBLEM, dtype=torch.float64))


def test_every_activation_has_a_case_with_a_backward_pass():
    assert {case.activation for case in cases.NORM if not case.has_residual} == set(ACTIVATIONS)
