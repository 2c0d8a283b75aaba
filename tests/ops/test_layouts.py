"""Strides, ranks, empty tensors and dtypes: the output's metadata must match torch's."""

import pytest
import torch

import fastcnn.nn.functional as F
from tests.support import torch_functional
from tests.support.calls import Call, assert_close, make_integers, to_channels_last

INPUTS = {
    "channels-last": lambda: to_channels_last(make_integers(2, 3, 6, 6)),
    "one channel": lambda: make_integers(2, 1, 6, 6),
    "one channel, channels-last": lambda: to_channels_last(make_integers(2, 1, 6, 6)),
    "one image from HWC": lambda: make_integers(6, 6, 3).permute(2, 0, 1).unsqueeze(0),
    "one image from NHWC": lambda: make_integers(1, 6, 6, 3).permute(0, 3, 1, 2),
    "crop": lambda: make_integers(2, 3, 8, 9)[:, :, 1:7, 2:8],
    "channels-last crop": lambda: to_channels_last(make_integers(2, 3, 8, 9))[:, :, 1:7, 2:8],
    "channels-last channel slice": lambda: to_channels_last(make_integers(2, 5, 6, 6))[:, 1:4],
    "transposed": lambda: make_integers(2, 3, 6, 6).mT,
    "expanded batch": lambda: make_integers(1, 3, 6, 6).expand(2, -1, -1, -1),
    "expanded channel": lambda: make_integers(2, 1, 6, 6).expand(-1, 3, -1, -1),
    "misaligned": lambda: make_integers(217)[1:].view(2, 3, 6, 6),
    "unbatched": lambda: make_integers(3, 6, 6),
    "unbatched HWC": lambda: make_integers(6, 6, 3).permute(2, 0, 1),
}

CALLS = {
    "conv": lambda x: Call("conv2d", x, make_integers(4, x.shape[-3], 3, 3), make_integers(4)),
    "channels-last conv": lambda x: Call(
        "conv2d_relu", x, to_channels_last(make_integers(4, x.shape[-3], 3, 3))
    ),
    "channels-last 1x1": lambda x: Call(
        "conv2d", x, to_channels_last(make_integers(4, x.shape[-3], 1, 1))
    ),
    "one filter": lambda x: Call("conv2d_relu_pool", x, make_integers(1, x.shape[-3], 3, 3)),
    "one pixel": lambda x: Call("conv2d_relu_pool", x, make_integers(4, x.shape[-3], 5, 5)),
    "whole image": lambda x: Call("conv2d_relu", x, make_integers(4, x.shape[-3], 6, 6)),
    "block": lambda x: Call(
        "conv2d_relu_pool", x, make_integers(4, x.shape[-3], 3, 3), make_integers(4)
    ),
    "max": lambda x: Call("max_pool2d", x, 2),
    "avg": lambda x: Call("avg_pool2d", x, 3, 2, 1),
    "global": lambda x: Call("adaptive_avg_pool2d", x, 1),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("x", INPUTS)
def test_input_strides(device, x, call):
    CALLS[call](INPUTS[x]()).check(device)


@pytest.mark.parametrize("call", ["conv", "block", "max", "avg"])
@pytest.mark.parametrize("to_layout", [torch.clone, to_channels_last], ids=["nchw", "nhwc"])
def test_incoming_gradient_strides(device, to_layout, call):
    call = CALLS[call](to_layout(make_integers(2, 3, 6, 6)))
    n, c, h, w = shape = call.run_reference()[0].shape
    for grad in (
        torch.tensor(2.0).expand(shape),
        make_integers(n, c, 1, 1).expand(shape),
        to_channels_last(make_integers(n, c + 2, h, w))[:, 1:-1],
        to_channels_last(make_integers(*shape)),
        make_integers(n, c, w, h).mT,
    ):
        call.check(device, grad)


@pytest.mark.parametrize("weight_channels_last", [False, True])
def test_a_parameters_gradient_keeps_its_layout(device, weight_channels_last):
    x, weight = make_integers(2, 3, 6, 6).to(device), make_integers(4, 3, 3, 3).to(device)
    x, weight = (
        (x, to_channels_last(weight)) if weight_channels_last else (to_channels_last(x), weight)
    )
    weight = torch.nn.Parameter(weight)
    F.conv2d(x, weight).sum().backward()
    assert weight.grad.stride() == weight.stride()


@pytest.mark.parametrize("call", CALLS)
def test_an_empty_batch(unforced_device, call):
    assert len(CALLS[call](make_integers(0, 3, 6, 6)).check(unforced_device)[0]) == 0


@pytest.mark.parametrize(
    "call",
    [
        Call("conv2d", torch.ones(2, 0, 6, 6), torch.ones(4, 0, 3, 3)),
        Call("adaptive_avg_pool2d", torch.ones(2, 0, 6, 6), 1),
        Call("adaptive_avg_pool2d", torch.ones(2, 3, 0, 6), 1),
        Call("linear_relu", torch.ones(0, 3), torch.ones(4, 3), torch.ones(4)),
        Call("linear", torch.ones(2, 0), torch.ones(4, 0), torch.ones(4)),
        Call("linear", torch.ones(2, 3), torch.ones(0, 3)),
        *(
            Call("cross_entropy", torch.ones(0, 3), torch.ones(0).long(), reduction=reduction)
            for reduction in ("none", "mean", "sum")
        ),
    ],
    ids=repr,
)
def test_other_empty_tensors(call):
    call.check("cpu")


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16, torch.int64])
def test_other_types(dtype):
    x, weight = (
        to_channels_last(make_integers(2, 3, 6, 6)).to(dtype),
        make_integers(4, 3, 3, 3).to(dtype),
    )
    Call("conv2d_relu_pool", x, weight).check("cpu")
    Call("max_pool2d", x, 2).check("cpu")
    Call("avg_pool2d", x, 2).check("cpu")
    Call("linear_relu", x.flatten(1), x.flatten(1)).check("cpu")
    if dtype.is_floating_point:
        Call("cross_entropy", x, torch.randint(3, (2, 6, 6))).check("cpu")


def test_complex_numbers():
    x = torch.randn(2, 3, 4, 4, dtype=torch.complex64)
    Call("conv2d", x, x).check("cpu")
    Call("linear", x, x[0, 0]).check("cpu")


def test_a_lazily_negated_view():
    x = torch.complex(make_integers(2, 3, 4, 4), make_integers(2, 3, 4, 4)).conj().imag
    assert x.is_neg()
    assert_close(F.max_pool2d(x, 2), torch_functional.max_pool2d(x, 2))


def test_a_sparse_input():
    x, weight = make_integers(5, 7), make_integers(4, 7)
    assert_close(F.linear(x.to_sparse(), weight), torch_functional.linear(x, weight))


@pytest.mark.parametrize("call", CALLS)
def test_the_meta_device(call):
    call = CALLS[call](to_channels_last(make_integers(2, 3, 6, 6)))
    actual, expected = (
        f("meta")(*call.make_inputs("meta")) for f in (call.bind_fastcnn, call.bind_reference)
    )
    assert (actual.shape, actual.stride()) == (expected.shape, expected.stride())
