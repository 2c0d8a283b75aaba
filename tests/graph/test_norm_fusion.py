"""Fusion of batch norms and activations in a Sequential, and layouts with many channels."""

import itertools

import pytest
import torch

from fastcnn import dispatch, nn
from tests.capture.support import assert_same_step, make_images
from tests.support.model_pairs import list_planned_problems

pytestmark = pytest.mark.no_launch_threshold

ACTIVATIONS = {
    "relu": torch.nn.ReLU(inplace=True),
    "relu6": torch.nn.ReLU6(inplace=True),
    "leaky_relu": torch.nn.LeakyReLU(0.2),
    "silu": torch.nn.SiLU(),
    "gelu": torch.nn.GELU(),
    "hardswish": torch.nn.Hardswish(),
}


def make_sequential_pair(layers):
    """`layers` takes an `nn` namespace."""
    reference, optimized = (space.Sequential(*layers(space)) for space in (torch.nn, nn))
    optimized.load_state_dict(reference.state_dict())
    return reference, optimized


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_norm_fuses_with_its_activation(name):
    activation = ACTIVATIONS[name]
    reference, optimized = make_sequential_pair(
        lambda nn: [nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), activation]
    )
    for training in (True, False):
        assert_same_step(reference.train(training), optimized.train(training), 4 * make_images())
        last = list_planned_problems()[-1]
        assert (last.norm if training else last).activation == name
    dispatch.clear()
    with torch.no_grad():
        torch.testing.assert_close(optimized(make_images()), reference(make_images()))
    assert list_planned_problems()[-1].activation == name


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_with_no_norm(name):
    assert_same_step(
        *make_sequential_pair(lambda nn: [nn.ConvTranspose2d(3, 4, 2), ACTIVATIONS[name]]),
        9 * make_images(),
    )


@pytest.mark.parametrize(
    "options", [{"momentum": None}, {"track_running_stats": False}, {"affine": False}]
)
def test_norm_options(options):
    reference, optimized = make_sequential_pair(
        lambda nn: [nn.BatchNorm2d(3, **options), nn.ReLU()]
    )
    for training in (True, True, False):
        assert_same_step(reference.train(training), optimized.train(training))


def test_a_norm_refuses_an_unbatched_image():
    _, optimized = make_sequential_pair(lambda nn: [nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6)])
    with pytest.raises(ValueError, match="expected 4D input"):
        optimized(make_images(3, 8, 8))


@pytest.mark.parametrize(
    ("widths", "tail", "layouts"),
    [
        ((3, 32, 32, 32), [], [True, True, False]),
        ((3, 32, 32, 4), [], [True, True, False]),
        ((3, 8, 8, 32, 32), [nn.Flatten()], [False, True, True, False]),
        ((3, 32, 32), [nn.AdaptiveAvgPool2d(1), nn.Flatten()], [True, True]),
        ((3, 8, 8), [], [False, False]),
    ],
)
def test_convs_with_many_channels_run_in_channels_last(widths, tail, layouts):
    def layers(nn):
        for index, (channels, filters) in enumerate(itertools.pairwise(widths)):
            yield from (nn.Conv2d(channels, filters, 2 + index % 2), nn.SiLU())
        yield from tail

    assert_same_step(*make_sequential_pair(layers))
    assert [
        p.output_channels_last for p in list_planned_problems() if p.op_name == "conv"
    ] == layouts
