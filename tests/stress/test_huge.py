"""Tensors past 2^31 elements on the CPU kernels, forward and backward.

Zeros are inserted in the middle of one axis of a small tensor, so the small call is the
reference. Zeros that are only read take no memory, which leaves one result of 8.6 GB.
"""

import math
import mmap
from typing import NamedTuple

import pytest
import torch

import fastcnn
from fastcnn import backends, dispatch
from fastcnn.problems import TensorSpec
from tests.support.calls import (
    Call,
    assert_close,
    make_integers,
    run_forward_backward,
    to_channels_last,
)

from .support import requires_linux

pytestmark = [pytest.mark.stress, requires_linux]

BATCH, ROWS = 0, 2


class HugeCase(NamedTuple):
    kernel: str
    axis: int
    call: Call


def make_conv_case(kernel, axis, x, filters, size, name="conv2d_relu_pool", groups=1, **options):
    weight = make_integers(filters, x.shape[1] // groups, size, size)
    return HugeCase(
        kernel, axis, Call(name, x, weight, padding=size // 2, groups=groups, **options)
    )


def make_image(channels, width):
    return make_integers(1, channels, 32, width)


LAYERS = {
    "conv, many images": lambda: make_conv_case(
        "patches", BATCH, make_integers(4, 4, 64, 64), 2, 3
    ),
    "conv, one plane": lambda: make_conv_case("patches", ROWS, make_image(1, 4096), 1, 3, stride=2),
    "conv, one image": lambda: make_conv_case(
        "direct", ROWS, to_channels_last(make_image(64, 64)), 8, 3, stride=2
    ),
    "conv, a huge result": lambda: make_conv_case(
        "direct", ROWS, to_channels_last(make_image(2, 256)), 64, 1, "conv2d"
    ),
    "pointwise conv": lambda: make_conv_case(
        "pointwise", ROWS, make_image(2, 256), 64, 1, "conv2d"
    ),
    "conv, small tiles": lambda: make_conv_case(
        "winograd2", ROWS, to_channels_last(make_image(128, 64)), 4, 3
    ),
    "conv, large tiles": lambda: HugeCase(  # Integers would select a fallback.
        "winograd4",
        BATCH,
        Call("conv2d", torch.randn(4, 128, 16, 16), torch.randn(4, 128, 3, 3) / 32, padding=1),
    ),
    "depthwise conv": lambda: make_conv_case(
        "depthwise", ROWS, to_channels_last(make_image(32, 64)), 32, 3, groups=32, stride=2
    ),
    "max pool, one plane": lambda: HugeCase(
        "halving", ROWS, Call("max_pool2d", make_image(1, 4096), 2)
    ),
    "max pool, many images": lambda: HugeCase(
        "bands", BATCH, Call("max_pool2d", make_integers(4, 4, 64, 64), 3, 4, 1)
    ),
    "average pool": lambda: HugeCase(
        "channels", ROWS, Call("avg_pool2d", to_channels_last(make_image(32, 64)), 4)
    ),
    "global pool": lambda: HugeCase(
        "global", BATCH, Call("adaptive_avg_pool2d", make_integers(4, 16, 32, 32), 1)
    ),
}


@pytest.fixture(autouse=True)
def cpu_kernels():
    dispatch.clear()
    with fastcnn.use_backend("cpu"):
        yield
    dispatch.clear()


def get_end_slices(tensor, axis, length):
    """The first and the last `length`."""
    return tensor.narrow(axis, 0, length), tensor.narrow(axis, -length, length)


def insert_zeros(small, axis, size):
    """Its first and last quarters, with zeros between them."""
    shape = [size if index == axis else n for index, n in enumerate(small.shape)]
    layout = torch.channels_last if small.dim() == 4 and small.stride(3) > 1 else None
    spec = TensorSpec.from_tensor(torch.empty(shape, device="meta", memory_format=layout))
    pages = mmap.mmap(-1, spec.numel * small.itemsize, mmap.MAP_PRIVATE)
    pages.madvise(mmap.MADV_HUGEPAGE)
    huge = torch.frombuffer(pages, dtype=small.dtype).as_strided(spec.shape, spec.strides)
    quarter = small.shape[axis] // 4
    for target, source in zip(
        get_end_slices(huge, axis, quarter), get_end_slices(small, axis, quarter), strict=True
    ):
        target.copy_(source)
    return huge


def assert_zeros_inserted(huge, small, axis):
    huge, half = huge.detach(), small.shape[axis] // 2
    assert_close(get_end_slices(huge, axis, half), get_end_slices(small, axis, half))
    middle = huge.narrow(axis, half, huge.shape[axis] - 2 * half)
    assert middle.amin() == middle.amax() == 0


def get_factor_past_int32(*tensors):
    return math.ceil(1.01 * 2**31 / max(tensor.numel() for tensor in tensors))


@pytest.mark.parametrize("name", LAYERS)
def test_layers(monkeypatch, name):
    kernel, axis, call = LAYERS[name]()
    x, *weights = call.make_inputs("cpu")
    x = insert_zeros(x.detach(), axis, x.shape[axis]).requires_grad_()
    y = call.bind_reference()(x, *weights)
    grad = insert_zeros(torch.randint_like(y, -2, 3), axis, y.shape[axis])
    y, dx, *dweights = run_forward_backward(call.bind_reference(), [x, *weights], grad)
    factor = get_factor_past_int32(x, y)

    listed = backends.list_kernels
    monkeypatch.setattr(
        backends,
        "list_kernels",
        lambda *key: sorted(listed(*key), key=lambda k: kernel not in k.name),
    )
    huge_x = insert_zeros(x.detach(), axis, factor * x.shape[axis]).requires_grad_()
    huge_y = call.bind_fastcnn("cpu")(huge_x, *weights)
    assert max(huge_x.numel(), huge_y.numel()) > 2**31
    assert_zeros_inserted(huge_y, y, axis)
    huge_grad = insert_zeros(grad, axis, huge_y.shape[axis])
    huge_dx, *actual = torch.autograd.grad(huge_y, [huge_x, *weights], huge_grad)
    assert_zeros_inserted(huge_dx, dx, axis)
    assert_close(actual, dweights)
    (plan,) = dispatch.plans()
    assert plan.kernel_names[-1] == f"cpu/{kernel}"


@pytest.mark.parametrize(
    ("shape", "axis", "kernel"), [((4, 4096), BATCH, "classes"), ((1, 64, 64), 2, "samples")]
)
def test_loss(shape, axis, kernel):
    """Class 0 is ignored, so the zeros in the middle do not count."""
    logits, target = make_integers(*shape), torch.randint(1, shape[1], (shape[0], *shape[2:]))
    factor, target_axis = get_factor_past_int32(logits), max(axis - 1, 0)

    def run(functional, size):
        labels = insert_zeros(target, target_axis, size)
        x = insert_zeros(logits, axis, size).requires_grad_()
        return run_forward_backward(
            lambda x: functional.cross_entropy(x, labels, ignore_index=0), [x]
        )

    expected, gradient = run(torch.nn.functional, shape[axis])
    loss, huge = run(fastcnn.nn.functional, factor * shape[axis])
    assert huge.numel() > 2**31
    assert_close(loss, expected)
    assert_zeros_inserted(huge, gradient, axis)
    assert [plan.kernel_names for plan in dispatch.plans()] == [[f"cpu/{kernel}", "cpu/scale"]]
