"""In inference, a graph runs as one native call: depth-first, where the batch outgrows L2."""

import copy

import pytest
import torch
import torch.nn.functional as F
import torchvision

import fastcnn
from fastcnn import networks, nn
from fastcnn.backends import cpu
from fastcnn.runtime import batch_tiling
from tests.capture.support import LambdaModule
from tests.support.calls import assert_same_bits, to_channels_last
from tests.support.model_pairs import assert_close, make_classifier, make_images, make_model_pair
from tests.support.plans import record_plans


@pytest.fixture(autouse=True)
def plan_runs(monkeypatch):
    monkeypatch.setattr(cpu, "get_l2_bytes", lambda: 1 << 20)
    with torch.no_grad(), record_plans() as runs:
        yield runs


@pytest.fixture
def tile_sizes(monkeypatch):
    sizes, emit_tiled = [], batch_tiling.emit_tiled

    def emit_recorded(builder, steps, tile_size, *others):
        sizes.append(tile_size)
        emit_tiled(builder, steps, tile_size, *others)

    monkeypatch.setattr(batch_tiling, "emit_tiled", emit_recorded)
    return sizes


def assert_same_output(reference, optimized, x):
    actual, expected = optimized(x), reference(x)
    assert_close(actual, expected)
    assert actual.stride() == expected.stride()
    assert_same_bits([optimized(x)], [actual])


def test_a_small_net_is_one_call(plan_runs):
    assert_same_output(*make_model_pair(make_classifier), make_images(1, 3, 10, 13))
    assert plan_runs == [["conv", "conv", "linear", "linear"]] * 2


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("name", ["lenet", "two-conv", "wide", "overlapping"])
def test_a_large_batch_runs_depth_first(tile_sizes, set_threads, isa, name, threads):
    set_threads(threads)
    network = (networks.TUTORIAL | networks.OTHER)[name]
    reference, optimized = make_model_pair(network.build)
    batch = 1001 if name == "lenet" else 101
    assert_same_output(reference, optimized, make_images(batch, *network.image))
    assert min(tile_sizes) < batch / threads


def test_a_residual_is_tiled_with_its_batch(plan_runs, tile_sizes, set_threads):
    set_threads(2)
    reference = torchvision.models.mobilenet_v2().features[3].eval()
    optimized = fastcnn.accelerate(copy.deepcopy(reference))
    assert_same_output(reference, optimized, to_channels_last(make_images(13, 24, 32, 32)))
    assert plan_runs[0] == ["conv_bn_inference"] * 3 and tile_sizes[0] < 7


def test_edits_are_seen(plan_runs):
    reference, optimized = make_model_pair(make_classifier)
    edits = [
        lambda net: net[0].weight.data.mul_(2),
        lambda net: setattr(net[3].weight, "data", to_channels_last(net[3].weight.data + 1)),
        lambda net: setattr(net[7], "bias", None),
        lambda net: setattr(net[5], "divisor_override", 1),
        lambda net: net.double(),
    ]
    for edit in edits:
        assert_same_output(reference, optimized, make_images())
        edit(reference), edit(optimized)
    count = len(plan_runs)
    assert_same_output(reference, optimized, make_images().double())
    assert len(plan_runs) == count == 2 * len(edits)


def test_an_equal_option_of_another_type_gets_torchs_error():
    _, optimized = make_model_pair(make_classifier)
    optimized(make_images())
    optimized[0].stride = 1.0, 1.0
    with pytest.raises(TypeError):
        optimized(make_images())


def test_tied_and_untied_weights_get_separate_plans(plan_runs):
    reference, optimized = make_model_pair(
        lambda nn: nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5))
    )
    nn.Sequential(optimized[0], optimized[0])(make_images(3, 5))
    assert_same_output(reference, optimized, make_images(3, 5))
    assert len(plan_runs) == 3


@pytest.mark.parametrize(
    "x",
    [
        make_images(4, 3, 9, 9)[::2],
        make_images(3, 9, 9),
        to_channels_last(make_images(2, 3, 9, 9)),
        make_images(0, 3, 9, 9),
    ],
)
def test_inputs_of_any_strides(x):
    def build(nn):
        return nn.Sequential(nn.MaxPool2d(3, 1), nn.ReLU(True), nn.Conv2d(3, 1, 1), nn.Flatten())

    assert_same_output(*make_model_pair(build), x)


def test_planning_has_no_side_effects():
    reference = LambdaModule(
        lambda m, x: F.max_pool2d(m.norm(m.pool(x)), 2), norm=torch.nn.BatchNorm2d(3)
    )
    reference.pool = torch.nn.AvgPool2d(2)
    optimized = fastcnn.accelerate(copy.deepcopy(reference))
    assert_close(optimized(make_images()), reference(make_images()))
    torch.testing.assert_close(optimized.state_dict(), reference.state_dict())


def test_inference_mode(plan_runs):
    with torch.inference_mode():
        assert_same_output(*make_model_pair(make_classifier), make_images())
    assert plan_runs
