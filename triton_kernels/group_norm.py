"""The launches of group norm beyond those of `affine`.

Each direction sums over every channel of every image, combines the sums of each group, and then
writes its result.
"""

import triton
import triton.language as tl

from .affine import (
    get_channel_tile,
    load_dz,
    load_factors,
    load_group_pair,
    load_standardized,
    locate_in_image,
)
from .channel_tiles import load_float32, load_origin, store_partial, sum_moments, sum_partials
from .indexing import cast_index, make_lane_indices


@triton.jit
def sum_channel_moments(
    x: tl.tensor, partials: tl.tensor, G: tl.constexpr, T: tl.constexpr
) -> None:
    image, channel, work_range = get_channel_tile(G, T)
    sums = sum_moments(x + image * (G.channels * G.pixels), channel, work_range, G, T)
    store_partial(partials, image * tl.num_programs(1) + tl.program_id(1), channel, sums, G)


@triton.jit
def _get_group(G: tl.constexpr) -> tl.tuple:
    """This program's image and group."""
    index = cast_index(tl.program_id(0), True)
    return index // G.statistics_per_image, index % G.statistics_per_image


@triton.jit
def _get_group_channels(
    group: tl.tensor, start: tl.tensor, G: tl.constexpr, T: tl.constexpr
) -> tl.tensor:
    """The group's channels from its `start`th on. Lanes past the group are out of range."""
    SIZE: tl.constexpr = G.channels // G.statistics_per_image
    index = start + make_lane_indices(T.channels, True)
    return tl.where(index < SIZE, group * SIZE + index, G.channels)


@triton.jit
def _store_pair(pairs: tl.tensor, first: tl.tensor, second: tl.tensor) -> None:
    tl.store(pairs + tl.program_id(0), first.to(tl.float32))
    tl.store(pairs + tl.num_programs(0) + tl.program_id(0), second.to(tl.float32))


@triton.jit(do_not_specialize=["split_count"])
def combine_moments(
    x: tl.tensor,
    partials: tl.tensor,
    stats: tl.tensor,
    split_count: tl.tensor,
    eps: tl.tensor,
    G: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """Shifts each channel's moments from its own first value to the group's, and sums them."""
    SIZE: tl.constexpr = G.channels // G.statistics_per_image
    image, group = _get_group(G)
    x += image * (G.channels * G.pixels)
    partials += image * split_count * 2 * G.channels
    origin = tl.load(x + group * SIZE * G.inner).to(tl.float32).to(tl.float64)
    totals = tl.full((1, T.channels), 0, tl.float64)
    squares = totals
    for start in range(0, SIZE, T.channels):
        channel = _get_group_channels(group, start, G, T)
        first, second = sum_partials(partials, split_count, channel, G, T)
        shift = tl.where(channel < G.channels, load_origin(x, channel, G) - origin, 0.0)
        shifted = first + shift * G.pixels
        totals += shifted
        squares += second + shift * (first + shifted)
    deviation = tl.sum(totals) / (SIZE * G.pixels)
    variance = (tl.sum(squares) / (SIZE * G.pixels) - deviation * deviation).to(tl.float32)
    _store_pair(stats, origin + deviation, tl.rsqrt(tl.where(variance < 0, 0.0, variance) + eps))


@triton.jit(do_not_specialize=["split_count"])
def combine_gradient_sums(
    weight: tl.tensor,
    partials: tl.tensor,
    means: tl.tensor,
    split_count: tl.tensor,
    G: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """Writes each group's `means` of dz * weight and of dz * weight * x_hat."""
    SIZE: tl.constexpr = G.channels // G.statistics_per_image
    image, group = _get_group(G)
    partials += image * split_count * 2 * G.channels
    totals = tl.full((1, T.channels), 0, tl.float64)
    products = totals
    for start in range(0, SIZE, T.channels):
        channel = _get_group_channels(group, start, G, T)
        first, second = sum_partials(partials, split_count, channel, G, T)
        if weight is not None:
            scale = load_float32(weight, channel, channel < G.channels).to(tl.float64)
            first, second = first * scale, second * scale
        totals += first
        products += second
    _store_pair(means, tl.sum(totals) / (SIZE * G.pixels), tl.sum(products) / (SIZE * G.pixels))


@triton.jit(do_not_specialize=["batch_size"])
def write_input_gradient(
    grad: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    stats: tl.tensor,
    means: tl.tensor,
    dx: tl.tensor,
    batch_size: tl.tensor,
    negative_slope: tl.tensor,
    G: tl.constexpr,
    T: tl.constexpr,
) -> None:
    image, channel, work_range = get_channel_tile(G, T)
    factors = load_factors(weight, bias, image, channel, G)
    group_stats = load_group_pair(stats, batch_size, image, channel, G)
    grad_mean, grad_slope = load_group_pair(means, batch_size, image, channel, G)
    for step in range(work_range[0], work_range[1]):
        pixel = step * T.items + make_lane_indices(T.items, False)
        offset, valid = locate_in_image(image, pixel, channel, G)
        x_hat = load_standardized(x, offset, valid, group_stats)
        dz = load_dz(grad, y, x_hat, factors, offset, valid, negative_slope, G)
        gradient = (dz * factors[0] - grad_mean - x_hat * grad_slope) * group_stats[1]
        tl.store(dx + offset, gradient, valid)
