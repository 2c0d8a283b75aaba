"""The pools against stock torch."""

from math import inf, nan

import pytest
import torch

import fastcnn.nn.functional as F
from tests.support.calls import Call, assert_close, copy_to_device, make_integers, to_channels_last

LAYOUTS = pytest.mark.parametrize(
    "to_layout", [torch.clone, to_channels_last], ids=["nchw", "nhwc"]
)


@LAYOUTS
@pytest.mark.parametrize(
    ("window", "argmax"),
    [
        ([1, 1, 1, 1], 0),
        ([0, 5, 5, 0], 1),
        ([nan, 9, 1, 2], 0),
        ([nan, 9, nan, 2], 2),
        ([nan] * 4, 3),
        ([inf, nan, inf, 1], 1),
        ([-inf] * 4, 0),
        ([-0.0, 0.0, -1, -1], 0),
        ([0.0, -0.0, -1, -1], 0),
        ([0, 1e-40, 0, 0], 1),
    ],
    ids=str,
)
def test_argmax_of_a_window(device_per_backend, to_layout, window, argmax):
    window = torch.tensor(window, dtype=torch.float32)
    x = to_layout(window.view(2, 2).repeat(2, 35, 1, 9)).to(device_per_backend).requires_grad_()
    y = F.max_pool2d(x, 2)
    y.backward(torch.full_like(y, inf))
    expected = torch.zeros(4).index_fill(0, torch.tensor(argmax), inf)
    assert torch.equal(x.grad.cpu(), expected.view(2, 2).repeat(2, 35, 1, 9))
    if window[argmax].isnan():
        assert y.isnan().all()
    else:  # Bit for bit, for the sign of a zero.
        assert (y.detach().cpu().view(torch.int32) == window[argmax].view(torch.int32)).all()


@LAYOUTS
@pytest.mark.parametrize("value", [-inf, -1.0])
def test_padding_is_never_the_argmax(device, to_layout, value):
    x = to_layout(torch.full((1, 3, 4, 4), value))
    dx = Call("max_pool2d", x, 3, 2, 1).check(device, torch.ones(1, 3, 2, 2))[1]
    assert dx[0, 0].flatten().nonzero().flatten().tolist() == [0, 1, 4, 5]


@pytest.mark.parametrize("name", ["max_pool2d", "avg_pool2d"])
def test_nan_outside_all_windows_is_not_read(device, name):
    x = make_integers(2, 3, 5, 5)
    x[:, :, 4, :] = x[:, :, :, 4] = nan
    assert Call(name, x, 2).check(device)[0].isfinite().all()


def test_a_window_of_nothing_but_padding_passes_no_gradient(device):
    x = torch.ones(2, 3, 2, 2, device=device, requires_grad=True)
    y = F.max_pool2d(x, 2, 1, 1, dilation=3)
    y.sum().backward()
    assert (y == -inf).all()
    assert not x.grad.any()


@pytest.mark.parametrize("name", ["max_pool2d", "avg_pool2d", "sum_pool2d"])
@pytest.mark.parametrize(
    ("size", "kernel", "stride", "padding", "windows"),
    [
        (5, 2, 2, 0, 3),
        (5, 2, 2, 1, 3),
        (6, 1, 2, 0, 3),
        (5, 3, 3, 1, 2),
        (1, 2, 2, 0, 1),
        (2, 3, 2, 0, 1),
        (4, 3, 2, 1, 3),
    ],
)
def test_ceil_mode(device, name, size, kernel, stride, padding, windows):
    call = Call(name, make_integers(2, 3, size, size), kernel, stride, padding, ceil_mode=True)
    assert call.check(device)[0].shape[2:] == (windows, windows)


@LAYOUTS
@pytest.mark.parametrize("count_include_pad", [True, False])
@pytest.mark.parametrize("divisor", [None, 1, 5, -1])
def test_divisors(device, to_layout, count_include_pad, divisor):
    x = to_layout(make_integers(2, 3, 4, 7))
    Call("avg_pool2d", x, 3, 2, 1, True, count_include_pad, divisor).check(device)


@pytest.mark.parametrize("name", ["max_pool2d", "avg_pool2d"])
@pytest.mark.parametrize(
    "geometry",
    [((2,),), (2, []), ([3, 2], (1,), [1, 0]), (2, None), (torch.Size([6, 7]),)],
    ids=str,
)
def test_size_argument_forms(device, name, geometry):
    Call(name, make_integers(2, 3, 6, 7), *geometry).check(device)


@LAYOUTS
@pytest.mark.parametrize("size", [1, (1, 1), [1, 1]], ids=str)
def test_global_average(device, to_layout, size):
    Call("adaptive_avg_pool2d", to_layout(make_integers(2, 3, 6, 5)), size).check(device)


@LAYOUTS
@pytest.mark.parametrize("size", [2, (3, 2), 5, 9, (None, 2), (None, None)], ids=str)
def test_other_adaptive_sizes(to_layout, size):
    Call("adaptive_avg_pool2d", to_layout(make_integers(2, 3, 6, 4)), size).check("cpu")


@pytest.mark.parametrize("shape", [(4, 5), (2, 2, 3, 4, 5)], ids=str)
def test_global_average_of_other_ranks(shape):
    Call("adaptive_avg_pool2d", make_integers(*shape), 1).check("cpu")


def test_a_max_window_too_large_for_a_mask(unforced_device):
    Call("max_pool2d", torch.randn(2, 3, 33, 34), 16).check(unforced_device)


def test_return_indices(unforced_device):
    x = copy_to_device(to_channels_last(make_integers(2, 3, 6, 7)), unforced_device)
    expected = torch.nn.functional.max_pool2d(x, 2, return_indices=True)
    assert_close(F.max_pool2d(x, 2, return_indices=True), expected)


def test_a_float16_average_does_not_overflow(unforced_device):
    x = torch.full((1, 2, 2, 2), 60000, dtype=torch.float16, device=unforced_device)
    assert F.avg_pool2d(x, 2).flatten().tolist() == [60000, 60000]
