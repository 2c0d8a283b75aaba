"""All of fastcnn's queries of `torch.cuda`, in one module that tests can patch.

Call them as attributes (`gpu.is_available()`): a name imported with `from` would bypass the patch.
"""

import contextlib
import functools
import os
from typing import Any, NamedTuple

import torch

from .. import torch_private


class DeviceProperties(NamedTuple):
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    shared_memory: int  # The opt-in limit per block, in bytes.


def is_available() -> bool:
    return torch.version.hip is None and torch.cuda.is_available()


@functools.cache
def get_properties(device: torch.device) -> DeviceProperties:
    properties: Any = torch.cuda.get_device_properties(device)
    return DeviceProperties(
        properties.name,
        (properties.major, properties.minor),
        properties.multi_processor_count,
        properties.shared_memory_per_block_optin
        if is_available()
        else 0,  # ROCm builds may lack it.
    )


def is_deterministic() -> bool:
    """Whether torch's settings require deterministic algorithms."""
    return torch_private.is_deterministic() or torch_private.is_cudnn_deterministic()


@functools.cache
def _is_tf32_overridden() -> bool:
    """cuDNN and cuBLAS read this variable once too, and it overrides torch's settings."""
    return os.environ.get("NVIDIA_TF32_OVERRIDE", "").strip() == "0"


def allows_tf32(op_name: str) -> bool:
    """Whether ATen may round the float32 operands of a "conv" or "matmul" to TF32."""
    if not torch_private.is_cudnn_enabled():
        op_name = "matmul"  # torch then convolves with cuBLAS.
    return torch_private.get_fp32_precision("cuda", op_name) == "tf32" and not _is_tf32_overridden()


def get_settings() -> tuple[object, ...]:
    """Returns all the state that the choice of a kernel depends on.

    This runs on every call, so it reads the raw settings, without further Python frames.
    """
    return (
        torch_private.is_deterministic(),
        torch_private.is_cudnn_deterministic(),
        torch_private.is_cudnn_enabled(),
        torch_private.get_fp32_precision("cuda", "conv"),
        torch_private.get_fp32_precision("cuda", "matmul"),
        torch_private.is_stream_capturing(),
    )


def supports_bfloat16(device: torch.device) -> bool:
    """Whether the device has bfloat16 arithmetic. Older ones emulate it, slowly."""
    return not is_available() or get_properties(device).capability >= (8, 0)


def get_stream_handle(device_index: int) -> int:
    """The handle of the device's current stream. Query it at each launch."""
    return torch_private.get_current_raw_stream(device_index)


def is_current(device_index: int) -> bool:
    return torch_private.get_current_device() == device_index


def use_device(device: torch.device | int) -> contextlib.AbstractContextManager[object]:
    return torch.cuda.device(device)


def is_capturing() -> bool:
    return torch_private.is_stream_capturing()


def get_memory_info(device: torch.device) -> tuple[int, int]:
    """Returns the device's free and total bytes."""
    return torch.cuda.mem_get_info(device)


def get_reserved_bytes(device: torch.device) -> int:
    return torch.cuda.memory_reserved(device)


def empty_cache() -> None:
    torch.cuda.empty_cache()


def allows_automatic_capture(device: torch.device) -> bool:
    """Only torch's caching allocator reserves a graph's addresses. Validation synchronizes."""
    return (
        torch.cuda.get_allocator_backend() == "native"
        and get_reserved_bytes(device) > 0  # It is 0 with PYTORCH_NO_CUDA_MEMORY_CACHING.
        and not torch.cuda.get_sync_debug_mode()
    )


def align_tensors(*tensors: torch.Tensor) -> list[torch.Tensor]:
    """cuDNN's backward kernels can fault on a tensor that is not 16-byte aligned."""
    return [t.clone() if t.is_cuda and t.storage_offset() * t.itemsize % 16 else t for t in tensors]
