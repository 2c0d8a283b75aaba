"""Index arithmetic that all kernels share.

A kernel builds a tile's pointers with the smallest-stride axis last, so that a warp's accesses
coalesce, and transposes the loaded values if it needs the other order.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from .. import problems

BLOCKED = tl.constexpr(problems.BLOCKED)  # The argmax index of a window that passes no gradient.


@dataclass(frozen=True)
class Axis:
    """A window that slides along the rows or the columns of an image."""

    input_size: int
    output_size: int
    taps: int
    stride: int
    padding: int
    dilation: int

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def exceeds_bounds(self) -> bool:
        """Whether any tap of any window falls outside the image."""
        return (
            self.padding > 0 or (self.output_size - 1) * self.stride + self.span > self.input_size
        )

    @property
    def cells(self) -> int:
        """The number of cells, blocks of `stride` pixels, that cover the input."""
        return -(-self.input_size // self.stride)

    @property
    def tap_period(self) -> int:
        """The index distance between two taps that can read the same input pixel."""
        return self.stride // math.gcd(self.stride, self.dilation)


class Pixel(NamedTuple):
    image: tl.tensor
    row: tl.tensor
    column: tl.tensor


@triton.jit
def cast_index(index: tl.tensor, USE_INT64: tl.constexpr) -> tl.tensor:
    """Casts to int64 or int32. Index arithmetic on the result keeps that width."""
    return tl.cast(index, tl.int64 if USE_INT64 else tl.int32)


@triton.jit
def make_lane_indices(SIZE: tl.constexpr, ALONG_LAST_AXIS: tl.constexpr) -> tl.tensor:
    """0 .. SIZE - 1, along the last or the first axis of a tile."""
    return tl.expand_dims(tl.arange(0, SIZE), 0 if ALONG_LAST_AXIS else 1)


@triton.jit
def make_pointers(base: tl.tensor, offset: tl.tensor, IS_GATHER: tl.constexpr) -> tl.tensor:
    """base + offset. With IS_GATHER, a warp runs along the last axis, one element per access.

    Triton picks the axis with the longest provably contiguous runs, and its releases break ties
    differently. `max_contiguous` breaks the tie, and `multiple_of` prevents vectorized accesses.
    """
    pointers = base + offset  # A hint on an argument would be lost when this is inlined.
    if IS_GATHER:
        pointers = tl.multiple_of(tl.max_contiguous(pointers, [1, 2]), [1, 1])
    return pointers


@triton.jit
def transpose_if(tile: tl.tensor, TRANSPOSE: tl.constexpr) -> tl.tensor:
    if TRANSPOSE:
        tile = tl.trans(tile)
    return tile


@triton.jit
def unravel_index(index: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr) -> Pixel:
    """Splits a flat pixel index into image, row and column."""
    offset = index % (HEIGHT * WIDTH)
    return Pixel(index // (HEIGHT * WIDTH), offset // WIDTH, offset % WIDTH)


@triton.jit
def is_in_range(index: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return (index >= 0) & (index < SIZE)


@triton.jit
def is_below_if(index: tl.tensor, SIZE: tl.constexpr, condition: tl.tensor) -> tl.tensor:
    """(index < SIZE) & condition, which Triton 3.9's interpreter refuses as a mask for a scalar."""
    return index < tl.where(condition, SIZE, 0)
