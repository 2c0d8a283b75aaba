"""Training plans that defer a batch norm to the next conv give the results of stock torch."""

import copy
import math
import random
from unittest import mock

import pytest
import torch

import fastcnn
from fastcnn import dispatch, nn
from fastcnn.backends.cpu import conv
from fastcnn.problems import DeferredNormProblem
from fastcnn.runtime import norm_deferral
from tests.support import memory
from tests.support.calls import assert_close, assert_same_bits
from tests.support.model_pairs import run_step

pytestmark = pytest.mark.no_launch_threshold

# Rounding can flip the mask of the others, so only nets of fixed seeds have them.
SMOOTH_ACTIVATIONS = ["Identity", "SiLU", "GELU", "Tanh", "Mish", "Sigmoid"]
PIECEWISE_ACTIVATIONS = ["ReLU", "ReLU6", "LeakyReLU", "Hardswish"]


@pytest.fixture
def forced_deferral():
    dispatch.clear()
    with (
        mock.patch.object(norm_deferral, "_MIN_BYTES", 0),
        mock.patch.object(conv, "supports_deferred_norms", return_value=True),
    ):
        yield
    dispatch.clear()


def list_deferring_kernels(output):
    plans = [step.plan for step in output.grad_fn.plan.steps]
    return [plan.forward.name for plan in plans if isinstance(plan.problem, DeferredNormProblem)]


def make_net_pair(convs, activation="SiLU", **norm_options):
    """Returns a float64 torch net and its fastcnn copy. Each conv has a norm and an activation."""

    def build(nn):
        layers = []
        for options in convs:
            layers.append(nn.Conv2d(**options, bias=False))
            layers.append(nn.BatchNorm2d(options["out_channels"], **norm_options))
            layers.append(getattr(nn, activation)())
        return nn.Sequential(*layers)

    torch.manual_seed(0)
    reference, net = build(torch.nn), build(nn)
    for norm in reference[1::3]:
        for parameter in norm.parameters():
            torch.nn.init.uniform_(parameter, -1.5, 1.5)
    net.load_state_dict(reference.state_dict())
    return reference.double(), net


def make_conv(in_channels, out_channels, kernel_size=1, **options):
    sizes = {"in_channels": in_channels, "out_channels": out_channels, "kernel_size": kernel_size}
    return sizes | {"padding": kernel_size // 2} | options


def make_inverted_residual(channels=40, kernel_size=3, stride=1):
    depthwise = make_conv(channels, channels, kernel_size, stride=stride, groups=channels)
    return [make_conv(16, channels), depthwise, make_conv(channels, 24)]


def make_input(*shape):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(1))
    return x.contiguous(memory_format=torch.channels_last)


def to_float(tensors):
    return [tensor.float() for tensor in tensors]


def assert_same_step(reference, net, x):
    """Returns the kernels that read or wrote a deferred tensor."""
    with memory.poison_allocations() as assert_guards_intact:
        actual = run_step(net, x)
        assert_guards_intact()
    stock = run_step(copy.deepcopy(reference).float(), x)
    for ours, theirs, expected in zip(actual, stock, run_step(reference, x.double()), strict=True):
        # The next norm cancels much of a gradient, which leaves mostly rounding error.
        bound = max(1e-5 * max(1, expected.abs().max()), 3 * (theirs - expected).abs().max())
        assert (ours - expected).abs().max() <= bound
    assert_close(to_float(net.buffers()), to_float(reference.buffers()))
    return list_deferring_kernels(actual[0])


@pytest.mark.parametrize("activation", SMOOTH_ACTIVATIONS + PIECEWISE_ACTIVATIONS)
def test_each_activation_matches_torch(forced_deferral, isa, activation):
    nets = make_net_pair(make_inverted_residual(), activation)
    kernels = assert_same_step(*nets, make_input(3, 16, 9, 7))
    assert kernels == ["cpu/direct", "cpu/depthwise", "cpu/direct"]


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_a_grouped_winograd_conv_reads_and_writes_deferred_tensors(
    forced_deferral, set_threads, threads
):
    set_threads(threads)
    convs = [make_conv(16, 5 * 47), make_conv(5 * 47, 5 * 47, 3, groups=5), make_conv(5 * 47, 24)]
    kernels = assert_same_step(
        *make_net_pair(convs, SMOOTH_ACTIVATIONS[0]), make_input(3, 16, 12, 16)
    )
    assert kernels == ["cpu/direct", "cpu/winograd4", "cpu/direct"]


@pytest.mark.parametrize("seed", range(24))
def test_random_nets_match_torch(forced_deferral, isa, set_threads, seed):
    rng = random.Random(seed)
    set_threads(1 + seed % 3)
    channels = rng.choice([32, 36, 48, 75, 136])
    groups = rng.choice([1, channels, channels, channels // 4 if channels % 16 == 0 else 1])
    middle = make_conv(
        channels,
        channels,
        rng.choice([1, 2, 3, 3, 5, 7] if groups == channels else [1, 3, 3]),
        stride=rng.choice([1, 1, 2]),
        dilation=rng.choice([1, 1, 2]) if groups in (1, channels) else 1,
        groups=groups,
    )
    convs = [make_conv(32, channels), middle, make_conv(channels, 35, stride=rng.choice([1, 2]))]
    x = make_input(rng.randint(2, 5), 32, rng.randint(8, 60), rng.randint(8, 60))
    nets = make_net_pair(convs, rng.choice(SMOOTH_ACTIVATIONS[:-1]), affine=seed % 4 > 0)
    assert len(assert_same_step(*nets, x)) == 3


def test_winograd_and_few_pixels_with_many_weights_match_torch(forced_deferral, isa):
    convs = [make_conv(64, 64, 3), make_conv(64, 64, 3), make_conv(64, 600), make_conv(600, 64)]
    kernels = assert_same_step(*make_net_pair(convs), make_input(4, 64, 16, 16))
    assert [name[:12] for name in kernels] == 2 * ["cpu/winograd"] + 2 * ["cpu/direct"]


def test_a_depthwise_conv_that_reads_only_padding_matches_torch(forced_deferral, isa):
    depthwise = make_conv(32, 32, groups=32, stride=(3, 1), padding=(1, 0))
    nets = make_net_pair([make_conv(16, 32), depthwise])
    assert assert_same_step(*nets, make_input(4, 16, 1, 9)) == ["cpu/direct", "cpu/depthwise"]


@pytest.mark.parametrize("frozen_index", range(9))
def test_any_one_parameter_can_be_left_out(forced_deferral, frozen_index):
    def compute_gradients(net, x):
        parameters = list(net.parameters())
        parameters.pop(frozen_index).requires_grad_(False)
        y = net(x.requires_grad_())
        return y, *torch.autograd.grad(y.sin().sum(), [x, *parameters])

    reference, net = make_net_pair(make_inverted_residual())
    actual = compute_gradients(net, make_input(3, 16, 9, 7))
    assert len(list_deferring_kernels(actual[0])) == 3
    assert_close(actual, to_float(compute_gradients(reference, make_input(3, 16, 9, 7).double())))


def test_second_derivatives_match_torch(forced_deferral):
    def compute_penalty_gradients(net, x):
        y = net(x.requires_grad_())
        slopes = torch.autograd.grad(y.sin().sum(), [x, *net.parameters()], create_graph=True)
        penalty = sum(slope.square().mean() for slope in slopes)
        return y, *slopes, *torch.autograd.grad(penalty, [x, *net.parameters()])

    reference, net = make_net_pair(make_inverted_residual(stride=2))
    actual = compute_penalty_gradients(net, make_input(3, 16, 9, 7))
    assert len(list_deferring_kernels(actual[0])) == 3
    expected = compute_penalty_gradients(reference, make_input(3, 16, 9, 7).double())
    assert_close(actual, to_float(expected))


def test_a_retained_graph_gives_the_same_bits_again(forced_deferral, set_threads):
    set_threads(3)
    _, net = make_net_pair(make_inverted_residual(96))
    y = net(make_input(6, 16, 40, 40))
    assert list_deferring_kernels(y)
    parameters = list(net.parameters())
    first = torch.autograd.grad(y.sin().sum(), parameters, retain_graph=True)
    assert_same_bits(torch.autograd.grad(y.sin().sum(), parameters), first)


def test_a_zero_weight_gets_its_gradient(forced_deferral):
    reference, net = make_net_pair(make_inverted_residual())
    for each in reference, net:
        each[1].weight.data[::2] = 0
    assert assert_same_step(reference, net, make_input(3, 16, 9, 7))


def test_nan_reaches_the_same_elements_as_in_torch(forced_deferral):
    reference, net = make_net_pair(make_inverted_residual()[:2], "ReLU")
    for each in reference, net:
        each[0].weight.data[5] = math.nan
    x = make_input(3, 16, 9, 7)
    actual = run_step(net, x)
    assert list_deferring_kernels(actual[0])
    assert_close(actual, to_float(run_step(reference, x.double())))


def test_statistics_are_updated_without_gradients(forced_deferral):
    reference, net = make_net_pair(make_inverted_residual())
    x = make_input(3, 16, 9, 7)
    with torch.no_grad():
        assert_close(net(x), reference(x.double()).float())
    assert any(isinstance(plan.problem, DeferredNormProblem) for plan in dispatch.plans())
    assert_close(to_float(net.buffers()), to_float(reference.buffers()))


def test_only_a_large_output_is_deferred_and_not_saved():
    _, net = make_net_pair(make_inverted_residual(96), "ReLU6")
    x = make_input(4, 16, 48, 48)
    y = net(x)
    assert len(list_deferring_kernels(y)) == 3
    saved_bytes = sum(tensor.nbytes for tensor in y.grad_fn.plan.saved_specs)
    assert saved_bytes < 3 * 6 * x.nbytes  # With the norms' outputs, 4 tensors would be that large.
    assert "deferred" in str(fastcnn.explain(copy.deepcopy(net), x))
    assert not list_deferring_kernels(net(x[:1]))
