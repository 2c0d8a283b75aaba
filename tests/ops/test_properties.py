"""Seeded random shapes, strides and options on the CPU kernels."""

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import fastcnn
from tests.support.calls import Call, assert_close, make_integers, run_forward_backward

EXAMPLES = settings(max_examples=120)


@pytest.fixture(autouse=True)
def cpu_kernels():
    with fastcnn.use_backend("cpu"):
        yield


def make_pair_strategy(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


# Around the vector widths.
COUNTS = st.sampled_from([1, 2, 3, 5, 8, 15, 16, 17, 33])


@st.composite
def draw_strided_tensor(draw, *shape):
    """Small integers, dense in either layout or a view with any order of axes, steps and offset."""
    torch.manual_seed(draw(st.integers(0, 99)))
    axes = list(range(len(shape)))
    usual = [axes, [0, 2, 3, 1]] if len(shape) == 4 else [axes]
    order = draw(st.sampled_from(usual) | st.permutations(axes))
    gaps = st.tuples(*(st.integers(1, 2) for _ in axes))
    steps, offset = draw(st.just([1] * len(shape)) | gaps), draw(st.integers(0, 1))
    strides, extent = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = extent * steps[axis]
        extent = strides[axis] * shape[axis]
    return make_integers(extent + offset).as_strided(shape, strides, offset)


@EXAMPLES
@given(
    st.data(),
    COUNTS,
    COUNTS,
    COUNTS,
    make_pair_strategy(1, 5),
    make_pair_strategy(1, 3),
    make_pair_strategy(0, 3),
    make_pair_strategy(1, 2),
)
def test_conv(data, batch, channels, filters, kernel, stride, padding, dilation):
    pool = data.draw(st.sampled_from([None, "max", "avg", "sum"]))
    name = "conv2d_relu_pool" if pool else data.draw(st.sampled_from(["conv2d", "conv2d_relu"]))
    image = [
        max(1, d * (k - 1) + 1 + s - 2 * p) + data.draw(st.integers(0, 9))
        for k, s, p, d in zip(kernel, stride, padding, dilation, strict=True)
    ]
    x = data.draw(draw_strided_tensor(batch, channels, *image))
    weight = data.draw(draw_strided_tensor(filters, channels, *kernel))
    bias = data.draw(st.none() | draw_strided_tensor(filters))
    options = {"pool": pool} if pool else {}
    call = Call(name, x, weight, bias, stride, padding, dilation, **options)
    # float64 stays clear of oneDNN, which crashes on some strided channels-last convs.
    expected = run_forward_backward(
        call.bind_reference(), [tensor.double() for tensor in call.make_inputs("cpu")]
    )
    actual = run_forward_backward(call.bind_fastcnn("cpu"), call.make_inputs("cpu"))
    assert_close(actual, [tensor.float() for tensor in expected])
    assert actual[0].stride() == call.bind_reference()(*call.make_inputs("cpu")).stride()


@EXAMPLES
@given(
    st.data(),
    st.integers(1, 3),
    COUNTS,
    make_pair_strategy(1, 20),
    make_pair_strategy(1, 4),
    make_pair_strategy(1, 3),
    st.booleans(),
)
def test_pool(data, batch, channels, image, kernel, stride, ceil_mode):
    padding = [data.draw(st.integers(0, size // 2)) for size in kernel]
    x = data.draw(draw_strided_tensor(batch, channels, *image))
    if data.draw(st.booleans()):
        dilation = data.draw(make_pair_strategy(1, 2))
        call = Call("max_pool2d", x, kernel, stride, padding, dilation, ceil_mode)
    else:
        dilation = 1, 1
        divisors = data.draw(st.booleans()), data.draw(st.sampled_from([None, 1, 3]))
        call = Call("avg_pool2d", x, kernel, stride, padding, ceil_mode, *divisors)
    # Stock's backward pass writes out of bounds for a window that holds only padding.
    assume(all(n > d * (k - 1) for n, k, d in zip(image, kernel, dilation, strict=True)))
    call.check("cpu")


@EXAMPLES
@given(st.data(), st.lists(COUNTS, max_size=2), st.integers(1, 70), st.integers(1, 70))
def test_linear(data, leading, in_features, out_features):
    name = data.draw(st.sampled_from(["linear", "linear_relu"]))
    x = data.draw(draw_strided_tensor(*leading, in_features))
    weight = data.draw(draw_strided_tensor(out_features, in_features))
    Call(name, x, weight, data.draw(st.none() | draw_strided_tensor(out_features))).check("cpu")


@EXAMPLES
@given(st.data(), COUNTS, st.integers(1, 70), st.lists(st.integers(1, 5), max_size=2))
def test_loss(data, batch, classes, trailing):
    logits = data.draw(draw_strided_tensor(batch, classes, *trailing))
    options = {
        "weight": data.draw(st.sampled_from([None, 0.5 + torch.rand(classes)])),
        "reduction": data.draw(st.sampled_from(["none", "mean", "sum"])),
        "label_smoothing": data.draw(st.sampled_from([0.0, 0.2])),
    }
    if data.draw(st.booleans()):
        target = data.draw(draw_strided_tensor(*logits.shape)).softmax(1)
    else:
        target = torch.randint(classes, (batch, *trailing))
        options["ignore_index"] = data.draw(st.integers(-1, 2))
    Call("cross_entropy", logits, target, **options).check("cpu")
