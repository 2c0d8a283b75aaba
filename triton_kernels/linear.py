"""The GEMM under linear layers and convolutions: tiles, split-K reduction, bias and ReLU.

A linear layer is a 1x1 convolution of 1x1 images. Its geometry folds away at compile time, which
reduces the kernels of conv.py to plain GEMMs.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from .activation import relu
from .indexing import cast_index, make_lane_indices


@dataclass(frozen=True)
class Tile:
    """One program's part of a GEMM: block_m x block_n results, over block_k terms per step."""

    block_m: int
    block_n: int
    block_k: int
    warps: int = 4
    stages: int = 3
    split_k: bool = False  # Programs along grid axis 1 divide K, and write float32 partials.


@dataclass(frozen=True)
class ReductionTile:
    """A split-K reduction's tile: `splits` partials per step, for `elements` results."""

    splits: int
    elements: int
    use_int64_index: bool


@triton.jit
def get_k_range(k: tl.tensor, T: tl.constexpr) -> tl.tuple:
    """This program's range of steps through `k` terms. A step has `T.block_k` terms."""
    first = 0
    end = (k + T.block_k - 1) // T.block_k
    if T.split_k:
        steps_per_split = tl.cdiv(end, tl.num_programs(1))
        first = tl.program_id(1) * steps_per_split
        end = tl.minimum(first + steps_per_split, end)
    return first, end


@triton.jit
def _round_to_tf32(values: tl.tensor) -> tl.tensor:
    bits = (values.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
    return tl.where(values == values, bits.to(tl.float32, bitcast=True), values)


@triton.jit
def accumulate_dot(
    a: tl.tensor, b: tl.tensor, accumulator: tl.tensor, G: tl.constexpr
) -> tl.tensor:
    """accumulator + a @ b. Tensor cores truncate to TF32, a bias toward zero, so round first."""
    if G.precision == "tf32":
        a, b = _round_to_tf32(a), _round_to_tf32(b)
    return tl.dot(a, b, accumulator, input_precision=G.precision)


@triton.jit
def apply_epilogue(
    accumulator: tl.tensor,
    bias: tl.tensor,
    feature: tl.tensor,
    valid: tl.tensor,
    RELU: tl.constexpr,
) -> tl.tensor:
    if bias is not None:
        accumulator += tl.load(bias + feature, valid, other=0.0).to(tl.float32)
    if RELU:
        accumulator = relu(accumulator)
    return accumulator


@triton.jit
def reduce_split_k(
    partials: tl.tensor, splits: tl.tensor, size: tl.tensor, P: tl.constexpr
) -> tl.tuple:
    """Sums this program's columns of a (splits, size) matrix. Returns their indices and sums.

    The order of the additions is fixed, so results are bitwise reproducible.
    """
    index = cast_index(tl.program_id(0), P.use_int64_index) * P.elements + make_lane_indices(
        P.elements, True
    )
    accumulator = tl.full((P.splits, P.elements), 0, tl.float32)
    for first in range(0, splits, P.splits):
        split = cast_index(first + make_lane_indices(P.splits, False), P.use_int64_index)
        valid = (split < splits) & (index < size)
        accumulator += tl.load(partials + split * size + index, valid, other=0.0)
    return index, tl.sum(accumulator, 0, keep_dims=True)


@triton.jit(do_not_specialize=["batch_size", "splits"])
def splitk_epilogue(
    partials: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    batch_size: tl.tensor,
    splits: tl.tensor,
    FEATURES: tl.constexpr,
    RELU: tl.constexpr,
    P: tl.constexpr,
) -> None:
    """Reduces a split-K GEMM into `y`, which is row-major (batch_size, FEATURES)."""
    size = cast_index(batch_size, P.use_int64_index) * FEATURES
    index, accumulator = reduce_split_k(partials, splits, size, P)
    tl.store(
        y + index,
        apply_epilogue(accumulator, bias, index % FEATURES, index < size, RELU),
        index < size,
    )
