import concurrent.futures

import pytest
import torch

import fastcnn
import fastcnn.nn.functional as F
from fastcnn import dispatch
from fastcnn.dispatch import cache

pytestmark = pytest.mark.no_launch_threshold


def test_the_plan_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(cache, "CAPACITY", 5)
    dispatch.clear()
    for width in range(2, 20):
        F.max_pool2d(torch.ones(1, 1, 2, width), 2)
    assert [plan.problem.input_size[1] for plan in dispatch.plans()] == [15, 16, 17, 18, 19]
    assert len(dispatch.cached_runners) == 5


def test_an_unknown_backend_is_named():
    with pytest.raises(ValueError, match="no backend 'gpu'"), fastcnn.use_backend("gpu"):
        pass


def test_a_forced_backend_refuses_what_it_cannot_run():
    with fastcnn.use_backend("cpu"), pytest.raises(fastcnn.BackendError, match="float64"):
        F.max_pool2d(torch.ones(1, 1, 2, 2, dtype=torch.float64), 2)


def test_a_forced_backend_applies_to_the_backward_pass():
    dispatch.clear()
    with fastcnn.use_backend("cpu"):
        y = F.max_pool2d(torch.ones(1, 1, 2, 2, requires_grad=True), 2)

    def backward():
        with fastcnn.use_backend("torch"):
            y.backward()

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(backward).result()
    (plan,) = dispatch.plans()
    assert [name.split("/")[0] for name in plan.kernel_names] == ["cpu", "cpu"]
