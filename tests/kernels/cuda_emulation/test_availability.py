"""A CUDA backend that cannot run warns once with the reason, and lists no kernels."""

import contextlib
import types
import warnings

import pytest
import torch

from fastcnn.backends import cuda, gpu

FIRST, SECOND = torch.device("cuda", 0), torch.device("cuda", 1)


@pytest.fixture(autouse=True)
def device_stack(monkeypatch):
    """The devices that torch has made current, innermost last."""
    stack = [0]

    @contextlib.contextmanager
    def use_device(index):
        stack.append(index)
        yield
        stack.pop()

    monkeypatch.setattr(gpu, "use_device", use_device)
    monkeypatch.setattr(cuda, "_unavailable_reasons", {})
    monkeypatch.setattr(gpu, "is_available", lambda: True)
    return stack


def load_missing_extension():
    raise ModuleNotFoundError


def load_extension_on_old_driver():
    return types.SimpleNamespace(probe_device=lambda: "CUDA driver version is insufficient")


@pytest.mark.parametrize(
    ("extension", "cause"),
    [(load_missing_extension, "nvcc"), (load_extension_on_old_driver, "insufficient")],
)
def test_unavailable_backend_warns_once(monkeypatch, extension, cause):
    monkeypatch.setattr(cuda, "load_extension", extension)
    with pytest.warns(RuntimeWarning, match=cause) as caught:
        assert not cuda.accepts_tensors(FIRST, torch.float32)
        assert not cuda.accepts_tensors(SECOND, torch.float32)
        assert cause in cuda.get_unavailable_reason()
    assert len(caught) == 1


def test_unsupported_device_does_not_disable_other_devices(monkeypatch, device_stack):
    module = types.SimpleNamespace(
        probe_device=lambda: "no kernel image" if device_stack[-1] == 0 else ""
    )
    monkeypatch.setattr(cuda, "load_extension", lambda: module)
    with pytest.warns(RuntimeWarning, match="no kernel image"):
        assert not cuda.accepts_tensors(FIRST, torch.float32)
    assert cuda.accepts_tensors(SECOND, torch.float32)
    assert not cuda.accepts_tensors(SECOND, torch.float64)
    assert cuda.get_unavailable_reason() is None


def test_no_warning_without_a_gpu(monkeypatch):
    monkeypatch.setattr(cuda, "load_extension", load_missing_extension)
    monkeypatch.setattr(gpu, "is_available", lambda: False)
    with warnings.catch_warnings(action="error"):
        assert not cuda.accepts_tensors(FIRST, torch.float32)
        assert "no NVIDIA GPU" in cuda.get_unavailable_reason()
