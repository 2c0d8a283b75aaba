"""conv2d and its fused forms against stock torch."""

import itertools
from math import inf, nan

import numpy as np
import pytest
import torch

import fastcnn.nn.functional as F
from tests.support import torch_functional
from tests.support.calls import (
    Call,
    assert_close,
    make_integers,
    run_forward_backward,
    to_channels_last,
)

FUNCTION_NAMES = ["conv2d", "conv2d_relu", "conv2d_relu_pool"]
IDENTITY = torch.ones(1, 1, 1, 1)


@pytest.mark.parametrize("name", FUNCTION_NAMES)
@pytest.mark.parametrize(
    "options",
    [
        {"stride": (2, 1), "padding": (0, 2)},
        {"stride": (2,), "padding": [1], "dilation": (2,)},
        {"padding": 4},
        {"padding": "valid", "stride": 2},
        {"padding": "same", "dilation": (1, 2)},
    ],
    ids=str,
)
def test_geometry(device, name, options):
    Call(
        name, make_integers(2, 3, 9, 10), make_integers(4, 3, 3, 3), make_integers(4), **options
    ).check(device)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("to_layout", [torch.clone, to_channels_last])
@pytest.mark.parametrize(("kernel", "dilation"), [((2, 4), 1), ((2, 2), 2)])
def test_same_padding_with_an_even_kernel(kernel, dilation, to_layout):
    x, weight = to_layout(make_integers(2, 3, 6, 7)), make_integers(4, 3, *kernel)
    Call("conv2d_relu", x, weight, padding="same", dilation=dilation).check("cpu")


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_same_padding_is_applied_once_in_the_fallback():
    x, weight = make_integers(2, 4, 6, 7), make_integers(4, 2, 2, 2)
    options = {"padding": "same", "groups": np.int64(2)}
    assert torch.equal(F.conv2d(x, weight, **options), torch.conv2d(x, weight, **options))


@pytest.mark.parametrize("name", FUNCTION_NAMES)
@pytest.mark.parametrize("groups", [2, 6])
def test_groups(device, name, groups):
    weight = make_integers(6, 6 // groups, 3, 3)
    Call(name, make_integers(2, 6, 7, 8), weight, make_integers(6), groups=groups).check(device)


@pytest.mark.parametrize("pool", ["max", "avg", "sum"])
@pytest.mark.parametrize(("size", "stride"), [(2, None), (2, 1), (3, 2), (3, None), ((1, 2), None)])
def test_conv_relu_pool_options(device, pool, size, stride):
    operands = make_integers(2, 3, 11, 10), make_integers(4, 3, 3, 3), make_integers(4)
    Call("conv2d_relu_pool", *operands, pool=pool, pool_size=size, pool_stride=stride).check(device)


def test_relu_passes_a_gradient_at_nan_and_selects_at_zero(device):
    x = torch.tensor([nan, 0.0, -0.0, -1.0, -1.0, 1e-40, 2.0]).view(7, 1, 1, 1)
    grad = torch.tensor([3.0, 1.0, 1.0, inf, nan, 5.0, 7.0]).view(7, 1, 1, 1)
    y, dx, _ = Call("conv2d_relu", x, IDENTITY).check(device, grad)
    assert dx.flatten().tolist() == [3, 0, 0, 0, 0, 5, 7]
    assert y[5].item() == x[5].item() > 0


@pytest.mark.parametrize("pool", ["max", "avg"])
@pytest.mark.parametrize("incoming", [1.0, inf, nan])
def test_every_window_of_special_values(device, pool, incoming):
    values = [nan, -inf, -1.0, -0.0, 0.0, 1.0, 2.0, inf]
    x = torch.tensor(list(itertools.product(values, repeat=4))).view(-1, 1, 2, 2)
    call, grad = Call("conv2d_relu_pool", x, IDENTITY, pool=pool), torch.tensor(incoming)
    grad = grad.expand(len(x), 1, 1, 1)
    actual = run_forward_backward(call.bind_fastcnn(device), call.make_inputs(device), grad)
    assert_close(
        actual[:2], run_forward_backward(call.bind_reference(), call.make_inputs("cpu"), grad)[:2]
    )


def test_bias_is_added_before_the_argmax(device):
    x = torch.tensor([1.0, 2.0, 0.0, 0.0]).view(1, 1, 2, 2)
    dx = Call("conv2d_relu_pool", x, IDENTITY, torch.tensor([1e8])).check(device)[1]
    assert dx.flatten().nonzero().tolist() == [[0]]


def test_values_are_rounded_before_the_argmax(unforced_device):
    x = torch.tensor([[1.0, 1.0, 0.0, 0.0], [0.0, 0.001, 0.0, 0.0]]).view(1, 2, 2, 2).bfloat16()
    dx = Call("conv2d_relu_pool", x, torch.ones(1, 2, 1, 1).bfloat16()).check(unforced_device)[1]
    assert dx[0, 0].flatten().nonzero().tolist() == [[0]]


@pytest.mark.parametrize("name", FUNCTION_NAMES)
@pytest.mark.parametrize("channels", [3, 32])
@pytest.mark.parametrize("special", [nan, inf])
def test_nonfinite_pixel_propagates_only_within_its_image(device, name, channels, special):
    x = make_integers(18, channels, 8, 8)
    x[5, 1, 3, 4] = special
    call = Call(name, x, make_integers(channels, channels, 3, 3), padding=1)
    (y, dx, _), expected = (
        run_forward_backward(call.bind_fastcnn(device), call.make_inputs(device)),
        call.run_reference(),
    )
    others = torch.arange(18) != 5
    assert not y.cpu()[~expected[0].isfinite()].isfinite().any()
    assert_close([y.cpu()[others], dx.cpu()[others]], [t[others] for t in expected[:2]])


def test_a_pixel_that_the_stride_skips_is_not_read(device):
    x = make_integers(2, 3, 8, 8)
    x[:, :, 2, :] = x[:, :, :, 5] = nan
    results = Call("conv2d", x, make_integers(4, 3, 2, 2), stride=3).check(device)
    assert all(tensor.isfinite().all() for tensor in results)


def test_zero_background_stays_zero_after_relu(device):
    """Real images have exact zeros, which a conv that rounds would turn into tiny positives."""
    x = torch.zeros(17, 32, 12, 12)
    x[:, :, 5:7, 5:7] = torch.rand(17, 32, 2, 2)
    call = Call("conv2d_relu", x, torch.rand(32, 32, 3, 3), torch.zeros(32), padding=1)
    y = call.check(device)[0]
    assert y.count_nonzero() == 17 * 32 * 4 * 4


def test_the_strided_1x1_conv_that_crashes_onednn_in_channels_last():
    x, weight = to_channels_last(make_integers(8, 10, 110, 110)), make_integers(200, 10, 1, 1)
    expected = Call("conv2d", x.contiguous(), weight, stride=2).run_reference()
    call = Call("conv2d", x, weight, stride=2)
    assert_close(run_forward_backward(call.bind_fastcnn("cpu"), call.make_inputs("cpu")), expected)


@pytest.mark.parametrize(
    "requires_grad", [n for n in itertools.product([False, True], repeat=3) if any(n)]
)
def test_frozen_operands(device, requires_grad):
    operands = make_integers(2, 3, 8, 8), make_integers(4, 3, 3, 3), make_integers(4)

    def compute_gradients(namespace, device):
        leaves = [
            t.to(device, copy=True).requires_grad_(n)
            for t, n in zip(operands, requires_grad, strict=True)
        ]
        namespace.conv2d_relu_pool(*leaves).square().sum().backward()
        return [leaf.grad for leaf in leaves]

    assert_close(compute_gradients(F, device), compute_gradients(torch_functional, "cpu"))


def test_a_weight_edited_through_data_is_read_again(device):
    x, weight = make_integers(17, 32, 6, 6).to(device), make_integers(32, 32, 3, 3).to(device)
    before = F.conv2d(x, weight)
    weight.data.neg_()
    assert_close(F.conv2d(x, weight), -before)


def test_a_block_saves_a_quarter_of_torchs_memory(device):
    call = Call(
        "conv2d_relu_pool",
        make_integers(8, 3, 18, 18),
        make_integers(16, 3, 3, 3),
        make_integers(16),
    )

    def count_saved_bytes(function):
        inputs, sizes = call.make_inputs(device), {}

        def pack(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            function(*inputs)
        del sizes[inputs[0].data_ptr()]
        return sum(sizes.values())

    assert (
        0
        < count_saved_bytes(call.bind_fastcnn(device))
        <= count_saved_bytes(call.bind_reference(device)) / 4
    )
