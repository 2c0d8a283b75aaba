"""Launches a Triton kernel with little overhead beyond the driver call."""

from typing import Any

import torch
from torch import Tensor

from .. import gpu
from . import is_interpreted
from .packed_integers import get_unpacking_options

# Below 2**31 by a margin for the out-of-range lanes of the last tile.
_INT32_INDEX_LIMIT = 2**31 - 2**24

# The interpreter has no multiprocessors. With 4, small problems are split as large ones are.
_INTERPRETED_MULTIPROCESSORS = 4

# `maxnreg` of memory-bound kernels. Without it, ptxas minimizes registers by spilling or by
# serializing loads.
MEMORY_BOUND_REGISTERS = 128


def needs_int64_index(*sizes: int) -> bool:
    """Whether indices into tensors of these sizes need 64 bits."""
    return max(sizes) >= _INT32_INDEX_LIMIT


def get_multiprocessor_count(device: torch.device) -> int:
    return (
        _INTERPRETED_MULTIPROCESSORS
        if is_interpreted()
        else gpu.get_properties(device).multiprocessors
    )


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def get_block_size(size: int, minimum: int, maximum: int) -> int:
    """The smallest power of two that is at least `size`, clamped to [minimum, maximum]."""
    return max(minimum, min(maximum, 1 << (size - 1).bit_length()))


def get_channel_block_size(channels: int, maximum: int) -> int:
    """The largest power of two up to `maximum` that leaves few lanes idle."""
    block = get_block_size(channels, 1, maximum)
    while 4 * block > maximum and ceil_div(channels, block) * block > 1.2 * channels:
        block //= 2
    return block


class Launch:
    """A kernel with its grid, its options and all arguments but the leading tensors.

    `kernel[grid](...)` inspects every argument and builds a cache key at each call. Here only the
    tensors' alignment can change the code, so later calls go straight to the compiled kernel.
    Each call must pass the same dtypes, and None at the same indices.
    """

    def __init__(
        self,
        kernel: Any,
        device: torch.device,
        grid: tuple[int, ...],
        *fixed_arguments: Any,
        **options: Any,
    ) -> None:
        self._kernel = kernel
        self._device = device
        self._device_index = device.index
        self._grid = (*grid, 1, 1)[:3]
        self._fixed_arguments = fixed_arguments
        self._options = options | {"enable_fp_fusion": True}  # Triton 3.9 warns if it is left out.
        self._compiled: dict[tuple[bool, ...] | None, Any] = {}

    def __call__(self, *tensors: Tensor | None) -> None:
        pointers = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        low_bits = 0
        for pointer in pointers:
            low_bits |= pointer
        key = tuple(pointer % 16 == 0 for pointer in pointers) if low_bits % 16 else None
        compiled = self._compiled.get(key)
        if compiled is not None and gpu.is_current(self._device_index):
            compiled.run(
                *self._grid,
                gpu.get_stream_handle(self._device_index),
                compiled.function,
                compiled.packed_metadata,
                *(None, None, None),  # Metadata and hooks for Triton's own profiler.
                *pointers,
                *self._fixed_arguments,
            )
        elif is_interpreted():
            self._kernel[self._grid](*tensors, *self._fixed_arguments, **self._options)
        else:
            with gpu.use_device(self._device):
                arguments = *tensors, *self._fixed_arguments
                unpatched = self._kernel.warmup(*arguments, grid=self._grid, **self._options)
                options = self._options | get_unpacking_options(unpatched)
                self._compiled[key] = self._kernel[self._grid](*arguments, **options)
