"""A convolution's geometry, and its tile loads and stores, with padding, masks and epilogues."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from .indexing import (
    BLOCKED,
    Axis,
    Pixel,
    cast_index,
    is_in_range,
    make_lane_indices,
    make_pointers,
    transpose_if,
    unravel_index,
)
from .linear import apply_epilogue


@dataclass(frozen=True)
class Layout:
    """The strides of a dense 4-D tensor whose height and width flatten into one pixel axis."""

    outer_stride: int
    channel_stride: int
    pixel_stride: int
    planar: bool  # Warps run along the pixels (a weight's output channels), not the channels.


@dataclass(frozen=True)
class Conv:
    h: Axis  # With a fused pool, `output_size` excludes the odd row that the pool drops.
    w: Axis
    groups: int
    in_channels: int  # Per group.
    out_channels: int  # Per group.
    epilogue: str
    pool: int  # The side of the pooling window: 1 or 2.
    precision: str
    use_int64_index: bool
    x: Layout
    weight: Layout
    y: Layout
    grad: Layout
    depthwise: bool = False  # If true, `groups` is 1 but each channel is a group: see depthwise.py.

    @property
    def taps(self) -> int:
        return self.h.taps * self.w.taps

    @property
    def im2col_size(self) -> int:
        """The number of inputs per output, which is K of the forward GEMM."""
        return self.taps * self.in_channels


class Phase(NamedTuple):
    """The input pixels of one remainder modulo the stride, and the taps that read them."""

    remainder: tl.tensor
    first_tap: tl.tensor
    tap_count: tl.tensor


@triton.jit
def locate_tile(program: tl.tensor, N: tl.constexpr, G: tl.constexpr, T: tl.constexpr) -> tl.tuple:
    """A program's M tile, group and first N index. Adjacent programs reuse an M tile from L2."""
    TILES: tl.constexpr = (N + T.block_n - 1) // T.block_n
    program = cast_index(program, G.use_int64_index)
    return program // (TILES * G.groups), program // TILES % G.groups, program % TILES * T.block_n


@triton.jit
def load_tap(
    x: tl.tensor,
    pixel: tl.tuple,
    tap: tl.tuple,
    channel: tl.tensor,
    valid: tl.tensor,
    G: tl.constexpr,
) -> tl.tensor:
    """Loads each output pixel's input at `tap`, a (row, column) pair. Padding reads as zero."""
    image, row, column = pixel
    top, left = row * G.h.stride - G.h.padding, column * G.w.stride - G.w.padding
    tap_h, tap_w = tap
    offset_h, offset_w = tap_h * G.h.dilation, tap_w * G.w.dilation
    if G.h.exceeds_bounds:
        valid &= is_in_range(top + offset_h, G.h.input_size)
    if G.w.exceeds_bounds:
        valid &= is_in_range(left + offset_w, G.w.input_size)
    window_offset = image * G.x.outer_stride + (top * G.w.input_size + left) * G.x.pixel_stride
    tap_offset = (offset_h * G.w.input_size + offset_w) * G.x.pixel_stride
    IS_GATHER: tl.constexpr = G.x.planar or G.in_channels % 2 == 1
    pointers = make_pointers(
        x + (window_offset + tap_offset), channel * G.x.channel_stride, IS_GATHER
    )
    return tl.load(pointers, valid, other=0.0)


@triton.jit
def load_gradient(
    grad: tl.tensor,
    activation_mask: tl.tensor,
    pixel: tl.tuple,
    out_channel: tl.tensor,
    valid: tl.tensor,
    G: tl.constexpr,
) -> tl.tensor:
    """Loads `grad` through the epilogue's backward pass. The caller divides for "avg"."""
    image, row, column = pixel
    if G.pool == 2:
        position = (row & 1) * 2 + (column & 1)
        row, column = row >> 1, column >> 1
    offset = row * (G.w.output_size // G.pool) + column
    grad += image * G.grad.outer_stride + offset * G.grad.pixel_stride
    IS_GATHER: tl.constexpr = G.grad.planar or G.out_channels % 2 == 1
    values = tl.load(
        make_pointers(grad, out_channel * G.grad.channel_stride, IS_GATHER), valid, other=0.0
    )
    if G.epilogue != "none":
        activation_mask += image * G.y.outer_stride + offset * G.y.pixel_stride
        mask_value = tl.load(
            make_pointers(activation_mask, out_channel * G.y.channel_stride, IS_GATHER),
            valid,
            other=0,
        )
        if G.epilogue == "relu":
            is_masked = mask_value <= 0
        elif G.epilogue == "max":
            is_masked = mask_value != position.to(tl.uint8)
        else:
            is_masked = (mask_value & (1 << position).to(tl.uint8)) == 0
        values = tl.where(is_masked, tl.zeros_like(values), values)
    return values


@triton.jit
def divide_average(accumulator: tl.tensor, G: tl.constexpr) -> tl.tensor:
    if G.epilogue == "avg":
        accumulator *= 0.25
    return accumulator


@triton.jit
def _pool_tile(values: tl.tensor, G: tl.constexpr, T: tl.constexpr) -> tl.tuple:
    """Pools a tile whose four quarters hold the four window positions. Returns values and mask."""
    left_column, right_column = tl.split(
        tl.permute(tl.reshape(values, 2, 2, T.block_m // 4, T.block_n), 2, 3, 0, 1)
    )
    top_left, bottom_left = tl.split(left_column)
    top_right, bottom_right = tl.split(right_column)
    window = (top_left, top_right, bottom_left, bottom_right)
    result = tl.zeros(top_left.shape, tl.float32)
    mask_value = tl.full(top_left.shape, BLOCKED if G.epilogue == "max" else 0, tl.int32)
    for position in tl.static_range(4):
        value = window[position].to(tl.float32)
        if G.epilogue == "max":
            is_new_max = (value > result) | (value != value)
            result = tl.where(is_new_max, value, result)
            mask_value = tl.where(is_new_max, position, mask_value)
        else:
            result += tl.where(value <= 0, 0.0, value)
            mask_value |= tl.where(value <= 0, 0, 1 << position)
    return divide_average(result, G), mask_value


@triton.jit
def get_output_pixels(tile: tl.tensor, G: tl.constexpr, T: tl.constexpr) -> Pixel:
    """The image, row and column, before pooling, of each row of a forward tile."""
    HEIGHT: tl.constexpr = G.h.output_size // G.pool
    WIDTH: tl.constexpr = G.w.output_size // G.pool
    OUTPUTS: tl.constexpr = T.block_m // (G.pool * G.pool)
    lane = make_lane_indices(T.block_m, G.x.planar)
    if G.pool == 2:
        image, row, column = unravel_index(tile * OUTPUTS + lane % OUTPUTS, HEIGHT, WIDTH)
        row, column = 2 * row + lane // (2 * OUTPUTS), 2 * column + lane // OUTPUTS % 2
    else:
        image, row, column = unravel_index(tile * OUTPUTS + lane, HEIGHT, WIDTH)
    return Pixel(image, row, column)


@triton.jit
def store_output(
    accumulator: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    mask: tl.tensor,
    location: tl.tuple,
    batch_size: tl.tensor,
    G: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """Applies the epilogue to a (pixels, output channels) tile, and stores it."""
    HEIGHT: tl.constexpr = G.h.output_size // G.pool
    WIDTH: tl.constexpr = G.w.output_size // G.pool
    OUTPUTS: tl.constexpr = T.block_m // (G.pool * G.pool)
    tile, group, first_out_channel = location
    if T.split_k:
        y += tl.program_id(1) * cast_index(batch_size, G.use_int64_index) * G.y.outer_stride
    else:
        channel = first_out_channel + make_lane_indices(T.block_n, True)
        RELU: tl.constexpr = G.epilogue == "relu"
        accumulator = apply_epilogue(
            accumulator, bias, group * G.out_channels + channel, channel < G.out_channels, RELU
        )
    result = accumulator.to(y.dtype.element_ty)  # The argmax is taken after rounding, as in torch.
    if G.pool == 2:
        result, mask_value = _pool_tile(result, G, T)

    output = tile * OUTPUTS + make_lane_indices(OUTPUTS, G.y.planar)
    image, position = output // (HEIGHT * WIDTH), output % (HEIGHT * WIDTH)
    out_channel = first_out_channel + make_lane_indices(T.block_n, not G.y.planar)
    offset = (
        image * G.y.outer_stride
        + position * G.y.pixel_stride
        + (group * G.out_channels + out_channel) * G.y.channel_stride
    )
    valid = (image < batch_size) & (out_channel < G.out_channels)
    IS_SCATTER: tl.constexpr = G.y.pixel_stride == 1 and HEIGHT * WIDTH % 2 == 1
    result = transpose_if(result.to(y.dtype.element_ty), G.y.planar)
    tl.store(make_pointers(y, offset, IS_SCATTER), result, valid)
    if mask is not None:
        mask_value = transpose_if(mask_value.to(tl.uint8), G.y.planar)
        tl.store(make_pointers(mask, offset, IS_SCATTER), mask_value, valid)


@triton.jit
def _get_phase(offset: tl.tensor, A: tl.constexpr) -> Phase:
    CANDIDATES: tl.constexpr = min(A.tap_period, A.taps)
    first = A.taps
    for tap in tl.static_range(CANDIDATES):
        first = tl.where((offset + A.padding - tap * A.dilation) % A.stride == 0, tap, first)
    return Phase(offset, first, (A.taps - first + A.tap_period - 1) // A.tap_period)


@triton.jit
def locate_phases(G: tl.constexpr, T: tl.constexpr) -> tl.tuple:
    """The location of a tile of the input gradient, and its vertical and horizontal phases.

    A tile's pixels are congruent modulo the stride, so it visits only the taps that read them.
    """
    H: tl.constexpr = G.h
    W: tl.constexpr = G.w
    tile, group, first_channel = locate_tile(tl.program_id(0), G.in_channels, G, T)
    tile, offset_h, offset_w = unravel_index(tile, H.stride, W.stride)
    return (tile, group, first_channel), _get_phase(offset_h, H), _get_phase(offset_w, W)


@triton.jit
def get_phase_tap(phase: Phase, index: tl.tensor, A: tl.constexpr) -> tl.tuple:
    """A phase's tap number `index`, and the offset from a cell to the output that reads it."""
    tap = phase.first_tap + index * A.tap_period
    return tap, (phase.remainder + A.padding - tap * A.dilation) // A.stride


@triton.jit
def get_input_cells(
    tile: tl.tensor, ALONG_LAST_AXIS: tl.constexpr, G: tl.constexpr, T: tl.constexpr
) -> tl.tuple:
    """The image, and the cell of stride x stride pixels, of each row of the tile."""
    return unravel_index(
        tile * T.block_m + make_lane_indices(T.block_m, ALONG_LAST_AXIS), G.h.cells, G.w.cells
    )


@triton.jit
def store_input_gradient(
    accumulator: tl.tensor,
    dx: tl.tensor,
    location: tl.tuple,
    phases: tl.tuple,
    batch_size: tl.tensor,
    G: tl.constexpr,
    T: tl.constexpr,
) -> None:
    H: tl.constexpr = G.h
    W: tl.constexpr = G.w
    tile, group, first_channel = location
    phase_h, phase_w = phases
    if T.split_k:
        dx += tl.program_id(1) * cast_index(batch_size, G.use_int64_index) * G.x.outer_stride
    image, cell_h, cell_w = get_input_cells(tile, G.x.planar, G, T)
    row, column = cell_h * H.stride + phase_h.remainder, cell_w * W.stride + phase_w.remainder
    channel = first_channel + make_lane_indices(T.block_n, not G.x.planar)
    valid = (image < batch_size) & (channel < G.in_channels)
    if H.stride * W.stride > 1:
        valid &= (row < H.input_size) & (column < W.input_size)
    offset = image * G.x.outer_stride + (row * W.input_size + column) * G.x.pixel_stride
    offset += (group * G.in_channels + channel) * G.x.channel_stride
    result = divide_average(accumulator, G).to(dx.dtype.element_ty)
    tl.store(
        make_pointers(dx, offset, G.x.pixel_stride == 1), transpose_if(result, G.x.planar), valid
    )
