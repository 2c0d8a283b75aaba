"""The cpu backend: float32 SIMD kernels, built once per instruction set."""

import contextlib
import functools
import importlib
import os
import warnings
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch

from ...problems import Problem

# float32 lanes per vector. FASTCNN_ISA sets an upper limit on this width.
_VECTOR_WIDTHS = {"avx512": 16, "avx2": 8, "neon": 4, "baseline": 4}

_DEFAULT_FLAGS = "input_blocked", "output_blocked", "input_deferred", "output_deferred"
_DEFAULT_OPTIONS = dict.fromkeys(_DEFAULT_FLAGS, False) | {"output_pixel_stride": 0}

_forced_isa: str | None = None


@functools.cache
def load_extension() -> ModuleType:
    # Imported after torch, so that the extension binds to torch's OpenMP runtime.
    return importlib.import_module("fastcnn._cpu")


@functools.cache
def _get_import_error() -> str | None:
    try:
        load_extension()
    except ModuleNotFoundError:
        return "it was not built (install fastcnn with GCC 11+ or Clang 14+ as c++ or in CXX)"
    except ImportError as error:
        return f"its extension module does not load ({error})"
    return None


def get_unavailable_reason() -> str | None:
    if error_message := _get_import_error():
        return error_message
    if not supported_isas():
        return "it was built for no instruction set that this processor and FASTCNN_ISA allow"
    return None


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"fastcnn goes on without its CPU backend: {reason}", RuntimeWarning, 2)


def accepts_tensors(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type != "cpu" or dtype != torch.float32:
        return False
    if reason := get_unavailable_reason():
        _warn_once(reason)
    return reason is None


@functools.cache
def supported_isas() -> list[str]:
    """The instruction sets that the build, the CPU and FASTCNN_ISA support, fastest first."""
    max_isa = os.environ.get("FASTCNN_ISA") or "avx512"
    if max_isa not in _VECTOR_WIDTHS:
        raise ValueError(f"FASTCNN_ISA is {max_isa!r}; choose from {', '.join(_VECTOR_WIDTHS)}")
    if _get_import_error():
        return []
    return [
        name
        for name in load_extension().supported_isas()
        if _VECTOR_WIDTHS[name] <= _VECTOR_WIDTHS[max_isa]
    ]


def get_isa() -> str:
    """Returns the instruction set that new kernels use."""
    names = supported_isas()
    if not names:
        raise RuntimeError(f"the cpu backend is unavailable: {get_unavailable_reason()}")
    return _forced_isa or names[0]


def get_vector_width() -> int:
    """Returns the number of float32 lanes in a vector of `get_isa()`."""
    return _VECTOR_WIDTHS[get_isa()]


@contextlib.contextmanager
def use_isa(name: str) -> Iterator[None]:
    """Make kernels for this instruction set, on all threads. Existing kernels keep their own."""
    global _forced_isa
    if name not in supported_isas():
        raise ValueError(f"instruction set {name!r} is not one of {supported_isas()}")
    previous, _forced_isa = _forced_isa, name
    try:
        yield
    finally:
        _forced_isa = previous


def get_l2_bytes() -> int:
    """Returns the size of one core's L2 cache."""
    return int(load_extension().l2_bytes())


def make_native_kernel(name: str, problem: Problem, **options: object) -> Any:
    """Returns a kernel for the executor. C++ reads the problem's fields and `options` by name."""
    return load_extension().make_plan(name, get_isa(), _DEFAULT_OPTIONS | vars(problem) | options)
