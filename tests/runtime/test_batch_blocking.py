"""Training plans that keep activations batch-blocked give the results of stock torch."""

import math
import random
from unittest import mock

import pytest
import torch

import fastcnn
from fastcnn import dispatch, nn
from fastcnn.backends import cpu
from fastcnn.backends.cpu import conv
from fastcnn.problems import BlockedProblem
from fastcnn.runtime import batch_blocking
from tests.support import memory
from tests.support.calls import assert_close, assert_same_bits
from tests.support.model_pairs import make_classifier, make_images, make_model_pair, run_step

pytestmark = pytest.mark.no_launch_threshold


@pytest.fixture
def forced_blocking():
    """Blocks every activation that a kernel supports, at any batch size."""

    def estimate_step_cycles(problem, output_mask, input_blocked, output_blocked):
        is_supported = conv.supports_blocking(problem) or not (input_blocked or output_blocked)
        return -input_blocked - output_blocked if is_supported else math.inf

    dispatch.clear()
    with (
        mock.patch.object(conv, "estimate_step_cycles", estimate_step_cycles),
        mock.patch.object(batch_blocking, "_MIN_BLOCKS_PER_THREAD", 0),
    ):
        yield
    dispatch.clear()


def list_blocked_ops(output):
    problems = [step.plan.problem for step in output.grad_fn.plan.steps]
    return [problem.plain.op_name for problem in problems if isinstance(problem, BlockedProblem)]


def make_random_case(seed):
    """Returns the builder of a net with two or three convs, and an input."""
    rng = random.Random(seed)
    channels, layers = rng.randint(1, 4), []
    x = make_images(rng.randint(1, 40), channels, rng.randint(5, 30), rng.randint(5, 30))
    activation = x
    while sum(name == "Conv2d" for name, _ in layers) < 2 + seed % 2:
        out_channels = rng.randint(1, 14)
        options = {
            "in_channels": channels,
            "out_channels": out_channels,
            "kernel_size": (rng.randint(1, 5), rng.randint(1, 5)),
            "stride": rng.choice([1, 1, 2, (1, 3)]),
            "padding": (rng.randint(0, 2), rng.randint(0, 2)),
            "dilation": rng.choice([1, 1, 1, 2]),
            "bias": rng.random() < 0.8,
        }
        relu = "ReLU", {}
        pools = [[relu, (name, {"kernel_size": 2})] for name in ("MaxPool2d", "AvgPool2d")]
        block = [("Conv2d", options), *rng.choice([[], [relu], *pools])]
        try:
            activation = build_layers(torch.nn, block)(activation)
        except RuntimeError:  # The window exceeds the input.
            continue
        channels = out_channels
        layers += block
    if rng.random() < 0.7:
        linear = {"in_features": activation[0].numel(), "out_features": rng.randint(1, 30)}
        layers += [("Flatten", {}), ("Linear", linear), *rng.choice([[], [("ReLU", {})]])]
    if rng.random() < 0.3:
        x = x.contiguous(memory_format=torch.channels_last)
    return lambda namespace: build_layers(namespace, layers), x


def build_layers(namespace, layers):
    return namespace.Sequential(*(getattr(namespace, name)(**options) for name, options in layers))


@pytest.mark.parametrize("seed", range(24))
def test_random_nets_match_torch(forced_blocking, isa, set_threads, seed):
    set_threads(1 + seed % 3)
    build, x = make_random_case(seed)
    reference, net = make_model_pair(build)
    with memory.poison_allocations() as assert_guards_intact:
        actual = run_step(net, x)
        assert_guards_intact()
    assert len(list_blocked_ops(actual[0])) >= 2
    assert_close(actual, [tensor.float() for tensor in run_step(reference.double(), x.double())])


def test_second_derivatives_match_torch(forced_blocking):
    def compute_penalty_gradients(net):
        x = make_images(11, 3, 10, 13).requires_grad_()
        y = net(x)
        (slope,) = torch.autograd.grad((y / 50).sin().sum(), x, create_graph=True)
        return y, *torch.autograd.grad(slope.square().sum(), [x, *net.parameters()])

    reference, net = make_model_pair(make_classifier)
    actual = compute_penalty_gradients(net)
    assert list_blocked_ops(actual[0]) == ["conv", "conv", "linear"]
    assert_close(actual, compute_penalty_gradients(reference))


@pytest.mark.parametrize("create_graph", [False, True])
def test_dropout_drops_the_elements_that_it_drops_alone(forced_blocking, isa, create_graph):
    def build(nn):
        return nn.Sequential(
            *(nn.Conv2d(3, 4, 3), nn.Dropout(), nn.Conv2d(4, 2, 3)),
            *(nn.Flatten(), nn.Dropout(0.75), nn.Linear(108, 3)),
        )

    def run_seeded(layers):
        torch.manual_seed(3)
        y = x = make_images(19, 3, 10, 13).requires_grad_()
        for layer in layers:
            y = layer(y)
        inputs = [x, *net.parameters()]
        return y, *torch.autograd.grad(y.sum(), inputs, create_graph=create_graph)

    _, net = make_model_pair(build)
    actual = run_seeded([net])
    assert list_blocked_ops(actual[0]) == ["conv", "dropout", "conv", "dropout", "linear"]
    assert_same_bits(actual, run_seeded(net))


def test_a_non_finite_image_stays_in_its_lane(forced_blocking):
    reference, net = make_model_pair(make_classifier)
    x = make_images(11, 3, 10, 13)
    x[9] = math.nan
    others = torch.arange(11) != 9
    (y, dx, *_), (expected_y, expected_dx, *_) = run_step(net, x), run_step(reference, x)
    assert list_blocked_ops(y) and y[9].isnan().all()
    assert_close([y[others], dx[others]], [expected_y[others], expected_dx[others]])


def test_only_a_large_training_batch_is_blocked(set_threads):
    set_threads(2)
    net = nn.Sequential(
        *(nn.Conv2d(1, 6, 3), nn.ReLU(), nn.Conv2d(6, 6, 3), nn.Flatten(), nn.Linear(864, 10))
    )
    x = torch.randn(8 * cpu.get_vector_width(), 1, 16, 16)
    assert list_blocked_ops(net(x)) == ["conv", "conv", "linear"]
    assert "batch-blocked" in str(fastcnn.explain(net, x))
    assert not list_blocked_ops(net(x[:3]))
