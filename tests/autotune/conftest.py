import pytest
import torch

from fastcnn import dispatch
from fastcnn.autotune import validation
from fastcnn.runtime.replay import graph_cache

from .fake_gpu import FakeGpu
from .fake_graphs import FakeGraphs


@pytest.fixture
def fake(monkeypatch, tmp_path):
    monkeypatch.setenv("FASTCNN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(validation, "_reported", set())
    dispatch.clear()
    yield FakeGpu(monkeypatch)
    dispatch.clear()


@pytest.fixture
def eager_tuning(fake, monkeypatch):
    """Autotunes at the first call, Triton included."""
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    monkeypatch.setattr("fastcnn.autotune.cost_model.favors_triton", lambda _: True)


@pytest.fixture
def graphs(fake, monkeypatch):
    fake.add_kernel("cuda/a", 1)
    yield FakeGraphs(monkeypatch)
    graph_cache.empty_cache()
