"""Depthwise convolution: one filter per channel.

The geometry is that of one group with all the channels, so addressing, masks and epilogues are
shared with conv.py. A tile has `block_m` pixels and `block_n` channels. Its taps overlap, so their
loads hit L1.
"""

import triton
import triton.language as tl

from .conv_tiles import (
    divide_average,
    get_input_cells,
    get_output_pixels,
    get_phase_tap,
    load_gradient,
    load_tap,
    locate_phases,
    locate_tile,
    store_input_gradient,
    store_output,
)
from .indexing import (
    cast_index,
    is_below_if,
    is_in_range,
    make_lane_indices,
    transpose_if,
    unravel_index,
)
from .linear import get_k_range


@triton.jit
def _load_weights(
    weight: tl.tensor, tap: tl.tensor, channel: tl.tensor, G: tl.constexpr
) -> tl.tensor:
    offset = tap * G.weight.pixel_stride + channel * G.weight.outer_stride
    return tl.load(weight + offset, is_below_if(channel, G.in_channels, tap < G.taps), other=0.0)


@triton.jit(do_not_specialize=["batch_size"])
def forward(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    mask: tl.tensor,
    batch_size: tl.tensor,
    G: tl.constexpr,
    T: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = G.w.taps
    tile, _, first_channel = locate_tile(tl.program_id(0), G.in_channels, G, T)
    pixel = get_output_pixels(tile, G, T)
    channel = first_channel + make_lane_indices(T.block_n, not G.x.planar)
    valid = (pixel.image < batch_size) & (channel < G.in_channels)

    accumulator = tl.zeros(valid.shape, tl.float32)
    for tap_h in range(G.h.taps):
        for tap_w in tl.static_range(WIDTH):
            values = load_tap(x, pixel, (tap_h, tap_w), channel, valid, G)
            weights = _load_weights(weight, tap_h * G.w.taps + tap_w, channel, G)
            accumulator += values.to(tl.float32) * weights.to(tl.float32)
    accumulator = transpose_if(accumulator, G.x.planar)
    store_output(accumulator, bias, y, mask, (tile, 0, first_channel), batch_size, G, T)


@triton.jit(do_not_specialize=["batch_size"])
def input_gradient(
    grad: tl.tensor,
    activation_mask: tl.tensor,
    weight: tl.tensor,
    dx: tl.tensor,
    batch_size: tl.tensor,
    G: tl.constexpr,
    T: tl.constexpr,
) -> None:
    H: tl.constexpr = G.h
    W: tl.constexpr = G.w
    location, phase_h, phase_w = locate_phases(G, T)
    tile, _, first_channel = location
    taps_h, taps_w = phase_h.tap_count, phase_w.tap_count
    image, cell_h, cell_w = get_input_cells(tile, G.grad.planar, G, T)
    channel = first_channel + make_lane_indices(T.block_n, not G.grad.planar)
    in_bounds = (image < batch_size) & (channel < G.in_channels)

    accumulator = tl.zeros(in_bounds.shape, tl.float32)
    for index_h in range(taps_h):
        tap_h, row_offset = get_phase_tap(phase_h, index_h, H)
        row = cell_h + row_offset
        for index_w in tl.static_range((W.taps + W.tap_period - 1) // W.tap_period):
            tap_w, column_offset = get_phase_tap(phase_w, index_w, W)
            column = cell_w + tl.where(index_w < taps_w, column_offset, W.output_size)
            valid = in_bounds & is_in_range(row, H.output_size) & is_in_range(column, W.output_size)
            values = load_gradient(grad, activation_mask, (image, row, column), channel, valid, G)
            tap = tl.where(index_w < taps_w, tap_h * W.taps + tap_w, G.taps)
            accumulator += values.to(tl.float32) * _load_weights(weight, tap, channel, G).to(
                tl.float32
            )
    accumulator = transpose_if(accumulator, G.grad.planar)
    store_input_gradient(accumulator, dx, location, (phase_h, phase_w), batch_size, G, T)


@triton.jit
def _store_sums(
    sums: tl.tensor,
    pixel_sums: tl.tensor,
    channel: tl.tensor,
    STRIDE: tl.constexpr,
    G: tl.constexpr,
) -> None:
    accumulator = tl.sum(pixel_sums, 1 if G.x.planar else 0, keep_dims=True)
    tl.store(sums + channel * STRIDE, divide_average(accumulator, G), channel < G.in_channels)


@triton.jit(do_not_specialize=["batch_size"])
def weight_gradient(
    grad: tl.tensor,
    activation_mask: tl.tensor,
    x: tl.tensor,
    dweight: tl.tensor,
    dbias: tl.tensor,
    batch_size: tl.tensor,
    G: tl.constexpr,
    T: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    """Programs along grid axis 1 divide the pixels, `block_k` per step, for `block_m` taps each.

    The results are partial sums, as those of conv.weight_gradient are with split-K.
    """
    TAPS: tl.constexpr = 0 if dweight is None else T.block_m
    tile, _, first_channel = locate_tile(tl.program_id(0), G.in_channels, G, T)
    first_tap = 0 if G.taps == TAPS else tile * TAPS
    channel = first_channel + make_lane_indices(T.block_n, not G.x.planar)
    out_channel = first_channel + make_lane_indices(T.block_n, not G.grad.planar)

    bias_accumulator = transpose_if(tl.full((T.block_k, T.block_n), 0, tl.float32), G.x.planar)
    accumulators: tl.tuple = ()
    for _ in tl.static_range(TAPS):
        accumulators += (bias_accumulator,)
    first, end = get_k_range(
        cast_index(batch_size, G.use_int64_index) * (G.h.output_size * G.w.output_size), T
    )
    for step in range(first, end):
        pixel = unravel_index(
            step * T.block_k + make_lane_indices(T.block_k, G.grad.planar),
            G.h.output_size,
            G.w.output_size,
        )
        valid = (pixel.image < batch_size) & (out_channel < G.in_channels)
        gradient = load_gradient(grad, activation_mask, pixel, out_channel, valid, G)
        gradient = transpose_if(gradient, G.grad.planar != G.x.planar).to(tl.float32)
        bias_accumulator += gradient

        pixel = unravel_index(
            step * T.block_k + make_lane_indices(T.block_k, G.x.planar),
            G.h.output_size,
            G.w.output_size,
        )
        valid = (pixel.image < batch_size) & (channel < G.in_channels)
        updated: tl.tuple = ()
        for index in tl.static_range(TAPS):
            tap = ((first_tap + index) // G.w.taps, index % G.w.taps)
            values = load_tap(x, pixel, tap, channel, valid, G)
            updated += (accumulators[index] + values.to(tl.float32) * gradient,)
        accumulators = updated

    partials = cast_index(tl.program_id(1), G.use_int64_index) * SIZE
    for index in tl.static_range(TAPS):
        _store_sums(
            dweight + (partials + first_tap + index), accumulators[index], channel, G.taps, G
        )
    if dbias is not None:  # noqa: SIM102 (the outer condition is a compile-time constant)
        if tile == 0:
            _store_sums(dbias + (partials + SIZE - G.in_channels), bias_accumulator, channel, 1, G)
