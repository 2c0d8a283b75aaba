"""dropout's random bits differ from torch's, so these tests check its invariants."""

from math import inf, nan

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fastcnn.nn.functional as F
from tests.support.calls import assert_close, run_forward_backward, to_channels_last


@pytest.mark.parametrize("p", [0.1, 0.5, 0.9])
def test_each_element_is_dropped_or_scaled(device, p):
    x = (1 + torch.rand(301, 333, device=device)).requires_grad_()
    y = F.dropout(x, p)
    kept, grad = y != 0, torch.randn_like(y)
    y.backward(grad)
    assert_close([y, x.grad], [x * kept / (1 - p), grad * kept / (1 - p)])
    assert abs(kept.float().mean() - (1 - p)) < 5 * (p * (1 - p) / x.numel()) ** 0.5


def test_seed_determines_the_mask(device):
    x = torch.ones(1000, device=device)
    torch.manual_seed(1)
    first, second = F.dropout(x), F.dropout(x)
    torch.manual_seed(1)
    assert torch.equal(F.dropout(x), first)
    assert 400 < (first != second).sum() < 600


@pytest.mark.parametrize(
    "to_layout",
    [
        torch.clone,
        to_channels_last,
        lambda x: x.mT,
        lambda x: x[:, ::2],
        lambda x: x[:1].expand_as(x),
    ],
    ids=["nchw", "nhwc", "transposed", "sliced", "expanded"],
)
@pytest.mark.parametrize("to_grad_layout", [torch.clone, to_channels_last], ids=["nchw", "nhwc"])
def test_both_passes_use_one_mask_in_any_layout(unforced_device, to_layout, to_grad_layout):
    x = to_layout(torch.ones(2, 6, 5, 7, device=unforced_device)).requires_grad_()
    y, dx = run_forward_backward(F.dropout, [x], to_grad_layout(torch.ones(x.shape)))
    assert torch.equal(y, dx)
    assert y.stride() == torch.nn.functional.dropout(x).stride()


@pytest.mark.parametrize("options", [{"p": 0.0}, {"training": False}], ids=str)
def test_nothing_to_drop(device, options):
    x, state = torch.randn(5, device=device), torch.get_rng_state()
    assert F.dropout(x, **options) is x
    assert torch.equal(torch.get_rng_state(), state)


def test_everything_dropped(unforced_device):
    x = torch.randn(5, device=unforced_device, requires_grad=True)
    assert not any(
        tensor.any() for tensor in run_forward_backward(lambda x: F.dropout(x, 1.0), [x])
    )


def test_in_place(unforced_device):
    x = torch.ones(1000, device=unforced_device)
    assert F.dropout(x, inplace=True) is x
    assert set(x.tolist()) == {0, 2}


def test_dropped_nan_or_inf_stays_nonfinite(device):
    assert not F.dropout(torch.tensor([nan, inf] * 50, device=device)).isfinite().any()


@pytest.mark.parametrize("shape", [(), (0, 3)], ids=str)
def test_scalar_and_empty_input(shape):
    assert F.dropout(torch.ones(shape)).shape == shape


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_the_mask(device, reentrant):
    x = torch.ones(1000, device=device, requires_grad=True)
    y = checkpoint(lambda x: F.dropout(x).square(), x, use_reentrant=reentrant)
    y.sum().backward()
    assert torch.equal(x.grad, 2 * y)


def test_double_backward_uses_the_same_mask(device):
    x = torch.ones(1000, device=device, requires_grad=True)
    y = F.dropout(x)
    (dx,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
    dx.sum().backward()
    assert torch.equal(x.grad, 4 * y)


def test_batched_gradients_share_the_mask():
    x = torch.ones(50, requires_grad=True)
    y = F.dropout(x)
    (jacobian,) = torch.autograd.grad(y, x, torch.eye(50), is_grads_batched=True)
    assert torch.equal(jacobian, y.diag())


def test_compiled_calls_draw_fresh_masks(unforced_device):
    compiled = torch.compile(
        lambda x: (F.dropout(x), F.dropout(x)), backend="aot_eager", fullgraph=True
    )
    x = torch.ones(1000, device=unforced_device, requires_grad=True)
    first, second = compiled(x)
    (first + second).sum().backward()
    assert torch.equal(x.grad, first + second)
    assert not torch.equal(first, second)
    assert not torch.equal(first, compiled(x)[0])


def test_vmap_draws_a_mask_per_sample():
    rows = torch.vmap(F.dropout, randomness="different")(torch.ones(2, 100))
    assert not torch.equal(rows[0], rows[1])
