"""Allocates a program's tensors. Large CPU tensors come from csrc/executor/tensor_pool.h."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import torch_private
from ..problems import TensorSpec
from .native import extension

MIN_POOLED_BYTES = 1 << 20
MAX_POOL_BYTES = 1 << 30

pool = extension and extension.TensorPool(torch_private.get_storage_use_count, MAX_POOL_BYTES)


def make_allocator(spec: TensorSpec, slack_bytes: int = 0) -> Callable[[], Tensor]:
    """Returns a function that allocates an uninitialised tensor without a Python frame.

    While the tensor is in use, the pool may keep `slack_bytes` more of idle memory.
    """
    options: dict[str, Any] = {"dtype": spec.dtype, "device": spec.device}
    make_tensor = functools.partial(torch.empty_strided, spec.shape, spec.strides, **options)
    if pool is None or spec.device.type != "cpu" or spec.nbytes < MIN_POOLED_BYTES:
        return make_tensor
    return functools.partial(
        pool.allocate,
        make_tensor,
        functools.partial(torch.empty, 0, **options),
        (0, spec.shape, spec.strides),
        spec.nbytes,
        slack_bytes,
    )


def empty_cache() -> None:
    """Free the memory that the CPU kernels keep for their next results: at most 1 GiB."""
    if pool is not None:
        pool.clear()
