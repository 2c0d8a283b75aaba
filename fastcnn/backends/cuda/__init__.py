"""The CUDA C++ backend: the kernels of csrc/cuda, in the extension module `fastcnn._cuda`."""

import functools
import importlib
import warnings
from types import ModuleType
from typing import Any

import torch

from .. import gpu

DEVICE_TYPE = "cuda"
_DTYPES = {torch.float32: "float32", torch.float16: "float16", torch.bfloat16: "bfloat16"}
_CURRENT_DEVICE = -1  # For torch.cuda.device.

# By device index: why the kernels cannot run there, or None.
_unavailable_reasons: dict[int, str | None] = {}


@functools.cache
def load_extension() -> ModuleType:
    return importlib.import_module("fastcnn._cuda")


def _probe_device(index: int) -> str | None:
    try:
        module = load_extension()
    except ModuleNotFoundError:
        return "it was not built (install fastcnn with nvcc 12.6+ on the PATH)"
    except ImportError as error:
        return f"its extension module does not load ({error})"
    # Switch devices through torch: restoring a device through the extension's CUDA runtime would
    # create a context on one that torch has not used.
    with gpu.use_device(index):
        error_text = module.probe_device()
    return (
        f"this build does not support the GPU or its driver ({error_text})" if error_text else None
    )


def _get_cached_reason(index: int) -> str | None:
    if index not in _unavailable_reasons:
        reason = _probe_device(index)
        is_new = reason is not None and reason not in _unavailable_reasons.values()
        _unavailable_reasons[index] = reason
        if is_new:
            warnings.warn(
                f"fastcnn goes on without its CUDA backend: {reason}",
                RuntimeWarning,
                stacklevel=2,
            )
    return _unavailable_reasons[index]


def get_unavailable_reason() -> str | None:
    # Probing a device creates a context on it, so first check the devices that are in use.
    if None in _unavailable_reasons.values():
        return None
    return _get_cached_reason(_CURRENT_DEVICE) if gpu.is_available() else "there is no NVIDIA GPU"


def accepts_tensors(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type != DEVICE_TYPE or dtype not in _DTYPES:
        return False
    return gpu.is_available() and _get_cached_reason(device.index or 0) is None


def _get_native_dtype(dtype: torch.dtype) -> Any:
    return getattr(load_extension().Dtype, _DTYPES[dtype])


def make_struct(name: str, /, **fields: object) -> Any:
    """Returns an instance of the extension's struct `name`. Omitted fields are zero."""
    instance = getattr(load_extension(), name)()
    for field, value in fields.items():
        setattr(
            instance, field, _get_native_dtype(value) if isinstance(value, torch.dtype) else value
        )
    return instance
