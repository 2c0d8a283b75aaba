"""conv_transpose2d and ConvTranspose2d against stock torch."""

import itertools
import re

import pytest
import torch
from torch.autograd import forward_ad

import fastcnn
import fastcnn.nn.functional as F
from fastcnn import nn
from tests.support import torchscript
from tests.support.calls import (
    Call,
    assert_close,
    make_integers,
    run_forward_backward,
    to_channels_last,
)


def make_call(*, x=None, weight=None, groups=1, **options):
    x = make_integers(2, 4, 5, 6) if x is None else x
    weight = make_integers(4, 3, 3, 2) if weight is None else weight
    bias = make_integers(weight.shape[1] * groups)
    return Call("conv_transpose2d", x, weight, bias, groups=groups, **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"stride": (2, 3), "padding": (1, 0), "output_padding": (1, 2)},
        {"stride": [4], "dilation": (1, 2)},
        {"padding": 3, "dilation": 2, "groups": 2},
        {"stride": 2, "groups": 4, "weight": torch.arange(36.0).view(4, 1, 3, 3) % 3},
        {"x": torch.ones(4, 3, 3), "stride": 2},
    ],
    ids=lambda options: "-".join(options),
)
def test_geometry(device, options):
    make_call(**options).check(device)


@pytest.mark.parametrize(
    "layouts", list(itertools.product([torch.clone, to_channels_last], repeat=2))
)
def test_layouts(device_per_backend, layouts):
    x, weight = layouts[0](make_integers(2, 4, 5, 6)), layouts[1](make_integers(4, 3, 3, 2))
    make_call(x=x, weight=weight, stride=2).check(device_per_backend)


@pytest.mark.parametrize("gradient_index", range(3))
def test_one_gradient_alone(device, gradient_index):
    call = make_call(stride=2, padding=1)
    inputs = [t.requires_grad_(i == gradient_index) for i, t in enumerate(call.make_inputs(device))]
    actual, expected = (
        torch.autograd.grad(function(*inputs).square().sum(), inputs[gradient_index])
        for function in (call.bind_fastcnn(device), call.bind_reference(device))
    )
    assert_close(actual, expected)


def test_output_padding_beyond_the_stride_falls_back():
    call = make_call(dilation=3, output_padding=2)
    call.check("cpu")
    with fastcnn.use_backend("cpu"), pytest.raises(RuntimeError, match="cannot run"):
        call.check("cpu")


@pytest.mark.parametrize(
    "options",
    [
        {"stride": 0},
        {"padding": 4},
        {"padding": -1},
        {"output_padding": 1},
        {"groups": 3},
        {"x": torch.ones(2, 3, 5, 6)},
        {"x": torch.ones(5, 6)},
    ],
    ids=lambda options: "-".join(options),
)
def test_errors_are_torchs(options):
    call = make_call(**options)
    with pytest.raises(RuntimeError) as expected:
        call.run_reference()
    with pytest.raises(RuntimeError, match=re.escape(str(expected.value))):
        call.bind_fastcnn("cpu")(*call.make_inputs("cpu"))


def test_double_backward(device):
    call = make_call(stride=2, output_padding=1)

    def compute_second_derivatives(function):
        inputs = call.make_inputs(device)
        first = torch.autograd.grad(function(*inputs).square().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(g.square().sum() for g in first), inputs)

    assert_close(
        compute_second_derivatives(call.bind_fastcnn(device)),
        compute_second_derivatives(call.bind_reference(device)),
    )


def test_autocast():
    with torch.autocast("cpu"):
        assert make_call(stride=2).check("cpu")[0].dtype == torch.bfloat16


def test_compiled(device):
    call = make_call(stride=2, padding=1)
    compiled = torch.compile(F.conv_transpose2d, backend="aot_eager", fullgraph=True)
    actual = run_forward_backward(lambda *inputs: compiled(*inputs, 2, 1), call.make_inputs(device))
    assert_close(actual, call.run_reference())


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("size", [None, [10, 11], [2, 3, 9, 12]])
def test_layer(device, size):
    reference = torch.nn.ConvTranspose2d(4, 3, 3, 2, 1, device=device)
    optimized = nn.ConvTranspose2d(4, 3, 3, 2, 1, device=device)
    optimized.load_state_dict(reference.state_dict())
    x = make_integers(2, 4, 5, 6).to(device)
    for layer in (optimized, torchscript.script(optimized)):
        assert_close(layer(x, output_size=size), reference(x, output_size=size))
    with pytest.raises(ValueError, match="valid sizes range"):
        optimized(x, output_size=[20, 20])


@pytest.mark.parametrize("dispatch_path", ["backend", "stock"])
def test_the_strided_1x1_conv_that_crashes_onednn_in_channels_last(dispatch_path):
    x, weight = to_channels_last(make_integers(8, 200, 55, 55)), make_integers(200, 10, 1, 1)
    options = {"stride": 2, "output_padding": 1}
    expected = Call("conv_transpose2d", x.contiguous(), weight, **options).run_reference()
    call = Call("conv_transpose2d", x, weight, **options)
    with fastcnn.use_backend("torch") if dispatch_path == "backend" else forward_ad.dual_level():
        actual = run_forward_backward(call.bind_fastcnn("cpu"), call.make_inputs("cpu"))
    assert_close(actual, expected)
    assert actual[0].is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
@pytest.mark.parametrize("mapped", [(0, None), (None, 0), (0, 0)])
def test_a_strided_1x1_conv_in_channels_last_under_vmap(name, mapped):
    stacks = make_integers(2, 3, 5, 6, 4).movedim(-1, 2), make_integers(2, 4, 4, 1, 1)
    operands = [t if axis == 0 else t[0] for t, axis in zip(stacks, mapped, strict=True)]
    actual, expected = (
        torch.vmap(getattr(namespace, name), mapped)(*operands, stride=2)
        for namespace in (F, torch)
    )
    assert torch.equal(actual, expected)


def test_zero_background_stays_zero_in_training():
    x = torch.zeros(4, 64, 28, 28)
    x[:, :, 9:14, 9:14] = torch.rand(4, 64, 5, 5)
    y = Call("conv_transpose2d", x, torch.rand(64, 64, 3, 3), padding=1).check("cpu")[0]
    assert y.count_nonzero() == 4 * 64 * 7 * 7
