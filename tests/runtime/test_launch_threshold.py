"""A standalone op whose launch costs more than its kernel saves falls back to ATen."""

import pytest
import torch

import fastcnn
import fastcnn.nn.functional as F
from fastcnn import dispatch, nn

CALLS = {
    "max_pool": lambda F, x: F.max_pool2d(x, 2),
    "avg_pool": lambda F, x: F.avg_pool2d(x, 2),
    "adaptive_avg_pool": lambda F, x: F.adaptive_avg_pool2d(x, 1),
    "norm": lambda F, x: F.batch_norm(x, None, None, training=True),
    "linear": lambda F, x: F.linear(x.flatten(1), torch.ones(90, 64)),
    "loss": lambda F, x: F.cross_entropy(x.flatten(1), torch.zeros(len(x), dtype=torch.int64)),
}


@pytest.fixture(autouse=True)
def clear_plans():
    dispatch.clear()


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_size_decides_unless_a_backend_is_forced(call):
    small, large = torch.randn(2, 4, 4, 4), torch.randn(4096, 4, 4, 4)
    assert torch.equal(call(F, small), call(torch.nn.functional, small))
    assert not dispatch.plans()
    call(F, large)
    with fastcnn.use_backend("cpu"):
        call(F, small)
    assert [plan.forward.name[:4] for plan in dispatch.plans()] == ["cpu/"] * 2


def test_ops_in_a_plan_stay_on_the_kernels():
    nn.Sequential(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(4, 3))(torch.randn(2, 1, 4, 4))
    assert [plan.forward.name for plan in dispatch.plans()] == ["cpu/bands", "cpu/gemm"]


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize(
    "x", [torch.ones(()), torch.ones(3, 2).to_sparse()], ids=["scalar", "sparse"]
)
def test_unsupported_tensors_get_torchs_errors(call, x):
    with pytest.raises(Exception) as expected:
        call(torch.nn.functional, x)
    with pytest.raises(expected.type):
        call(F, x)
