"""The cost model that ranks the CPU's conv algorithms, in cycles of a core with two FMA units.

A pass is the forward pass, the input gradient or the weight gradient. Only ratios matter. The
constants are fitted to timings of random shapes on AMD cores with AVX-512 and with AVX2.
"""

import math
from typing import NamedTuple

from ...problems import ConvProblem, LinearProblem
from . import get_l2_bytes, get_vector_width

# Cycles per vector.
_FMA = 0.55
_NARROW_TILE_FMA = 0.26  # Extra for a load-bound register tile one vector wide.
_GEMM_OUTPUT = 0.19  # Per GEMM output, independent of K.
_COPY = 7.7
_TRANSPOSE = 7.5  # Between NCHW and channels-last.
_EPILOGUE = 4.4  # An epilogue, or its backward mask.
_PACK_WEIGHT = 25.0
_LAUNCH = 3000.0  # Per kernel.
_PIXEL_OVERHEAD = 12.0  # Per pixel and group, in the direct algorithm.

_TILE_POSITION = 7.5  # Per Winograd position of an image tile.
_GROUP_TILE_POSITION = 23.0  # Extra for each group, whose channels are strided in memory.
_ROW_TILE = 270.0  # Extra for a tile of one row, whose few positions do not amortize its set-up.
_KERNEL_POSITION = 7.6  # Per Winograd position of a kernel.

_PATCH_FMA = 0.53
_PATCH_READ = 1.1  # Per input element and register tile.
_PATCH_SCATTER = 3.9  # Per addition to the input gradient.
_PATCH_COPY = 15.0  # Packing or unpacking.
_BLOCKED_COPY = 3.0  # The same, for a batch-blocked tensor.
_PATCH_EPILOGUE = 7.3  # An epilogue, or its backward mask.
_PATCH_WEIGHT = 4.4  # Packing one weight.
_LANE_SUM = 7.0  # The horizontal sum of one weight's gradient.

_POINTWISE_COPY = 6.0  # Per input or output vector.
_POINTWISE_WEIGHT_GRADIENT = 5.0  # Per weight gradient element and span of pixels.
_POINTWISE_TRANSPOSE = 0.8  # Transposing one weight, per span.
_SPAN_OVERHEAD = 1200.0
_SPAN_PIXELS = 512  # A typical span size.

_SPARSE_FMA = 0.92
_SPARSE_COMPRESS = 12.0  # Listing the nonzeros of one vector of windows.
_SPARSE_LIST_OVERHEAD = 21.0  # Per list of nonzeros.

# Constant weights are prepared once, and each call streams them from memory. These constants are
# derived from bandwidths and instruction counts, and not fitted.
_STREAM_BYTE = 0.25  # Cycles per byte.
_STREAM_EXPOSED_FRACTION = 0.25  # Of the shorter of streaming and arithmetic, which overlap.
_DOT_PRODUCT_OUTPUT = 3.0  # The lane sum of one output of a linear layer with unpacked weights.
_PACKED_LINEAR_OVERHEAD = 2000.0  # Per call.
_MIN_PACKED_LINEAR_ROWS = 3  # With fewer, a register tile does not hide the FMA latency.

# Limits and ratios.
_PARTIAL_VECTOR_SLOWDOWN = 1.3  # Of copies whose channels do not fill whole vectors.
_PATCH_L2_FRACTION = 0.5
_MAX_PATCH_WEIGHTS = 1 << 18  # Each tile batch reads all weights, so they must fit in L2.
# Below this lane utilization, oneDNN is faster, because it can vectorize over groups.
_MIN_LANE_UTILIZATION = 0.5
# The direct algorithm copies the input rows of each block of about _BLOCK_PIXELS output pixels.
# With a large dilation, it would copy each row more than _MAX_OVERLAP times.
_BLOCK_PIXELS = 96
_MAX_OVERLAP = 12


class Passes(NamedTuple):
    forward: bool = False
    input_gradient: bool = False
    weight_gradient: bool = False

    @property
    def traversal_count(self) -> int:
        """The traversals of the tensors. A bias gradient alone also takes one."""
        return max(sum(self), 1)


class Estimate(NamedTuple):
    cycles: float
    is_faster_than_aten: bool  # It is expected to be faster than ATen.


def _count_vectors(channels: int) -> int:
    return math.ceil(channels / get_vector_width())


def _count_copy_vectors(channels: int) -> float:
    return _count_vectors(channels) * (
        _PARTIAL_VECTOR_SLOWDOWN if channels % get_vector_width() else 1
    )


def _estimate_gemm(m: float, k: float, n: int) -> float:
    vectors = _count_vectors(n)
    fma_cycles = _FMA + _NARROW_TILE_FMA / vectors**2
    return m * vectors * (k * fma_cycles + _GEMM_OUTPUT)


def _estimate_streaming(vectors: float, fma_cycles: float) -> float:
    """Return the cycles that reading `vectors` of prepared weights adds to `fma_cycles`."""
    cycles = vectors * get_vector_width() * 4 * _STREAM_BYTE
    return max(cycles - fma_cycles, 0) + _STREAM_EXPOSED_FRACTION * min(cycles, fma_cycles)


def is_packed_linear_faster(problem: LinearProblem) -> bool:
    """Compare a GEMM on weights that are already packed with dot products on the original ones."""
    m, k, n = problem.batch_size, problem.in_features, problem.out_features
    dot_product_cycles = (
        m * n * (_count_vectors(k) * _FMA + math.ceil(k / 1024) * _DOT_PRODUCT_OUTPUT)
    )
    packed_cycles = _estimate_gemm(m, k, n) + k + _PACKED_LINEAR_OVERHEAD
    return m >= _MIN_PACKED_LINEAR_ROWS and packed_cycles < dot_product_cycles


def _count_pixels(problem: ConvProblem) -> tuple[int, int]:
    """Return the pixel counts of the input and of the output before pooling."""
    return problem.batch_size * math.prod(problem.input_size), problem.batch_size * math.prod(
        problem.conv_size
    )


def _estimate_transposes(problem: ConvProblem) -> float:
    """Return the cost of converting one pass's input and output to channels-last."""
    input_pixels, conv_pixels = _count_pixels(problem)
    output_pixels = conv_pixels / 4 if problem.has_pool else conv_pixels
    vectors = (
        0.0
        if problem.input_channels_last
        else input_pixels * _count_copy_vectors(problem.in_channels)
    )
    vectors += (
        0.0
        if problem.output_channels_last
        else output_pixels * _count_copy_vectors(problem.out_channels)
    )
    return vectors * _TRANSPOSE


def _estimate_staging(problem: ConvProblem) -> float:
    epilogue_vectors = (
        0
        if problem.epilogue == "none"
        else _count_pixels(problem)[1] * _count_copy_vectors(problem.out_channels)
    )
    return _estimate_transposes(problem) + epilogue_vectors * _EPILOGUE


def estimate_affine_pass(problem: ConvProblem) -> float:
    """Return the cost of a separate kernel that reads and writes the conv's output."""
    return _LAUNCH + problem.output.numel / get_vector_width() * 2 * _COPY


def estimate_patches(
    problem: ConvProblem, passes: Passes, input_blocked: bool = False, output_blocked: bool = False
) -> Estimate:
    input_copy = _BLOCKED_COPY if input_blocked else _PATCH_COPY
    output_copy = _BLOCKED_COPY if output_blocked else _PATCH_COPY
    input_pixels, conv_pixels = _count_pixels(problem)
    weights, filters = problem.weight.numel, problem.out_channels
    padded_pixels = max(conv_pixels, 4 * get_vector_width())  # At least four pixels per lane.
    output_pixels = conv_pixels / 4 if problem.has_pool else conv_pixels
    # With more channels, patches must be smaller, so their halos overlap more.
    max_patch_pixels = (get_l2_bytes() // 4) * _PATCH_L2_FRACTION / get_vector_width()
    max_patch_pixels /= problem.in_channels * math.prod(problem.stride) + filters
    pixels = max(
        min(max_patch_pixels, padded_pixels / get_vector_width(), math.prod(problem.conv_size)), 1
    )
    overlap = math.prod(
        1 + (dilation * (kernel - 1) + 1 - stride) / stride * max(pixels**-0.5 - 1 / size, 0)
        for kernel, stride, dilation, size in zip(
            problem.kernel_size, problem.stride, problem.dilation, problem.conv_size, strict=True
        )
    )
    reads = padded_pixels * problem.in_channels * math.prod(problem.kernel_size)
    pass_cycles = (
        padded_pixels * weights * _PATCH_FMA
        + input_pixels * problem.in_channels * overlap * input_copy
    )
    cycles = (
        pass_cycles * passes.traversal_count
        + output_pixels * filters * output_copy
        + conv_pixels * filters * _PATCH_EPILOGUE
    )
    cycles += reads * (passes.forward + passes.weight_gradient) * _PATCH_READ
    cycles += reads * passes.input_gradient * _PATCH_SCATTER
    cycles += passes.weight_gradient * weights * padded_pixels / pixels * _LANE_SUM
    cycles /= get_vector_width()
    if problem.has_constant_weights:
        cycles += _estimate_streaming(weights / get_vector_width(), cycles)
    else:
        cycles += weights * passes.traversal_count * _PATCH_WEIGHT
    # With large unpadded filters, the other algorithms' input gradient mostly multiplies zeros.
    skips_zeros = passes == Passes(input_gradient=True) and (
        _MIN_LANE_UTILIZATION * input_pixels > padded_pixels * math.prod(problem.stride)
    )
    return Estimate(cycles, weights <= _MAX_PATCH_WEIGHTS or skips_zeros)


def estimate_dense(problem: ConvProblem, passes: Passes) -> Estimate:
    return Estimate(
        passes.traversal_count * problem.batch_size * _count_vectors(problem.weight.numel) * _FMA,
        True,
    )


def estimate_pointwise(problem: ConvProblem, passes: Passes) -> Estimate:
    plane = math.prod(problem.conv_size)
    spans = math.ceil(plane / _SPAN_PIXELS)
    pass_cycles = _estimate_gemm(problem.out_channels, problem.in_channels // problem.groups, plane)
    pass_cycles += (
        _count_vectors(plane) * (problem.in_channels + problem.out_channels) * _POINTWISE_COPY
    )
    if problem.stride != (1, 1):
        pass_cycles += (
            problem.in_channels
            * problem.conv_size[0]
            * _count_vectors(problem.input_size[1])
            * _POINTWISE_COPY
        )
    pass_cycles += spans * problem.groups * _SPAN_OVERHEAD
    per_weight = (
        passes.weight_gradient * _POINTWISE_WEIGHT_GRADIENT
        + passes.input_gradient * _POINTWISE_TRANSPOSE
    )
    cycles = pass_cycles * passes.traversal_count + spans * problem.weight.numel * per_weight
    return Estimate(problem.batch_size * cycles, True)


def estimate_direct(problem: ConvProblem, passes: Passes) -> Estimate:
    input_pixels, conv_pixels = _count_pixels(problem)
    groups, taps = problem.groups, math.prod(problem.kernel_size)
    channels, filters = problem.in_channels // groups, problem.out_channels // groups
    forward_gemm = _estimate_gemm(conv_pixels * groups, taps * channels, filters)
    fma_cycles = (passes.forward + passes.weight_gradient) * forward_gemm
    # Border pixels also multiply the padding's zeros.
    k = taps * filters / math.prod(problem.stride)
    fma_cycles += passes.input_gradient * _estimate_gemm(input_pixels * groups, k, channels)

    block_rows = max(_BLOCK_PIXELS / problem.conv_size[1], 1) * problem.stride[0]
    overlap = 1 + problem.dilation[0] * (problem.kernel_size[0] - 1) / block_rows
    output_vectors, input_vectors = (
        conv_pixels * groups * _count_copy_vectors(filters),
        input_pixels * groups * _count_copy_vectors(channels),
    )
    padded = any(problem.padding) * math.ceil(
        input_pixels * problem.in_channels / get_vector_width() * overlap
    )
    copied = (passes.forward + passes.weight_gradient) * (output_vectors + padded)
    copied += passes.input_gradient * (
        input_vectors + conv_pixels * problem.out_channels / get_vector_width() * overlap
    )
    weight_vectors = problem.weight.numel / get_vector_width()
    copy_cycles = _estimate_staging(problem) + (
        _estimate_streaming(weight_vectors, fma_cycles)
        if problem.has_constant_weights
        else weight_vectors * _PACK_WEIGHT
    )
    copy_cycles += conv_pixels * groups * _PIXEL_OVERHEAD
    ideal = sum(passes) * conv_pixels * problem.weight.numel / get_vector_width() * _FMA
    is_faster_than_aten = ideal >= _MIN_LANE_UTILIZATION * fma_cycles and overlap <= _MAX_OVERLAP
    return Estimate(
        fma_cycles + copied * _COPY + copy_cycles * passes.traversal_count, is_faster_than_aten
    )


def estimate_winograd(tile: int, problem: ConvProblem, passes: Passes) -> Estimate:
    groups, taps = problem.groups, math.prod(problem.kernel_size)
    channels, filters = problem.in_channels // groups, problem.out_channels // groups
    tile_height = 1 if problem.kernel_size[0] == 1 else tile
    positions = (tile_height + problem.kernel_size[0] - 1) * (tile + problem.kernel_size[1] - 1)

    def estimate_pass(size: tuple[int, int], k: int, n: int) -> float:
        m = (
            positions
            * problem.batch_size
            * math.ceil(size[0] / tile_height)
            * math.ceil(size[1] / tile)
        )
        fma_cycles, kernels = _estimate_gemm(m, k, n), k * _count_vectors(n)
        weight_cycles = (
            _estimate_streaming(kernels * positions, fma_cycles)
            if problem.has_constant_weights
            else kernels * (positions * _KERNEL_POSITION + taps * _PACK_WEIGHT)
        )
        return groups * (
            fma_cycles
            + (groups > 1) * m * _GROUP_TILE_POSITION
            + (tile_height == 1) * m / positions * _ROW_TILE
            + m * (_count_copy_vectors(channels) + _count_copy_vectors(filters)) * _TILE_POSITION
            + weight_cycles
        )

    cycles = (
        passes.forward * estimate_pass(problem.conv_size, channels, filters)
        + passes.input_gradient * estimate_pass(problem.input_size, filters, channels)
        + passes.weight_gradient * estimate_pass(problem.conv_size, filters, channels)
        + _estimate_staging(problem) * passes.traversal_count
    )
    return Estimate(cycles, min(channels, filters) >= _MIN_LANE_UTILIZATION * get_vector_width())


def estimate_sparse(problem: ConvProblem, passes: Passes) -> Estimate:
    input_pixels, conv_pixels = _count_pixels(problem)
    windows, vectors, taps = (
        conv_pixels / 4,
        _count_vectors(problem.in_channels),
        math.prod(problem.kernel_size),
    )
    tiles = math.ceil(taps / 10)
    fma_cycles = windows * problem.out_channels * vectors * max(taps, 7) * _SPARSE_FMA
    copy_cycles = (
        _estimate_transposes(problem)
        + input_pixels * _count_copy_vectors(problem.in_channels) * _COPY
    )
    pass_cycles = (
        fma_cycles + copy_cycles + problem.weight.numel / get_vector_width() * _PACK_WEIGHT
    )
    compress_cycles = windows * _count_vectors(problem.out_channels) * _SPARSE_COMPRESS
    pixel_list_count = conv_pixels * math.ceil(problem.out_channels * get_vector_width() / 1024)
    filter_list_count = windows / min(windows, 64) * problem.out_channels
    cycles = pass_cycles * passes.traversal_count
    cycles += passes.input_gradient * (
        pixel_list_count * vectors * tiles * _SPARSE_LIST_OVERHEAD + 4 * compress_cycles
    )
    cycles += passes.weight_gradient * (
        filter_list_count * vectors * tiles * _SPARSE_LIST_OVERHEAD + 3 * compress_cycles
    )
    return Estimate(cycles, problem.in_channels >= _MIN_LANE_UTILIZATION * get_vector_width())
