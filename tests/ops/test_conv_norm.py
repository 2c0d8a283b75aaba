"""A conv with an eval-mode batch norm: one kernel in inference, and two ops otherwise."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

from fastcnn import dispatch
from fastcnn.problems import ACTIVATIONS
from tests.support import cases, conv_bn
from tests.support.calls import assert_close, to_channels_last
from tests.support.conv_bn import run_conv_bn

NEGATIVE_SLOPE = 0.2


def make_norm(filters, affine=True):
    scale, shift = (torch.randn(filters), torch.randn(filters)) if affine else (None, None)
    return torch.randn(filters), torch.rand(filters) + 0.5, scale, shift, 1e-3


def run_reference(x, weight, bias, stride, norm, residual=None, activation="none"):
    y = F.batch_norm(F.conv2d(x, weight, bias, stride, 1), *norm[:4], eps=norm[4])
    y = y if residual is None else y + residual
    if activation == "leaky_relu":
        return F.leaky_relu(y, NEGATIVE_SLOPE)
    if activation == "gelu_tanh":
        return F.gelu(y, approximate="tanh")
    return y if activation == "none" else getattr(F, activation)(y)


@pytest.fixture
def get_op_names():
    """Returns a function that gives the op names planned during the test."""
    dispatch.clear()
    return lambda: {plan.problem.op_name for plan in dispatch.plans()}


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("layout", [to_channels_last, torch.clone])
def test_inference_is_one_kernel(get_op_names, layout, stride, activation):
    x, weight = layout(torch.randn(2, 32, 11, 9)), torch.randn(44, 32, 3, 3) / 17
    bias, norm = (torch.randn(44), make_norm(44)) if stride == 1 else (None, make_norm(44, False))
    residual = torch.randn(run_reference(x, weight, bias, stride, norm).shape)
    for added in None, residual, to_channels_last(residual):
        actual = run_conv_bn(x, weight, bias, (stride, 1, 1, 1), norm, added, activation)
        assert_close(actual, run_reference(x, weight, bias, stride, norm, added, activation))
        assert actual.is_contiguous() == x.is_contiguous()
    assert get_op_names() == {"conv_bn_inference"}


def test_norm_parameters_are_read_on_each_call():
    x, weight, norm = torch.randn(1, 16, 6, 6), torch.randn(16, 16, 3, 3) / 12, make_norm(16)
    for _ in range(2):
        actual = run_conv_bn(x, weight, None, (1, 1, 1, 1), norm)
        assert_close(actual, run_reference(x, weight, None, 1, norm))
        for tensor in weight, *norm[:4]:
            tensor.data.mul_(2)


def test_training_runs_conv_and_norm_separately(get_op_names):
    x, weight, norm = torch.randn(2, 16, 6, 6), torch.randn(16, 16, 3, 3) / 12, make_norm(16)
    residual = torch.randn(2, 16, 6, 6)
    inputs = [t.requires_grad_() for t in (x, weight, *norm[2:4], residual)]
    actual = run_conv_bn(x, weight, None, (1, 1, 1, 1), norm, residual, "silu")
    expected = run_reference(x, weight, None, 1, norm, residual, "silu")
    assert_close(
        torch.autograd.grad(actual.sum(), inputs), torch.autograd.grad(expected.sum(), inputs)
    )
    assert "conv" in get_op_names() and "conv_bn_inference" not in get_op_names()


def test_a_residual_may_broadcast():
    x, weight, norm = torch.randn(2, 16, 6, 6), torch.randn(16, 16, 3, 3) / 12, make_norm(16)
    residual = torch.randn(16, 1, 1)
    actual = run_conv_bn(x, weight, None, (1, 1, 1, 1), norm, residual, "relu")
    assert_close(actual, run_reference(x, weight, None, 1, norm, residual, "relu"))


def test_a_norm_of_the_wrong_size_gets_torchs_error():
    x, weight = torch.randn(2, 16, 6, 6), torch.randn(16, 16, 3, 3)
    with pytest.raises(RuntimeError, match="running_mean"):
        run_conv_bn(x, weight, None, (1, 1, 1, 1), make_norm(15))


@pytest.mark.parametrize("problem", conv_bn.CASES, ids=cases.get_test_id)
@pytest.mark.parametrize(
    ("backend", "device"), [("torch", "cpu"), pytest.param("cuda", "cuda:0", marks=pytest.mark.gpu)]
)
def test_kernels(backend, device, problem):
    conv_bn.check_conv_bn_inference(
        backend, dataclasses.replace(problem, device=torch.device(device))
    )
