"""Loads the backends and lists their kernels for a problem.

A backend is a package that defines

    get_unavailable_reason() -> str | None     None if the backend can run on this machine
    accepts_tensors(device, dtype) -> bool

and has one module per `Problem.op_name` (`conv`, `pool`, ...), imported on first use, that defines

    forward(problem) -> list[Kernel]
    backward(problem, config: BackwardConfig) -> list[Kernel]

Each list is sorted by expected speed, fastest first, and is empty if the problem is unsupported.
A backend that supports a problem's forward pass supports every `BackwardConfig` for it.
"""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch

from .. import torch_private
from ..problems import BackwardConfig, Problem

# In order of preference, in the absence of timings.
BACKEND_NAMES = ("cpu", "cuda", "triton", "torch")


class Kernel(NamedTuple):
    """An implementation of one pass of a problem. Compilation is deferred to the first `run`."""

    name: str  # "backend/variant". Independent of the batch size: autotuning results store it.
    # Returns new tensors. A plan inlines a `Routine`, and calls back any other callable.
    run: Callable[..., tuple[Any, ...]]
    exact: bool = True  # False if a vendor library may round even on small integers (FFT).
    is_faster_than_aten: bool = True  # If False, only a forced backend uses it.
    is_batch_separable: bool = False  # It may run on tiles of the batch, one after another.
    # Returns a `run` whose output is a slice of a channels-last tensor with this many channels.
    make_strided: Callable[[int], Callable[..., tuple[Any, ...]]] | None = None

    @property
    def is_torch(self) -> bool:
        return self.name == "torch/aten"


def load_backend(backend: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{backend}")


def is_supported(backend: str, device: torch.device, dtype: torch.dtype) -> bool:
    package = load_backend(backend)
    return package.accepts_tensors(device, dtype) and not package.get_unavailable_reason()


@torch_private.mark_constant
def has_gpu_backend(device: torch.device, dtype: torch.dtype) -> bool:
    """False on ROCm, for float64, and on an NVIDIA GPU that neither GPU backend can run on."""
    return device.type == "cuda" and any(
        is_supported(backend, device, dtype) for backend in ("cuda", "triton")
    )


@functools.cache
def _import_op_module(backend: str, op_name: str) -> ModuleType | None:
    name = f"{__name__}.{backend}.{op_name}"
    return importlib.import_module(name) if importlib.util.find_spec(name) else None


def list_kernels(
    backend: str, problem: Problem, config: BackwardConfig | None = None
) -> list[Kernel]:
    """Returns the backend's forward kernels or, given `config`, its backward kernels."""
    if not is_supported(backend, problem.device, problem.dtype):
        return []
    module = _import_op_module(backend, problem.op_name)
    if module is None:
        return []
    kernels: list[Kernel] = (
        module.forward(problem) if config is None else module.backward(problem, config)
    )
    return kernels
