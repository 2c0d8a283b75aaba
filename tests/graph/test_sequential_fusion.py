"""Which children a Sequential fuses, and the layouts between them."""

import random

import pytest
import torch

from fastcnn import dispatch, nn
from tests.support.layouts import prefer_channels_last
from tests.support.model_pairs import (
    assert_close,
    assert_same_step,
    list_planned_ops,
    list_planned_problems,
    make_classifier,
    make_images,
    make_model_pair,
)

pytestmark = pytest.mark.no_launch_threshold

LAYERS = {
    "conv": lambda nn: nn.Conv2d(3, 3, 3, padding=1),
    "same": lambda nn: nn.Conv2d(3, 3, 3, padding="same", dilation=2),
    "uneven": lambda nn: nn.Conv2d(3, 3, 2, padding="same"),
    "valid": lambda nn: nn.Conv2d(3, 3, 1, padding="valid", bias=False),
    "wrap": lambda nn: nn.Conv2d(3, 3, 3, padding=1, padding_mode="circular"),
    "squeeze": lambda nn: nn.Conv2d(3, 1, 3),
    "expand": lambda nn: nn.Conv2d(1, 3, 3),
    "relu": lambda nn: nn.ReLU(),
    "relu_": lambda nn: nn.ReLU(inplace=True),
    "abs": lambda nn: nn.LeakyReLU(-1.0),
    "max": lambda nn: nn.MaxPool2d(2),
    "max3": lambda nn: nn.MaxPool2d(3, 2, 1),
    "maxceil": lambda nn: nn.MaxPool2d(2, ceil_mode=True),
    "dilated": lambda nn: nn.MaxPool2d(2, 1, 1, dilation=3),
    "avg": lambda nn: nn.AvgPool2d((2, 2)),
    "avg3": lambda nn: nn.AvgPool2d(3, 2, 1, divisor_override=8),
    "sum": lambda nn: nn.AvgPool2d(2, divisor_override=1),
    "half": lambda nn: nn.AvgPool2d(2, divisor_override=2),
    "global": lambda nn: nn.AdaptiveAvgPool2d(1),
    "linear": lambda nn: nn.Linear(13, 13),
    "identity": lambda nn: nn.Identity(),
    "idle": lambda nn: nn.Dropout().eval(),
    "flatten": lambda nn: nn.Flatten(),
    "pixels": lambda nn: nn.Flatten(2),
}


def make_sequential_pair(names):
    return make_model_pair(lambda nn: nn.Sequential(*(LAYERS[name](nn) for name in names.split())))


@pytest.fixture
def gpu_layout_preference(monkeypatch):
    prefer_channels_last(monkeypatch)


def list_conv_layouts():
    return [
        "last" if p.output_channels_last else "nchw"
        for p in list_planned_problems()
        if p.op_name == "conv"
    ]


@pytest.mark.parametrize("children", ["fastcnn's", "torch's"])
@pytest.mark.parametrize(
    ("names", "ops"),
    [
        ("conv", "conv"),
        ("conv relu", "conv+relu"),
        ("conv relu max", "conv+max"),
        ("conv relu_ max", "conv+max"),
        ("conv max relu", "conv+max"),
        ("conv relu avg", "conv+avg"),
        ("conv relu sum", "conv+sum"),
        ("conv identity relu idle max", "conv+max"),
        ("same relu max", "conv+max"),
        ("valid relu max", "conv+max"),
        ("wrap relu max", "conv+max"),
        ("conv max", "conv max_pool"),
        ("conv avg relu", "conv avg_pool norm"),
        ("conv relu max3", "conv max_pool+relu"),
        ("conv max3 relu", "conv max_pool+relu"),
        ("conv relu maxceil", "conv max_pool+relu"),
        ("conv relu dilated", "conv+relu max_pool"),
        ("conv relu avg3", "conv+relu avg_pool"),
        ("conv relu half", "conv+relu avg_pool"),
        ("conv relu global", "conv+relu avg_pool"),
        ("conv abs max", "conv max_pool"),
        ("relu max", "max_pool+relu"),
        ("max relu_", "max_pool+relu"),
        ("dilated relu", "max_pool+relu"),
        ("linear", "linear"),
        ("linear relu_", "linear+relu"),
    ],
)
def test_fuses(names, ops, children):
    reference, optimized = make_sequential_pair(names)
    assert (
        assert_same_step(
            reference, optimized if children == "fastcnn's" else nn.Sequential(*reference)
        )
        == ops.split()
    )


def test_new_layers_fuse():
    reference, _ = make_sequential_pair("conv relu sum")
    optimized = nn.Sequential(nn.ConvReLU2d(3, 3, 3, padding=1), nn.SumPool2d(2))
    optimized.load_state_dict(reference.state_dict())
    assert assert_same_step(reference, optimized) == ["conv+sum"]


def test_fuses_across_nested_sequentials():
    reference, (conv, relu, pool) = make_sequential_pair("conv relu max")
    optimized = nn.Sequential(torch.nn.Sequential(conv, nn.Sequential(), nn.Sequential(relu)), pool)
    assert assert_same_step(reference, optimized) == ["conv+max"]


def test_a_window_of_padding_keeps_the_order_of_relu_and_pool():
    with torch.no_grad():
        for names in ("relu dilated", "dilated relu"):
            reference, optimized = make_sequential_pair(names)
            assert torch.equal(
                optimized(make_images(1, 3, 2, 2)), reference(make_images(1, 3, 2, 2))
            )


@pytest.mark.parametrize("names", ["relu_ max", "idle identity relu_ max", "flatten relu_"])
def test_in_place_relu_writes_the_callers_tensor(names):
    reference, optimized = make_sequential_pair(names)
    x = make_images()
    assert torch.equal(optimized(x), reference(make_images()))
    assert torch.equal(x, make_images().relu())


def test_in_place_dropout_writes_only_the_callers_tensor():
    x = torch.ones(8, 13)
    assert nn.Sequential(nn.Flatten(), nn.Dropout(inplace=True))(x) is x
    assert x.unique().tolist() == [0, 2]
    dispatch.clear()
    nn.Sequential(nn.Linear(13, 4), nn.Dropout(inplace=True))(x)
    assert list_planned_ops() == ["linear", "dropout"]


@pytest.mark.parametrize("between", [[], [nn.Dropout(0.25)]])
def test_flatten_is_fed_nchw(between):
    _, optimized = make_sequential_pair("conv relu max conv relu")
    optimized.extend([*between, nn.Flatten()]).to(memory_format=torch.channels_last)
    dispatch.clear()
    assert optimized(make_images()).is_contiguous()
    assert list_conv_layouts() == ["last", "nchw"]


@pytest.mark.parametrize(
    ("names", "layouts"),
    [
        ("conv relu max conv relu flatten", "last nchw"),
        ("conv relu max3 conv relu same", "last last nchw"),
        ("conv relu same global flatten", "last last"),
        ("conv relu same global", "last last"),
        ("conv abs same", "nchw nchw"),
        ("conv wrap", "nchw nchw"),
        ("conv same pixels", "last nchw"),
    ],
)
def test_gpu_layouts(gpu_layout_preference, names, layouts):
    assert_same_step(*make_sequential_pair(names))
    assert list_conv_layouts() == layouts.split()


INPUTS = {
    "nchw": lambda x: x,
    "last": lambda x: x.to(memory_format=torch.channels_last),
    "cropped last": lambda x: x.to(memory_format=torch.channels_last)[:, :, 1:],
    "transposed": lambda x: x.mT.contiguous().mT,
    "photo": lambda x: x[0].permute(1, 2, 0).contiguous().permute(2, 0, 1).unsqueeze(0),
    "unbatched": lambda x: x[0],
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize("form", INPUTS)
def test_any_order_of_layers_gives_torch_values_and_strides(monkeypatch, form, on_gpu):
    prefer_channels_last(monkeypatch, on_gpu)
    generator = random.Random(0)
    names = ["conv", "relu", "max"] * 3 + ["same", "uneven", "valid", "wrap", "abs", "max3", "avg3"]
    cases = ["relu max", "squeeze relu expand", "squeeze relu_ expand", "squeeze relu max expand"]
    for _ in range(25):
        tail = generator.choice(["", "", "flatten", "pixels", "global", "global flatten"])
        cases.append(" ".join([*generator.choices(names, k=3), tail]))
    for case in cases:
        reference, optimized = make_sequential_pair(case)
        for pair in zip(reference, optimized, strict=True):
            if generator.random() < 0.2:
                for layer in pair:
                    layer.to(memory_format=torch.channels_last)
        assert_same_step(reference, optimized, INPUTS[form](make_images()))


def test_empty_batch():
    assert_same_step(*make_model_pair(make_classifier), make_images(0, 3, 10, 13))


def test_float64():
    reference, optimized = make_model_pair(make_classifier)
    assert_same_step(reference.double(), optimized.double(), make_images().double())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference(mode):
    reference, optimized = make_model_pair(make_classifier)
    dispatch.clear()
    with mode():
        assert_close(optimized(make_images()), reference(make_images()))
    assert list_planned_ops() == ["conv+max", "conv+avg", "linear+relu", "linear"]


@pytest.mark.parametrize(
    "x",
    [
        make_images(2, 4, 8, 8),
        make_images(2, 3, 1, 8),
        make_images(8, 8),
        make_images().double(),
        [1.0],
    ],
)
def test_bad_input_raises_as_torch_does(x):
    reference, optimized = make_sequential_pair("conv relu max")
    with pytest.raises((RuntimeError, TypeError)) as expected:
        reference(x)
    with pytest.raises(expected.type):
        optimized(x)
