"""The candidate tiles of each GEMM, the heuristic's choice first.

None depends on the batch size, and all fit the 99 KB of shared memory of the smallest GPU.
"""

from typing import NamedTuple

import torch

from ...problems import ConvProblem
from ...triton_kernels.linear import Tile
from .launch import get_block_size, get_channel_block_size

# From this K on, split-K in a linear layer saves more than its reduction launch costs.
_MIN_K_FOR_SPLIT = 512


# The depthwise weight gradient accumulates up to this many taps at once, or else one row of taps.
_MAX_DEPTHWISE_TAPS = 9


class GemmParams(NamedTuple):
    """The properties of a GEMM that constrain its tiles."""

    problem: ConvProblem
    n: int
    has_activation_mask: bool  # An operand is masked as it is loaded.
    vectorized: bool  # The image operands are loaded 16 bytes at a time.
    use_int64_index: bool

    @property
    def uses_tensor_cores(self) -> bool:
        return self.problem.tf32 or self.problem.dtype != torch.float32

    @property
    def cache_line_elements(self) -> int:
        """The elements in a 128-byte cache line."""
        return 128 // self.problem.dtype.itemsize

    @property
    def is_linear(self) -> bool:
        return self.problem.input_size == self.problem.conv_size == (1, 1)


def list_pixel_tiles(gemm: GemmParams, taps: int, channel_count: int) -> list[Tile]:
    """For the forward pass and the input gradient, where K is `taps * channel_count`."""
    k = taps * channel_count
    if gemm.is_linear:
        return _list_linear_tiles(gemm, k)
    if not gemm.uses_tensor_cores:
        # Without tensor cores, a thread holds its operands for a whole step in registers.
        block_n = get_block_size(gemm.n, 16, 64)
        stages = 3 if gemm.vectorized else 1
        return [Tile(128 if block_n == 16 else 64, block_n, 16, stages=stages)]
    if gemm.vectorized and not gemm.use_int64_index:
        block_k = get_block_size(k, 16, gemm.cache_line_elements)
        return [_make_large_tile(gemm, block_k), Tile(64, get_block_size(gemm.n, 16, 64), block_k)]
    # A gather needs the fewest instructions in one stage, through registers, and if no step spans
    # two taps. An odd `channel_count` and 64-bit indices both need more registers per element.
    block_n = get_block_size(gemm.n, 16, 64)
    needs_small_k = (
        channel_count % 32 == 16 or (channel_count % 2 == 1 and k > 32) or gemm.use_int64_index
    )
    block_k = 16 if needs_small_k else get_block_size(k, 16, 32)
    return [Tile(128, block_n, block_k, stages=1), Tile(64, block_n, block_k, stages=2)]


def _make_large_tile(gemm: GemmParams, block_k: int) -> Tile:
    block_n = get_block_size(gemm.n, 16, 128)
    if gemm.has_activation_mask and block_n > 32:  # The mask needs shared memory too.
        block_k = min(block_k, gemm.cache_line_elements // 2)
    return Tile(128, block_n, block_k, warps=8 if block_n > 64 else 4)


def _list_linear_tiles(gemm: GemmParams, k: int) -> list[Tile]:
    """Batches are often small, so a small tile comes first: it occupies more multiprocessors."""
    if gemm.uses_tensor_cores:
        block_k = get_block_size(k, 16, gemm.cache_line_elements if gemm.vectorized else 32)
        small = Tile(64, get_block_size(gemm.n, 16, 32), block_k, stages=4)
        large = _make_large_tile(gemm, block_k)
    else:
        small = Tile(16, get_block_size(gemm.n, 16, 32), get_block_size(k, 16, 32))
        large = Tile(64, get_block_size(gemm.n, 16, 64), 16)
    if k >= max(_MIN_K_FOR_SPLIT, gemm.n):
        split_k_tile = Tile(64, get_block_size(gemm.n, 16, 64), large.block_k, split_k=True)
        return [split_k_tile, small if gemm.n <= 256 else large]
    return [small, large] if gemm.n < 2048 else [large, small]


def list_weight_tiles(gemm: GemmParams, m: int) -> list[Tile]:
    """For the weight gradient, where `m` is the im2col size and K is the batch's pixel count."""
    block_m, block_n = get_block_size(m, 16, 64), get_block_size(gemm.n, 16, 64)
    if not gemm.uses_tensor_cores:
        block_k = 32 if block_m * block_n <= 1024 else 16
    elif gemm.use_int64_index:
        block_k = 32
    elif gemm.vectorized:
        block_k = gemm.cache_line_elements
    else:  # Expanding a pool's gradient takes registers too.
        block_k = 64 if max(block_m, block_n) <= 32 and not gemm.problem.has_pool else 32
    split_k_tile = Tile(block_m, block_n, block_k, stages=3 if gemm.vectorized else 1, split_k=True)
    if gemm.is_linear:
        if gemm.uses_tensor_cores or m * gemm.n >= 2**18:
            return [Tile(block_m, block_n, block_k), split_k_tile]
        return [Tile(min(block_m, 32), 16, 32), split_k_tile]
    if gemm.uses_tensor_cores and gemm.vectorized and not gemm.use_int64_index and m >= 128:
        block_n = get_block_size(gemm.n, 16, 128)
        return [
            split_k_tile,
            Tile(128, block_n, gemm.cache_line_elements // 2, warps=8, split_k=True),
        ]
    if gemm.uses_tensor_cores and not gemm.vectorized and not gemm.use_int64_index:
        return [split_k_tile, Tile(block_m, block_n, 32, stages=2, split_k=True)]
    return [split_k_tile]


def list_depthwise_pixel_tiles(gemm: GemmParams) -> list[Tile]:
    """A thread has up to 16 results: more would spill while a row of taps is in flight."""
    if not gemm.vectorized:
        return [Tile(256, get_block_size(gemm.n, 2, 8), 1, stages=1)]
    block_n = get_channel_block_size(gemm.n, gemm.cache_line_elements)
    return [Tile((1024 if gemm.has_activation_mask else 2048) // block_n, block_n, 1, stages=1)]


def list_depthwise_weight_tiles(gemm: GemmParams) -> list[Tile]:
    """`block_m` taps at once. A thread has one load per tap, and an accumulator per lane."""
    height, width = gemm.problem.kernel_size
    taps = height * width if height * width <= _MAX_DEPTHWISE_TAPS else width
    if not gemm.vectorized:
        return [Tile(taps, get_block_size(gemm.n, 2, 4), 128, stages=1, split_k=True)]
    block_n = get_channel_block_size(gemm.n, gemm.cache_line_elements)
    return [Tile(taps, block_n, 16 * gemm.cache_line_elements // block_n, stages=1, split_k=True)]
