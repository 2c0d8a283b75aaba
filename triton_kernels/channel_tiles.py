"""Tiles of items by channels, and their sums per channel, for the norms and for `scale`.

Tensors are viewed as (outer, channels, inner), and an item is one (outer, inner) location. Between
launches, sums are float64 `partials` of shape (partial_count, 2, channels).
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from .indexing import cast_index, make_lane_indices


@dataclass(frozen=True)
class Norm:
    channels: int
    inner: int
    statistics: str
    activation: str
    use_int64_index: bool


@dataclass(frozen=True)
class NormTile:
    """A program loads `items` x `channels` values per step."""

    items: int
    channels: int
    accumulator_rows: int  # Items with separate accumulators: 16 bytes per thread.
    partials_per_step: int
    warps: int


class Location(NamedTuple):
    offset: tl.tensor
    valid: tl.tensor


class Sums(NamedTuple):
    """Per channel, the sum of a value, and of that value times the deviation of x."""

    first_order: tl.tensor
    second_order: tl.tensor


@triton.jit
def locate_elements(
    item: tl.tensor, channel: tl.tensor, count: tl.tensor, G: tl.constexpr
) -> Location:
    offset = (item // G.inner * G.channels + channel) * G.inner + item % G.inner
    return Location(offset, (item < count) & (channel < G.channels))


@triton.jit
def load_float32(tensor: tl.tensor, offset: tl.tensor, valid: tl.tensor) -> tl.tensor:
    return tl.load(tensor + offset, valid, other=0.0).to(tl.float32)


@triton.jit
def sum_items(values: tl.tensor) -> tl.tensor:
    return tl.sum(values.to(tl.float64), 0, keep_dims=True)


@triton.jit
def store_partial(
    partials: tl.tensor,
    partial_index: tl.tensor,
    channel: tl.tensor,
    sums: Sums,
    G: tl.constexpr,
) -> None:
    partials += cast_index(partial_index, G.use_int64_index) * 2 * G.channels + channel
    tl.store(partials, sums.first_order, channel < G.channels)
    tl.store(partials + G.channels, sums.second_order, channel < G.channels)


@triton.jit
def sum_partials(
    partials: tl.tensor,
    partial_count: tl.tensor,
    channel: tl.tensor,
    G: tl.constexpr,
    T: tl.constexpr,
) -> Sums:
    first = tl.full((T.partials_per_step, T.channels), 0, tl.float64)
    second = first
    for start in range(0, partial_count, T.partials_per_step):
        partial_index = cast_index(
            start + make_lane_indices(T.partials_per_step, False), G.use_int64_index
        )
        pointers = partials + (partial_index * 2 * G.channels + channel)
        valid = (partial_index < partial_count) & (channel < G.channels)
        first += tl.load(pointers, valid, other=0.0)
        second += tl.load(pointers + G.channels, valid, other=0.0)
    return Sums(sum_items(first), sum_items(second))


@triton.jit
def load_origin(x: tl.tensor, channel: tl.tensor, G: tl.constexpr) -> tl.tensor:
    """A channel's first value."""
    return load_float32(x, channel * G.inner, channel < G.channels).to(tl.float64)


@triton.jit
def sum_moments(
    x: tl.tensor, channel: tl.tensor, work_range: tl.tuple, G: tl.constexpr, T: tl.constexpr
) -> Sums:
    """The sums of x - origin and of its square.

    If the origin is an outlier, float32 sums around it lose the variance to cancellation. Each lane
    therefore sums around its own first value, and the sums are shifted in float64.
    """
    LOADS: tl.constexpr = T.items // T.accumulator_rows
    first, end, count = work_range
    item = first * T.items + make_lane_indices(T.accumulator_rows, False)
    pivots = load_float32(x, *locate_elements(item, channel, count, G))
    sums = tl.zeros(pivots.shape, tl.float32)
    squares = sums
    for step in range(first, end):
        for load in tl.static_range(LOADS):
            items = (
                step * T.items
                + load * T.accumulator_rows
                + make_lane_indices(T.accumulator_rows, False)
            )
            offset, valid = locate_elements(items, channel, count, G)
            deviation = tl.where(valid, load_float32(x, offset, valid) - pivots, 0.0)
            sums += deviation
            squares += deviation * deviation
    item_count = tl.cdiv(tl.maximum(tl.minimum(end * T.items, count) - item, 0), T.accumulator_rows)
    pivots, sums = pivots.to(tl.float64) - load_origin(x, channel, G), sums.to(tl.float64)
    totals = sums + item_count.to(tl.float64) * pivots
    return Sums(sum_items(totals), sum_items(squares.to(tl.float64) + pivots * (sums + totals)))
