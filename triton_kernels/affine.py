"""The passes that group norm, layer norm and `scale` share. z is the activation's input.

Each program works within one image, whose items are its pixels: see `channel_tiles`. Grid axis 0
divides the images and their channels, and axis 1 the pixels. `G.statistics` says what shares a mean
and an inverse standard deviation: a "group" of channels, a "pixel", or "none".
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from .activation import apply_activation, compute_activation_gradient, compute_gradient_from_output
from .channel_tiles import (
    Norm,
    Sums,
    load_float32,
    locate_elements,
    store_partial,
    sum_items,
    sum_partials,
)
from .indexing import cast_index, make_lane_indices


@dataclass(frozen=True)
class Affine(Norm):
    pixels: int
    statistics_per_image: int
    weight_image_stride: int
    weight_channel_stride: int
    bias_image_stride: int
    bias_channel_stride: int


@triton.jit
def get_channel_tile(G: tl.constexpr, T: tl.constexpr) -> tl.tuple:
    """This program's image, its channels, and its (first step, end step, pixel count)."""
    TILES: tl.constexpr = (G.channels + T.channels - 1) // T.channels
    STEPS: tl.constexpr = (G.pixels + T.items - 1) // T.items
    index = cast_index(tl.program_id(0), G.use_int64_index)
    channel = index % TILES * T.channels + make_lane_indices(T.channels, True)
    split_steps = tl.cdiv(STEPS, tl.num_programs(1))
    first = cast_index(tl.program_id(1), G.use_int64_index) * split_steps
    count = cast_index(G.pixels, G.use_int64_index)
    return index // TILES, channel, (first, tl.minimum(first + split_steps, STEPS), count)


@triton.jit
def locate_in_image(
    image: tl.tensor, pixel: tl.tensor, channel: tl.tensor, G: tl.constexpr
) -> tl.tuple:
    offset, valid = locate_elements(pixel, channel, G.pixels, G)
    return image * (G.channels * G.pixels) + offset, valid


@triton.jit
def load_factors(
    weight: tl.tensor, bias: tl.tensor, image: tl.tensor, channel: tl.tensor, G: tl.constexpr
) -> tl.tuple:
    valid = channel < G.channels
    scale, shift = tl.full(channel.shape, 1, tl.float32), tl.zeros(channel.shape, tl.float32)
    if weight is not None:
        row = weight + image * G.weight_image_stride
        scale = load_float32(row, channel * G.weight_channel_stride, valid)
    if bias is not None:
        row = bias + image * G.bias_image_stride
        shift = load_float32(row, channel * G.bias_channel_stride, valid)
    return scale, shift


@triton.jit
def load_pair(
    pairs: tl.tensor, batch_size: tl.tensor, image: tl.tensor, index: tl.tensor, G: tl.constexpr
) -> tl.tuple:
    """Loads from both halves of a tensor that has the shape of `stats`."""
    valid = index < G.statistics_per_image
    first = load_float32(pairs + image * G.statistics_per_image, index, valid)
    return first, load_float32(pairs + (batch_size + image) * G.statistics_per_image, index, valid)


@triton.jit
def load_group_pair(
    pairs: tl.tensor, batch_size: tl.tensor, image: tl.tensor, channel: tl.tensor, G: tl.constexpr
) -> tl.tuple:
    """As `load_pair`, for each channel's group. Without groups, it is a mean 0 and an invstd 1."""
    if G.statistics == "group":
        group = channel // (G.channels // G.statistics_per_image)
        first, second = load_pair(pairs, batch_size, image, group, G)
    else:
        first, second = tl.zeros(channel.shape, tl.float32), tl.full(channel.shape, 1, tl.float32)
    return first, second


@triton.jit
def load_standardized(
    x: tl.tensor, offset: tl.tensor, valid: tl.tensor, stats: tl.tuple
) -> tl.tensor:
    mean, invstd = stats
    return (load_float32(x, offset, valid) - mean) * invstd


@triton.jit
def compute_output(
    x_hat: tl.tensor,
    factors: tl.tuple,
    residual: tl.tensor,
    offset: tl.tensor,
    valid: tl.tensor,
    negative_slope: tl.tensor,
    G: tl.constexpr,
) -> tl.tensor:
    z = tl.fma(x_hat, factors[0], factors[1])
    if residual is not None:
        z += load_float32(residual, offset, valid)
    return apply_activation(z, negative_slope, G)


@triton.jit
def load_dz(
    grad: tl.tensor,
    y: tl.tensor,
    x_hat: tl.tensor,
    factors: tl.tuple,
    offset: tl.tensor,
    valid: tl.tensor,
    negative_slope: tl.tensor,
    G: tl.constexpr,
) -> tl.tensor:
    """The gradient of z, which is zero where not `valid`. If `y` is None, z is recomputed."""
    dy = load_float32(grad, offset, valid)
    if y is None:
        z = tl.fma(x_hat, factors[0], factors[1])
        dz = compute_activation_gradient(dy, z, negative_slope, G)
    else:
        dz = compute_gradient_from_output(dy, load_float32(y, offset, valid), G)
    return tl.where(valid, dz, 0.0)


@triton.jit(do_not_specialize=["batch_size"])
def write_output(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    y: tl.tensor,
    stats: tl.tensor,
    batch_size: tl.tensor,
    negative_slope: tl.tensor,
    G: tl.constexpr,
    T: tl.constexpr,
) -> None:
    image, channel, work_range = get_channel_tile(G, T)
    factors = load_factors(weight, bias, image, channel, G)
    group_stats = load_group_pair(stats, batch_size, image, channel, G)
    for step in range(work_range[0], work_range[1]):
        pixel = step * T.items + make_lane_indices(T.items, False)
        offset, valid = locate_in_image(image, pixel, channel, G)
        x_hat = load_standardized(x, offset, valid, group_stats)
        output = compute_output(x_hat, factors, residual, offset, valid, negative_slope, G)
        tl.store(y + offset, output, valid)


@triton.jit(do_not_specialize=["batch_size"])
def sum_gradients(
    grad: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    stats: tl.tensor,
    dx: tl.tensor,
    dresidual: tl.tensor,
    partials: tl.tensor,
    batch_size: tl.tensor,
    negative_slope: tl.tensor,
    G: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """Writes those of these that are not None: dx = dz * weight, dresidual = dz, and for each image
    and split the `partials` of dz and of dz * x_hat."""
    image, channel, work_range = get_channel_tile(G, T)
    factors = load_factors(weight, bias, image, channel, G)
    group_stats = load_group_pair(stats, batch_size, image, channel, G)
    totals = tl.full((T.items, T.channels), 0, tl.float32)
    products = totals
    for step in range(work_range[0], work_range[1]):
        pixel = step * T.items + make_lane_indices(T.items, False)
        offset, valid = locate_in_image(image, pixel, channel, G)
        if x is None:
            x_hat = tl.full((T.items, T.channels), 0, tl.float32)
        elif G.statistics == "pixel":
            pixel_stats = load_pair(stats, batch_size, image, pixel, G)
            x_hat = load_standardized(x, offset, valid, pixel_stats)
        else:
            x_hat = load_standardized(x, offset, valid, group_stats)
        dz = load_dz(grad, y, x_hat, factors, offset, valid, negative_slope, G)
        totals += dz
        products += tl.where(valid, dz * x_hat, 0.0)
        if dx is not None:
            tl.store(dx + offset, dz * factors[0], valid)
        if dresidual is not None:
            tl.store(dresidual + offset, dz, valid)
    if partials is not None:
        sums = Sums(sum_items(totals), sum_items(products))
        store_partial(partials, image * tl.num_programs(1) + tl.program_id(1), channel, sums, G)


@triton.jit(do_not_specialize=["partial_count"])
def reduce_to_parameters(
    partials: tl.tensor,
    dweight: tl.tensor,
    dbias: tl.tensor,
    partial_count: tl.tensor,
    G: tl.constexpr,
    T: tl.constexpr,
    SUMS_CHANNELS: tl.constexpr,
) -> None:
    """Sums each `partial_count` consecutive partials into one row of each gradient."""
    TILES: tl.constexpr = 1 if SUMS_CHANNELS else (G.channels + T.channels - 1) // T.channels
    row = cast_index(tl.program_id(0) // TILES, True)
    channel = tl.program_id(0) % TILES * T.channels + make_lane_indices(T.channels, True)
    partials += row * partial_count * 2 * G.channels
    first, second = sum_partials(partials, partial_count, channel, G, T)
    if SUMS_CHANNELS:
        for start in range(T.channels, G.channels, T.channels):
            sums = sum_partials(partials, partial_count, start + channel, G, T)
            first, second = first + sums.first_order, second + sums.second_order
        first, second = tl.sum(first, 1, keep_dims=True), tl.sum(second, 1, keep_dims=True)
    WIDTH: tl.constexpr = 1 if SUMS_CHANNELS else G.channels
    if dweight is not None:
        tl.store(dweight + row * WIDTH + channel, second.to(tl.float32), channel < WIDTH)
    if dbias is not None:
        tl.store(dbias + row * WIDTH + channel, first.to(tl.float32), channel < WIDTH)
