"""The launches of layer norm beyond those of `affine`. A program takes a tile of an image's pixels.

It loops over the channels once per sum and once for the result. The later loops hit the cache.
"""

import triton
import triton.language as tl

from .affine import (
    compute_output,
    load_dz,
    load_factors,
    load_pair,
    load_standardized,
    locate_in_image,
)
from .channel_tiles import load_float32
from .indexing import cast_index, make_lane_indices


@triton.jit
def _get_pixel_tile(G: tl.constexpr, T: tl.constexpr) -> tl.tuple:
    """This program's image and pixels."""
    TILES: tl.constexpr = (G.pixels + T.items - 1) // T.items
    index = cast_index(tl.program_id(0), G.use_int64_index)
    return index // TILES, index % TILES * T.items + make_lane_indices(T.items, False)


@triton.jit
def _get_channels(start: tl.tensor, G: tl.constexpr, T: tl.constexpr) -> tl.tensor:
    return cast_index(start + make_lane_indices(T.channels, True), G.use_int64_index)


@triton.jit
def _average_channels(sums: tl.tensor, G: tl.constexpr) -> tl.tensor:
    return tl.sum(sums, 1, keep_dims=True) / G.channels


@triton.jit
def _average_deviations(
    x: tl.tensor,
    image: tl.tensor,
    pixel: tl.tensor,
    center: tl.tensor,
    G: tl.constexpr,
    T: tl.constexpr,
) -> tl.tuple:
    """Each pixel's means of x - center and of its square."""
    totals = tl.full((T.items, T.channels), 0, tl.float32)
    squares = totals
    for start in range(0, G.channels, T.channels):
        offset, valid = locate_in_image(image, pixel, _get_channels(start, G, T), G)
        deviation = tl.where(valid, load_float32(x, offset, valid) - center, 0.0)
        totals += deviation
        squares += deviation * deviation
    return _average_channels(totals, G), _average_channels(squares, G)


@triton.jit(do_not_specialize=["batch_size"])
def forward(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    y: tl.tensor,
    stats: tl.tensor,
    batch_size: tl.tensor,
    negative_slope: tl.tensor,
    eps: tl.tensor,
    G: tl.constexpr,
    T: tl.constexpr,
) -> None:
    image, pixel = _get_pixel_tile(G, T)
    estimate, _ = _average_deviations(x, image, pixel, tl.zeros(pixel.shape, tl.float32), G, T)
    # The correction makes the mean of equal values exact.
    correction, mean_square = _average_deviations(x, image, pixel, estimate, G, T)
    variance = mean_square - correction * correction
    mean, invstd = estimate + correction, tl.rsqrt(tl.where(variance < 0, 0.0, variance) + eps)
    for start in range(0, G.channels, T.channels):
        channel = _get_channels(start, G, T)
        offset, valid = locate_in_image(image, pixel, channel, G)
        x_hat = load_standardized(x, offset, valid, (mean, invstd))
        factors = load_factors(weight, bias, image, channel, G)
        output = compute_output(x_hat, factors, residual, offset, valid, negative_slope, G)
        tl.store(y + offset, output, valid)
    if stats is not None:
        tl.store(stats + image * G.pixels + pixel, mean, pixel < G.pixels)
        tl.store(stats + (batch_size + image) * G.pixels + pixel, invstd, pixel < G.pixels)


@triton.jit(do_not_specialize=["batch_size"])
def write_input_gradient(
    grad: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    stats: tl.tensor,
    dx: tl.tensor,
    batch_size: tl.tensor,
    negative_slope: tl.tensor,
    G: tl.constexpr,
    T: tl.constexpr,
) -> None:
    image, pixel = _get_pixel_tile(G, T)
    pixel_stats = load_pair(stats, batch_size, image, pixel, G)
    totals = tl.full((T.items, T.channels), 0, tl.float32)
    products = totals
    for is_writing in tl.static_range(2):
        grad_mean, grad_slope = _average_channels(totals, G), _average_channels(products, G)
        for start in range(0, G.channels, T.channels):
            channel = _get_channels(start, G, T)
            offset, valid = locate_in_image(image, pixel, channel, G)
            x_hat = load_standardized(x, offset, valid, pixel_stats)
            factors = load_factors(weight, bias, image, channel, G)
            dz = load_dz(grad, y, x_hat, factors, offset, valid, negative_slope, G)
            weighted = dz * factors[0]
            if is_writing:
                gradient = (weighted - grad_mean - x_hat * grad_slope) * pixel_stats[1]
                tl.store(dx + offset, gradient, valid)
            else:
                totals += weighted
                products += tl.where(valid, weighted * x_hat, 0.0)
