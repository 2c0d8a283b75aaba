"""Convolution as three implicit GEMMs, one per pass.

| pass            | M              | N        | K              |
| forward         | output pixels  | filters  | (tap, channel) |
| input_gradient  | input pixels   | channels | (tap, filter)  |
| weight_gradient | (tap, channel) | filters  | output pixels  |

A (tap, channel) pair is flattened with the channel innermost. A tile is then full even with few
channels, and channels-last loads are 16 bytes wide with many.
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
    is_in_range,
    make_lane_indices,
    make_pointers,
    transpose_if,
    unravel_index,
)
from .linear import accumulate_dot, get_k_range, reduce_split_k


@triton.jit
def _split_tap_and_channel(
    start: tl.tensor,
    lane: tl.tensor,
    CHANNEL_COUNT: tl.constexpr,
    SIZE: tl.constexpr,
    G: tl.constexpr,
) -> tl.tuple:
    """Splits SIZE consecutive indices into (tap, channel), with CHANNEL_COUNT channels per tap."""
    start = cast_index(start, G.use_int64_index)
    if G.taps == 1:
        tap, channel = start * 0, start + lane
    elif CHANNEL_COUNT % SIZE == 0:  # One tap for the whole tile: scalar arithmetic.
        tap = start // CHANNEL_COUNT
        channel = (
            start - tap * CHANNEL_COUNT + lane
        )  # Triton loses track of a scalar remainder's alignment.
    elif SIZE % CHANNEL_COUNT == 0:  # The channels are the same at every step.
        tap, channel = start // CHANNEL_COUNT + lane // CHANNEL_COUNT, lane % CHANNEL_COUNT
    else:
        tap, channel = (start + lane) // CHANNEL_COUNT, (start + lane) % CHANNEL_COUNT
    return tap, channel


@triton.jit
def _load_im2col_tile(
    x: tl.tensor,
    pixel: tl.tuple,
    group: tl.tensor,
    start: tl.tensor,
    valid: tl.tensor,
    SIZE: tl.constexpr,
    G: tl.constexpr,
) -> tl.tensor:
    """Loads SIZE (tap, channel) columns of the im2col matrix from `start`, per output pixel."""
    lane = make_lane_indices(SIZE, not G.x.planar)
    tap, channel = _split_tap_and_channel(start, lane, G.in_channels, SIZE, G)
    if G.im2col_size % SIZE != 0:
        valid &= start + lane < G.im2col_size
    x += group * G.in_channels * G.x.channel_stride
    return load_tap(x, pixel, (tap // G.w.taps, tap % G.w.taps), channel, valid, G)


@triton.jit
def _get_weight_offset(
    out_channel: tl.tensor, tap: tl.tensor, channel: tl.tensor, G: tl.constexpr
) -> tl.tensor:
    return out_channel * G.weight.outer_stride + (
        tap * G.weight.pixel_stride + channel * G.weight.channel_stride
    )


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
    """With split-K, `y` receives the partial sums, and `splitk_epilogue` applies the epilogue."""
    tile, group, first_out_channel = locate_tile(tl.program_id(0), G.out_channels, G, T)
    image, row, column = get_output_pixels(tile, G, T)
    out_channel = first_out_channel + make_lane_indices(T.block_n, False)

    accumulator = tl.full((T.block_m, T.block_n), 0, tl.float32)
    first, end = get_k_range(G.im2col_size, T)
    for step in range(first, end):
        start = step * T.block_k
        im2col_tile = _load_im2col_tile(
            x, (image, row, column), group, start, image < batch_size, T.block_k, G
        )
        tap, channel = _split_tap_and_channel(
            start, make_lane_indices(T.block_k, True), G.in_channels, T.block_k, G
        )
        offset = _get_weight_offset(group * G.out_channels + out_channel, tap, channel, G)
        weights = tl.load(
            make_pointers(weight, offset, G.weight.channel_stride != 1 or G.in_channels % 2 == 1),
            (out_channel < G.out_channels)
            & (start + make_lane_indices(T.block_k, True) < G.im2col_size),
            other=0.0,
        )
        im2col_tile = transpose_if(im2col_tile, G.x.planar)
        accumulator = accumulate_dot(im2col_tile, tl.trans(weights), accumulator, G)
    store_output(accumulator, bias, y, mask, (tile, group, first_out_channel), batch_size, G, T)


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
    tile, group, first_channel = location
    k = phase_h.tap_count * phase_w.tap_count * G.out_channels
    taps_w = tl.maximum(phase_w.tap_count, 1)

    image, cell_h, cell_w = get_input_cells(tile, G.grad.planar, G, T)
    channel = first_channel + make_lane_indices(T.block_n, not G.weight.planar)

    accumulator = tl.full((T.block_m, T.block_n), 0, tl.float32)
    first, end = get_k_range(k, T)
    for step in range(first, end):
        start = step * T.block_k
        lane = make_lane_indices(T.block_k, not G.grad.planar)
        tap, out_channel = _split_tap_and_channel(start, lane, G.out_channels, T.block_k, G)
        _, row_offset = get_phase_tap(phase_h, tap // taps_w, H)
        _, column_offset = get_phase_tap(phase_w, tap % taps_w, W)
        row, column = cell_h + row_offset, cell_w + column_offset
        valid = (image < batch_size) & (start + lane < k)
        valid &= is_in_range(row, H.output_size) & is_in_range(column, W.output_size)
        out_channel += group * G.out_channels
        gradient = load_gradient(grad, activation_mask, (image, row, column), out_channel, valid, G)

        lane = make_lane_indices(T.block_k, G.weight.planar)
        tap, out_channel = _split_tap_and_channel(start, lane, G.out_channels, T.block_k, G)
        tap_h, _ = get_phase_tap(phase_h, tap // taps_w, H)
        tap_w, _ = get_phase_tap(phase_w, tap % taps_w, W)
        offset = _get_weight_offset(
            group * G.out_channels + out_channel, tap_h * W.taps + tap_w, channel, G
        )
        weights = tl.load(
            make_pointers(weight, offset, G.weight.channel_stride != 1 and not G.weight.planar),
            (channel < G.in_channels) & (start + lane < k),
            other=0.0,
        )
        gradient = transpose_if(gradient, G.grad.planar)
        weights = transpose_if(weights, G.weight.planar)
        accumulator = accumulate_dot(gradient, weights, accumulator, G)
    store_input_gradient(accumulator, dx, location, (phase_h, phase_w), batch_size, G, T)


@triton.jit
def _load_gradient_tile(
    grad: tl.tensor,
    activation_mask: tl.tensor,
    batch_size: tl.tensor,
    step: tl.tensor,
    column_tile: tl.tuple,
    G: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    """Loads the (pixels, output channels) tile of `grad` for one step of `weight_gradient`."""
    group, first_out_channel = column_tile
    pixel = unravel_index(
        step * T.block_k + make_lane_indices(T.block_k, G.grad.planar),
        G.h.output_size,
        G.w.output_size,
    )
    out_channel = first_out_channel + make_lane_indices(T.block_n, not G.grad.planar)
    valid = (pixel.image < batch_size) & (out_channel < G.out_channels)
    gradient = load_gradient(
        grad, activation_mask, pixel, group * G.out_channels + out_channel, valid, G
    )
    return transpose_if(gradient, G.grad.planar)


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
    """One extra M tile sums the bias gradient. Either result may be None.

    With split-K, both results are one buffer of SIZE partial sums per split: the weight's in
    (filter, tap, channel) order, then the bias's.
    """
    IM2COL_SIZE: tl.constexpr = 0 if dweight is None else G.im2col_size
    tile, group, first_out_channel = locate_tile(tl.program_id(0), G.out_channels, G, T)
    first, end = get_k_range(
        cast_index(batch_size, G.use_int64_index) * (G.h.output_size * G.w.output_size), T
    )
    partials = cast_index(tl.program_id(1), G.use_int64_index) * SIZE
    column_tile = (group, first_out_channel)

    if dweight is not None:  # noqa: SIM102 (the outer condition is a compile-time constant)
        if tile * T.block_m < IM2COL_SIZE:
            accumulator = tl.full((T.block_m, T.block_n), 0, tl.float32)
            for step in range(first, end):
                output = step * T.block_k + make_lane_indices(T.block_k, G.x.planar)
                pixel = unravel_index(output, G.h.output_size, G.w.output_size)
                im2col_tile = _load_im2col_tile(
                    x, pixel, group, tile * T.block_m, pixel.image < batch_size, T.block_m, G
                )
                gradient = _load_gradient_tile(
                    grad, activation_mask, batch_size, step, column_tile, G, T
                )
                im2col_tile = transpose_if(im2col_tile, not G.x.planar)
                accumulator = accumulate_dot(im2col_tile, gradient, accumulator, G)
            lane = make_lane_indices(T.block_m, True)
            out_channel = first_out_channel + make_lane_indices(T.block_n, False)
            valid = (out_channel < G.out_channels) & (tile * T.block_m + lane < IM2COL_SIZE)
            out_channel += group * G.out_channels
            if T.split_k:
                offset = partials + out_channel * IM2COL_SIZE + (tile * T.block_m + lane)
            else:
                tap, channel = _split_tap_and_channel(
                    tile * T.block_m, lane, G.in_channels, T.block_m, G
                )
                offset = _get_weight_offset(out_channel, tap, channel, G)
            result = divide_average(accumulator, G).to(dweight.dtype.element_ty)
            tl.store(dweight + offset, tl.trans(result), valid)

    if dbias is not None:  # noqa: SIM102
        if tile * T.block_m >= IM2COL_SIZE:
            sums = tl.full((T.block_k, T.block_n), 0, tl.float32)
            for step in tl.range(first, end, num_stages=T.stages):
                sums += _load_gradient_tile(
                    grad, activation_mask, batch_size, step, column_tile, G, T
                ).to(tl.float32)
            group_channel = first_out_channel + tl.arange(0, T.block_n)
            position = group * G.out_channels + group_channel
            if T.split_k:
                position += partials + G.groups * G.out_channels * IM2COL_SIZE
            tl.store(
                dbias + position, divide_average(tl.sum(sums, 0), G), group_channel < G.out_channels
            )


@triton.jit(do_not_specialize=["splits"])
def reduce_weight_gradient(
    partials: tl.tensor,
    dweight: tl.tensor,
    dbias: tl.tensor,
    splits: tl.tensor,
    G: tl.constexpr,
    P: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    WEIGHTS: tl.constexpr = 0 if dweight is None else G.groups * G.out_channels * G.im2col_size
    index, accumulator = reduce_split_k(partials, splits, SIZE, P)
    if dweight is not None:
        out_channel, tap, channel = unravel_index(index, G.taps, G.in_channels)
        tl.store(
            dweight + _get_weight_offset(out_channel, tap, channel, G), accumulator, index < WEIGHTS
        )
    if dbias is not None:
        tl.store(
            dbias + (index - WEIGHTS),
            accumulator,
            is_in_range(index - WEIGHTS, G.groups * G.out_channels),
        )
