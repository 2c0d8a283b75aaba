"""Max and average pooling.

Both layouts are viewed as (planes, rows, columns, inner). The channels are `inner` in
channels-last, and part of `planes` in NCHW, where `inner` is 1. Lanes follow memory order.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from .indexing import BLOCKED, Axis, cast_index, is_in_range, make_lane_indices, unravel_index


@dataclass(frozen=True)
class Pool:
    h: Axis
    w: Axis
    planes: int  # Per image.
    inner: int
    is_max: bool
    relu: bool
    divisor: int  # 0 where it varies along the border.
    count_include_pad: bool
    use_int64_index: bool

    @property
    def taps(self) -> int:
        return self.h.taps * self.w.taps

    @property
    def has_paired_access(self) -> bool:
        """Whether each stride covers two adjacent elements, which one access can load or store."""
        return self.inner == 1 and self.w.stride == 2 and self.w.input_size % 2 == 0


@triton.jit
def _get_lane_indices(G: tl.constexpr, BLOCK: tl.constexpr, STRIDED: tl.constexpr) -> tl.tensor:
    index = cast_index(tl.program_id(0), G.use_int64_index) * BLOCK + tl.arange(0, BLOCK)
    if STRIDED:
        # With consecutive lanes per thread, each strided access would touch many cache lines.
        index = tl.max_contiguous(index, 1)
    return index


@triton.jit
def _count_taps(window: tl.tensor, A: tl.constexpr, WITH_PADDING: tl.constexpr) -> tl.tensor:
    """How many taps of a window count towards an average's divisor."""
    start = window * A.stride - A.padding
    if WITH_PADDING:
        tap_count = tl.minimum(start + A.taps, A.input_size + A.padding) - start
    else:
        tap_count = tl.minimum(start + A.taps, A.input_size) - tl.maximum(start, 0)
    return tap_count


@triton.jit
def _divide_average(
    accumulator: tl.tensor, row: tl.tensor, column: tl.tensor, G: tl.constexpr
) -> tl.tensor:
    H: tl.constexpr = G.h
    W: tl.constexpr = G.w
    if G.divisor == 0:
        count = _count_taps(row, H, G.count_include_pad) * _count_taps(
            column, W, G.count_include_pad
        )
        accumulator /= tl.maximum(count, 1).to(tl.float32)
    else:
        accumulator /= G.divisor
    return accumulator


@triton.jit
def _accumulate_tap(
    result: tl.tensor,
    argmax: tl.tensor,
    value: tl.tensor,
    tap: tl.tensor,
    in_bounds: tl.tensor,
    G: tl.constexpr,
) -> tl.tuple:
    """Accumulates one tap. The argmax is the first maximum or the last NaN, and never padding."""
    value = value.to(tl.float32)
    if G.is_max:
        is_new_max = (value > result) | (value != value)
        if not G.relu:
            is_new_max |= (argmax == BLOCKED) & in_bounds
        result, argmax = tl.where(is_new_max, value, result), tl.where(is_new_max, tap, argmax)
    else:
        result += value
    return result, argmax


@triton.jit(do_not_specialize=["batch_size"])
def forward(
    x: tl.tensor,
    y: tl.tensor,
    mask: tl.tensor,
    batch_size: tl.tensor,
    G: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One lane per output."""
    PAIRS: tl.constexpr = (
        G.has_paired_access and G.w.span == 2 and not (G.w.exceeds_bounds or G.h.exceeds_bounds)
    )
    IDENTITY: tl.constexpr = float("-inf") if G.is_max else 0.0
    planes = cast_index(batch_size, G.use_int64_index) * G.planes
    index = _get_lane_indices(G, BLOCK, G.inner == 1 and not PAIRS)
    plane, row, column = unravel_index(index // G.inner, G.h.output_size, G.w.output_size)
    valid = index < planes * (G.h.output_size * G.w.output_size * G.inner)

    # With a fused ReLU, only a value above zero becomes the argmax.
    result = tl.full((BLOCK,), 0.0 if G.relu else IDENTITY, tl.float32)
    argmax = tl.full((BLOCK,), BLOCKED, tl.int32)
    if PAIRS:
        element = _get_lane_indices(G, 2 * BLOCK, False)
        flat_row, left = element // G.w.input_size, element % G.w.input_size
        top = flat_row // G.h.output_size * G.h.input_size + flat_row % G.h.output_size * G.h.stride
        for tap in tl.range(G.h.taps, loop_unroll_factor=min(G.h.taps, 4)):
            offset = (top + tap * G.h.dilation) * G.w.input_size + left
            pairs = tl.load(x + offset, flat_row < planes * G.h.output_size, other=IDENTITY)
            even, odd = tl.split(tl.reshape(pairs, BLOCK, 2))
            result, argmax = _accumulate_tap(result, argmax, even, 2 * tap, True, G)
            result, argmax = _accumulate_tap(result, argmax, odd, 2 * tap + 1, True, G)
    else:
        top, left = row * G.h.stride - G.h.padding, column * G.w.stride - G.w.padding
        window_origin = x + (
            ((plane * G.h.input_size + top) * G.w.input_size + left) * G.inner + index % G.inner
        )
        for tap in tl.range(G.taps, loop_unroll_factor=min(G.taps, 9)):
            offset_h, offset_w = tap // G.w.taps * G.h.dilation, tap % G.w.taps * G.w.dilation
            in_bounds = valid
            if G.h.exceeds_bounds:
                in_bounds &= is_in_range(top + offset_h, G.h.input_size)
            if G.w.exceeds_bounds:
                in_bounds &= is_in_range(left + offset_w, G.w.input_size)
            tap_offset = (
                cast_index(offset_h, G.use_int64_index) * G.w.input_size + offset_w
            ) * G.inner
            value = tl.load(window_origin + tap_offset, in_bounds, other=IDENTITY)
            result, argmax = _accumulate_tap(result, argmax, value, tap, in_bounds, G)

    if not G.is_max:
        result = _divide_average(result, row, column, G)
    tl.store(y + index, result, valid)
    if mask is not None:
        tl.store(mask + index, argmax, valid)


@triton.jit(do_not_specialize=["batch_size"])
def forward_global(
    x: tl.tensor,
    y: tl.tensor,
    mask: tl.tensor,
    batch_size: tl.tensor,
    G: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TAPS: tl.constexpr,
) -> None:
    """One window per plane, with lanes over its taps too. For a max pool, TAPS covers them all."""
    AXIS: tl.constexpr = 1 if G.inner == 1 else 0
    index = cast_index(tl.program_id(0), G.use_int64_index) * OUTPUTS + make_lane_indices(
        OUTPUTS, AXIS == 0
    )
    valid = index < cast_index(batch_size, G.use_int64_index) * (G.planes * G.inner)
    window = x + (index // G.inner * (G.taps * G.inner) + index % G.inner)
    tap = cast_index(make_lane_indices(TAPS, AXIS == 1), G.use_int64_index)

    if G.is_max:
        values = tl.load(window + tap * G.inner, valid & (tap < G.taps), other=float("-inf"))
        values = values.to(tl.float32)
        last_nan = tl.max(tl.where(values != values, tap, -1), AXIS, keep_dims=True)
        maximum = tl.max(values, AXIS, keep_dims=True)
        first = tl.min(tl.where(values == maximum, tap, TAPS), AXIS, keep_dims=True)
        argmax = tl.where(last_nan >= 0, last_nan, first)
        result = tl.load(window + argmax * G.inner, valid, other=0.0).to(tl.float32)
        if G.relu:
            argmax = tl.where(result <= 0, BLOCKED, argmax)
            result = tl.where(result <= 0, 0.0, result)
        if mask is not None:
            tl.store(mask + index, argmax, valid)
    else:
        sums = tl.zeros((index + tap).shape, tl.float32)
        for start in tl.range(0, G.taps, TAPS, loop_unroll_factor=4):
            in_bounds = valid & (start + tap < G.taps)
            sums += tl.load(window + (start + tap) * G.inner, in_bounds, other=0.0).to(tl.float32)
        result = tl.sum(sums, AXIS, keep_dims=True) / G.divisor
    tl.store(y + index, result, valid)


@triton.jit
def _load_tap_gradient(
    grad: tl.tensor,
    mask: tl.tensor,
    window: tl.tuple,
    tap: tl.tensor,
    valid: tl.tensor,
    G: tl.constexpr,
) -> tl.tensor:
    """The gradient that `window` passes to `tap`, or 0 if `window` is out of range."""
    plane, row, column, inner_index = window
    valid &= is_in_range(row, G.h.output_size) & is_in_range(column, G.w.output_size)
    offset = ((plane * G.h.output_size + row) * G.w.output_size + column) * G.inner + inner_index
    gradient = tl.load(grad + offset, valid, other=0.0).to(tl.float32)
    if G.is_max:
        gradient = tl.where(
            tl.load(mask + offset, valid, other=0).to(tl.int32) == tap, gradient, 0.0
        )
    else:
        gradient = _divide_average(gradient, row, column, G)
    return gradient


@triton.jit
def _sum_pixel_gradient(
    grad: tl.tensor,
    mask: tl.tensor,
    cell: tl.tuple,
    valid: tl.tensor,
    OFFSET_H: tl.constexpr,
    OFFSET_W: tl.constexpr,
    G: tl.constexpr,
) -> tl.tensor:
    """Sums the gradient of one pixel of a cell. The taps that read it are compile-time known."""
    ROWS: tl.constexpr = G.h.taps
    COLUMNS: tl.constexpr = G.w.taps
    plane, row, column, inner_index = cell
    accumulator = tl.zeros(valid.shape, tl.float32)
    for i in tl.static_range(ROWS):
        if (OFFSET_H + G.h.padding - i * G.h.dilation) % G.h.stride == 0:
            window_row = row + (OFFSET_H + G.h.padding - i * G.h.dilation) // G.h.stride
            for j in tl.static_range(COLUMNS):
                if (OFFSET_W + G.w.padding - j * G.w.dilation) % G.w.stride == 0:
                    window_column = (
                        column + (OFFSET_W + G.w.padding - j * G.w.dilation) // G.w.stride
                    )
                    window = (plane, window_row, window_column, inner_index)
                    accumulator += _load_tap_gradient(grad, mask, window, i * COLUMNS + j, valid, G)
    return accumulator


@triton.jit(do_not_specialize=["batch_size"])
def backward_cells(
    grad: tl.tensor,
    mask: tl.tensor,
    dx: tl.tensor,
    batch_size: tl.tensor,
    G: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """For small windows. One lane per cell of stride x stride pixels, which share their windows."""
    HEIGHT: tl.constexpr = G.h.stride
    WIDTH: tl.constexpr = G.w.stride
    index = _get_lane_indices(G, BLOCK, G.inner == 1)
    valid = index < cast_index(batch_size, G.use_int64_index) * (
        G.planes * G.h.cells * G.w.cells * G.inner
    )
    plane, row, column = unravel_index(index // G.inner, G.h.cells, G.w.cells)
    cell = (plane, row, column, index % G.inner)

    # No store comes between the loads, so the compiler merges those of the same window.
    accumulators: tl.tuple = ()
    for offset_h in tl.static_range(HEIGHT):
        for offset_w in tl.static_range(WIDTH):
            accumulators += (_sum_pixel_gradient(grad, mask, cell, valid, offset_h, offset_w, G),)

    top, left = row * HEIGHT, column * WIDTH
    window_origin = (
        (plane * G.h.input_size + top) * G.w.input_size + left
    ) * G.inner + index % G.inner
    for offset_h in tl.static_range(HEIGHT):
        flat_row = window_origin + offset_h * G.w.input_size * G.inner
        in_bounds = valid & (top + offset_h < G.h.input_size)
        if G.has_paired_access:
            pairs = tl.join(accumulators[2 * offset_h], accumulators[2 * offset_h + 1])
            tl.store(
                dx + (flat_row[:, None] + make_lane_indices(2, True)), pairs, in_bounds[:, None]
            )
        else:
            for offset_w in tl.static_range(WIDTH):
                accumulator = accumulators[offset_h * WIDTH + offset_w]
                tl.store(
                    dx + (flat_row + offset_w * G.inner),
                    accumulator,
                    in_bounds & (left + offset_w < G.w.input_size),
                )


@triton.jit
def _find_covering_window(pixel: tl.tensor, back: tl.tensor, A: tl.constexpr) -> tl.tuple:
    """The window `back` before the last that starts at or before `pixel`.

    Returns its index, its tap at `pixel`, and whether that tap exists.
    """
    window = (pixel + A.padding) // A.stride - back
    distance = pixel + A.padding - window * A.stride
    return window, distance // A.dilation, (distance % A.dilation == 0) & (distance < A.span)


@triton.jit(do_not_specialize=["batch_size"])
def backward_pixels(
    grad: tl.tensor,
    mask: tl.tensor,
    dx: tl.tensor,
    batch_size: tl.tensor,
    G: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """For any window. One lane per input element, which visits every window that may cover it."""
    H: tl.constexpr = G.h
    W: tl.constexpr = G.w
    index = _get_lane_indices(G, BLOCK, False)
    valid = index < cast_index(batch_size, G.use_int64_index) * (
        G.planes * H.input_size * W.input_size * G.inner
    )
    plane, row, column = unravel_index(index // G.inner, H.input_size, W.input_size)
    accumulator = tl.zeros((BLOCK,), tl.float32)
    for back_h in range((H.span + H.stride - 1) // H.stride):
        window_row, i, covers_row = _find_covering_window(row, back_h, H)
        for back in range((W.span + W.stride - 1) // W.stride):
            window_column, j, covers_column = _find_covering_window(column, back, W)
            window = (plane, window_row, window_column, index % G.inner)
            covers = valid & covers_row & covers_column
            accumulator += _load_tap_gradient(grad, mask, window, i * W.taps + j, covers, G)
    tl.store(dx + index, accumulator, valid)
