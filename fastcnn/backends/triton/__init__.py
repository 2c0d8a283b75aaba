"""The Triton backend. Triton is imported when kernels are first listed."""

import functools
import importlib.util
import os

import torch

from .. import gpu

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# The interpreter computes on the bits of a bfloat16 as if they were an integer.
_INTERPRETED_DTYPES = (torch.float32, torch.float16)


@functools.cache
def is_interpreted() -> bool:
    """Whether kernels run in Triton's interpreter. Triton, too, decides that once, at import."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


@functools.cache
def get_unavailable_reason() -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if not is_interpreted() and not gpu.is_available():
        return "there is no NVIDIA GPU, and TRITON_INTERPRET is not set"
    return None


def accepts_tensors(device: torch.device, dtype: torch.dtype) -> bool:
    if dtype not in (_INTERPRETED_DTYPES if is_interpreted() else _DTYPES):
        return False
    if device.type == "cpu":
        return is_interpreted()
    return (
        device.type == "cuda"
        and gpu.is_available()
        and gpu.get_properties(device).capability >= (8, 0)
    )
