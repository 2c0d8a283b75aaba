"""Tensors past 2^31 elements, in float16.

All images are zero but the first and the last, so the small call on those two gives every answer.
"""

import pytest
import torch
from filelock import FileLock

import fastcnn.nn.functional as F
from tests.support.calls import (
    Call,
    assert_close,
    make_grad_output,
    make_integers,
    run_forward_backward,
    to_channels_last,
)

pytestmark = pytest.mark.gpu

# One test at a time holds up to five tensors of 4.3 GB.
REQUIRED_BYTES = 32 << 30

CALLS = {
    "block": lambda r: Call("conv2d_relu_pool", r(2, 4, 64, 64), r(4, 4, 3, 3), padding=1),
    "wide conv": lambda r: Call("conv2d_relu", to_channels_last(r(2, 32, 16, 16)), r(32, 32, 1, 1)),
    "depthwise conv": lambda r: Call(
        "conv2d_relu", to_channels_last(r(2, 32, 16, 16)), r(32, 1, 3, 3), padding=1, groups=32
    ),
    "max pool": lambda r: Call("max_pool2d", r(2, 4, 64, 64), 3, 2, 1),
    "average pool": lambda r: Call("avg_pool2d", to_channels_last(r(2, 16, 32, 32)), 2),
    "linear": lambda r: Call("linear_relu", r(2, 1024), r(16, 1024)),
}


@pytest.fixture(autouse=True)
def gpu_memory_lock(tmp_path_factory):
    """Serializes parallel workers, because the GPU cannot hold all of these tensors at once."""
    if torch.cuda.get_device_properties(0).total_memory < REQUIRED_BYTES:
        pytest.skip("needs 32 GB of GPU memory")
    with FileLock(tmp_path_factory.getbasetemp().parent / "huge-tensors.lock"):
        yield
        torch.cuda.empty_cache()


def pad_batch_with_zeros(ends, batch):
    layout = torch.channels_last if ends.dim() == 4 and ends.stride(1) == 1 else None
    shape = (batch, *ends.shape[1:])
    huge = torch.empty(shape, dtype=ends.dtype, device="cuda", memory_format=layout).zero_()
    huge[0], huge[-1] = ends.detach().cuda()
    return huge


def assert_zero_padded(huge, ends):
    assert_close(torch.stack([huge[0], huge[-1]]), ends)
    assert [float(bound) for bound in huge[1:-1].detach().aminmax()] == [0, 0]


def get_batch_size_past_int32(ends):
    return 2**31 // ends[0].numel() + 3


@pytest.mark.parametrize("name", CALLS)
def test_layers(backend, name):
    call = CALLS[name](lambda *shape: make_integers(*shape).half())
    function, (ends, *parameters) = call.bind_fastcnn("cuda"), call.make_inputs("cuda")
    y_ends, *gradients = run_forward_backward(
        call.bind_reference(), [t.float() for t in call.make_inputs("cpu")]
    )
    batch = get_batch_size_past_int32(ends)

    x = pad_batch_with_zeros(ends, batch).requires_grad_()
    y = function(x, *parameters)
    assert_zero_padded(y, y_ends.half())
    grad = torch.zeros_like(y)
    grad[0], grad[-1] = make_grad_output(y_ends).half().cuda()
    dx, *others = torch.autograd.grad(y, [x, *parameters], grad)
    assert_zero_padded(dx, gradients[0].half())
    assert_close(others, [gradient.half() for gradient in gradients[1:]])


@pytest.mark.parametrize("channels_last", [False, True])
def test_batch_norm(backend, channels_last):
    """Here the two images alternate, which leaves the statistics as they are."""
    ends = make_integers(2, 16, 32, 32)
    ends = (to_channels_last(ends) if channels_last else ends).half()
    y_ends, dx_ends = run_forward_backward(
        lambda x: torch.nn.functional.batch_norm(x, None, None, training=True),
        [ends.float().detach().requires_grad_()],
    )

    def interleave_images(pair):
        huge = pad_batch_with_zeros(ends, 2 * (get_batch_size_past_int32(ends) // 2))
        huge[0::2], huge[1::2] = pair.detach().cuda()
        return huge

    x = interleave_images(ends).requires_grad_()
    y = F.batch_norm(x, None, None, training=True)
    (dx,) = torch.autograd.grad(y, x, interleave_images(make_grad_output(y_ends)))
    for images in slice(2), slice(-2, None):
        assert_close([y[images], dx[images]], [y_ends.half(), dx_ends.half()])


def test_loss(backend):
    ends, classes = make_integers(2, 4096), torch.tensor([5, 4095])
    loss, gradient = Call("cross_entropy", ends, classes).run_reference()
    batch = get_batch_size_past_int32(ends)
    target = torch.full((batch,), -100)
    target[0], target[-1] = classes

    logits = pad_batch_with_zeros(ends.half(), batch).requires_grad_()
    actual = run_forward_backward(lambda x: F.cross_entropy(x, target.cuda()), [logits])
    assert_close(actual[0], loss.half())
    assert_zero_padded(actual[1], gradient.half())
