"""Precision settings, and GPUs that no backend supports."""

import types

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import fastcnn.nn.functional as F
from fastcnn import backends, dispatch
from fastcnn.backends import cuda, gpu, triton
from fastcnn.cnn.step import get_autocast_dtype
from fastcnn.ops.conv import CONV
from fastcnn.runtime.plan_cache import get_plan
from tests.support import cases
from tests.support.kernel_harness import use_gpu_flags

DEVICE = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def clear_caches():
    cached = gpu.get_properties, gpu._is_tf32_overridden, triton.get_unavailable_reason
    for function in cached:
        function.cache_clear()
    yield
    for function in cached:
        function.cache_clear()


@pytest.mark.parametrize(
    ("override", "cudnn_enabled", "matmul_tf32", "expected"),
    [
        ("", True, False, True),
        ("1", True, False, True),
        ("0", True, True, False),
        ("", False, False, False),
        ("", False, True, True),
        ("0", False, True, False),
    ],
)
def test_a_conv_uses_tf32_only_where_torch_does(
    monkeypatch, override, cudnn_enabled, matmul_tf32, expected
):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", override)
    monkeypatch.setattr(torch.backends.cudnn, "enabled", cudnn_enabled)
    with use_gpu_flags(tf32=True):
        torch.backends.cuda.matmul.allow_tf32 = matmul_tf32
        assert (
            get_plan(CONV, cases.make_conv(2, 3, 8, 4, 3, device=DEVICE), (), None).problem.tf32
            == expected
        )


def install_device(monkeypatch, capability, hip=None):
    major, minor = capability
    properties = types.SimpleNamespace(
        name="mock", major=major, minor=minor, multi_processor_count=40
    )
    if hip is None:
        properties.shared_memory_per_block_optin = 64 * 1024
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(gpu, "is_available", lambda: torch.version.hip is None)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)


@pytest.mark.parametrize(
    ("capability", "expected"), [((7, 5), torch.float16), ((8, 0), torch.bfloat16)]
)
def test_mixed_precision_defaults_to_a_dtype_that_the_device_has(monkeypatch, capability, expected):
    install_device(monkeypatch, capability)
    assert get_autocast_dtype(True, DEVICE) == expected
    assert get_autocast_dtype("bfloat16", DEVICE) == torch.bfloat16


def trace_operators():
    """The operators in the trace of a max pool on the device."""

    def pool():
        return F.max_pool2d(torch.empty(2, 3, 8, 8, device=DEVICE), 2)

    return " ".join(str(node.target) for node in make_fx(pool, tracing_mode="fake")().graph.nodes)


@pytest.mark.parametrize(
    ("capability", "hip", "cuda_fault", "has_backend"),
    [
        ((9, 4), "6.4", None, False),
        ((7, 0), None, "no kernel image", False),
        ((7, 5), None, None, True),
        ((8, 0), None, "it was not built", True),
    ],
    ids=["ROCm", "V100", "T4", "Triton only"],
)
def test_a_device_without_a_backend_runs_stock_torch(
    monkeypatch, capability, hip, cuda_fault, has_backend
):
    install_device(monkeypatch, capability, hip)
    monkeypatch.setattr(cuda, "_unavailable_reasons", {0: cuda_fault})
    assert gpu.get_properties(DEVICE).capability == capability
    assert backends.has_gpu_backend(DEVICE, torch.float32) == has_backend
    assert ("fastcnn" in trace_operators()) == has_backend
    if not has_backend:
        plan = dispatch.make_plan(cases.make_conv(2, 3, 8, 4, 3, "max", device=DEVICE))
        plan.compare_with_fallback((True,) * 3, None)
        assert plan.kernel_names == []
