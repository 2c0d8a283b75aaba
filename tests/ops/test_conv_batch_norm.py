"""A conv with a training-mode batch norm, as one op."""

import pytest
import torch
import torch.nn.functional as F

from fastcnn import backends, dispatch
from fastcnn.problems import ACTIVATIONS
from tests.support import cases
from tests.support.calls import assert_close, assert_same_bits, to_channels_last
from tests.support.conv_bn import run_conv_bn
from tests.support.model_pairs import list_planned_ops, list_planned_problems

NEGATIVE_SLOPE, MOMENTUM, EPS = 0.2, 0.25, 1e-3


@pytest.fixture(autouse=True)
def clear_plans():
    dispatch.clear()


def run_fused(x, weight, bias, scale, shift, residual, running, groups=1, activation="none"):
    geometry, norm = (1, 1, 1, groups), (*running, scale, shift, EPS)
    return run_conv_bn(x, weight, bias, geometry, norm, residual, activation, momentum=MOMENTUM)


def run_reference(x, weight, bias, scale, shift, residual, running, groups=1, activation="none"):
    y = F.conv2d(x, weight, bias, 1, 1, 1, groups)
    y = F.batch_norm(y, *running, scale, shift, True, MOMENTUM, EPS)
    y = y if residual is None else y + residual
    if activation == "leaky_relu":
        return F.leaky_relu(y, NEGATIVE_SLOPE)
    if activation == "gelu_tanh":
        return F.gelu(y, approximate="tanh")
    return y if activation == "none" else getattr(F, activation)(y)


def make_operands(channels=24, filters=20, groups=1, residual=False, layout=torch.clone):
    x, weight = torch.randn(3, channels, 7, 6), torch.randn(filters, channels // groups, 3, 3)
    residual_tensor = layout(torch.randn(3, filters, 7, 6)) if residual else None
    tensors = layout(x), weight, None, torch.randn(filters), torch.randn(filters), residual_tensor
    return [None if t is None else t.requires_grad_() for t in tensors]


def run_training_step(function, tensors, dtype=torch.float32, **options):
    """The output, the running statistics and the gradients."""
    tensors = [None if t is None else t.to(dtype) for t in tensors]
    running = [torch.full((len(tensors[1]),), value, dtype=dtype) for value in (0.5, 2.0)]
    y = function(*tensors, running, **options)
    leaves = [t for t in tensors if t is not None and t.requires_grad]
    grad = torch.arange(y.numel()).view(y.shape).sin().to(dtype)
    return [t.float() for t in (y, *running, *torch.autograd.grad(y, leaves, grad))]


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("layout", [to_channels_last, torch.clone])
@pytest.mark.parametrize("sizes", [(24, 20, 1), (20, 20, 20), (2, 5, 1)])
def test_is_one_op_with_torchs_results(sizes, layout, activation):
    tensors = make_operands(*sizes, activation in ("none", "relu"), layout)
    options = {"groups": sizes[2], "activation": activation}
    actual = run_training_step(run_fused, tensors, **options)
    assert_close(actual, run_training_step(run_reference, tensors, torch.float64, **options))
    assert actual[0].stride() == run_training_step(run_reference, tensors, **options)[0].stride()
    assert list_planned_ops() == ["conv_bn_training"]


def test_a_residual_that_needs_no_gradient():
    tensors = make_operands(residual=True)
    tensors[-1].requires_grad_(False)
    actual = run_training_step(run_fused, tensors, activation="relu")
    assert_close(
        actual, run_training_step(run_reference, tensors, torch.float64, activation="relu")
    )


def test_retained_graph_gives_the_same_gradients():
    tensors = make_operands()
    y = run_fused(*tensors, (None, None), activation="relu")
    grad, leaves = torch.randn_like(y), tensors[:2]
    first = torch.autograd.grad(y, leaves, grad, retain_graph=True)
    assert_same_bits(torch.autograd.grad(y, leaves, grad), first)


def test_second_derivatives():
    def compute_penalty_gradients(function, tensors):
        y = function(*tensors, (None, None), activation="silu")
        (input_gradient,) = torch.autograd.grad(y.sin().sum(), tensors[0], create_graph=True)
        leaves = [t for t in tensors if t is not None]
        return [t.float() for t in torch.autograd.grad(input_gradient.square().sum(), leaves)]

    tensors = make_operands()
    exact = [None if t is None else t.double() for t in tensors]
    assert_close(
        compute_penalty_gradients(run_fused, tensors),
        compute_penalty_gradients(run_reference, exact),
    )
    assert list_planned_ops() == ["conv_bn_training"]


def test_frozen_conv_does_not_save_its_input():
    x, weight, *others = make_operands()
    x = x.detach()
    y = run_fused(x, weight.detach(), *others, (None, None))
    x.add_(1)
    y.square().sum().backward()
    assert list_planned_ops() == ["conv", "norm"] and others[1].grad is not None


@pytest.mark.parametrize("threads", [1, 5])
@pytest.mark.parametrize(
    "conv",
    [
        cases.make_conv(3, 20, (21, 40), 70, 3, padding=1),
        cases.make_conv(1, 300, 5, 340, 3, padding=1, **cases.CHANNELS_LAST),
        cases.make_conv(2, 16, (30, 31), 32, 1, has_bias=False, **cases.CHANNELS_LAST),
        cases.make_conv(2, 20, (33, 150), 20, 3, groups=20, padding=1, **cases.CHANNELS_LAST),
        cases.make_conv(2, 6, 9, 6, 3, groups=6),
    ],
    ids=cases.get_test_id,
)
def test_statistics_are_accurate_with_a_large_mean(conv, threads, set_threads, isa):
    """Sums of squares about zero would lose these variances, and a constant's would not be 0."""
    set_threads(threads)
    x, weight, bias = (spec and spec.empty().normal_() for spec in conv.operands)
    weight[0] = 0
    x += 0 if conv.has_bias else 1000
    bias = bias if bias is None else bias * 1e4
    norm = None, None, None, None, EPS
    geometry = conv.stride, conv.padding, conv.dilation, conv.groups
    with torch.no_grad():
        run_conv_bn(x, weight, bias, geometry, norm, momentum=MOMENTUM)
    (problem,) = list_planned_problems()
    for kernel in backends.list_kernels("cpu", problem):
        y, conv_output, stats = kernel.run(x, weight, bias, *[None] * 5)
        variance, mean = torch.var_mean(conv_output.double(), (0, 2, 3), correction=0)
        torch.testing.assert_close(stats[0].double(), mean, rtol=2e-7, atol=1e-6)
        torch.testing.assert_close(stats[2].double(), variance, rtol=1e-5, atol=0)
        assert not y[:, 0].any(), kernel.name
