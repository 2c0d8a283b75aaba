"""Softmax cross-entropy, with the gradient written in the same launch as the loss.

A row is the classes of one sample at one position. Its loss is -sum(w * log_softmax), where w is
`label_weight` on the target class plus `dense_weight` on every class. The latter comes from label
smoothing or a soft target.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from .indexing import cast_index, is_in_range, make_lane_indices, make_pointers, transpose_if

# The stages of `forward`. With a single program, COMPUTE_ROWS also does the work of the other two.
SUM_WEIGHTS = tl.constexpr(0)
COMPUTE_ROWS = tl.constexpr(1)
SUM_LOSSES = tl.constexpr(2)

# How many targets or partial sums a program reads at a time.
REDUCTION_BLOCK = tl.constexpr(512)


@dataclass(frozen=True)
class Loss:
    classes: int
    positions: int
    soft_target: bool
    ignore_index: int
    smoothing: float
    reduction: str
    use_int64_index: bool
    rows: int  # A tile's rows.
    chunk: int  # A tile's classes. Longer rows take an online softmax and are read twice.
    # The tile axis that holds the classes during the row reductions. With 0, a thread holds whole
    # rows: its accesses are scalar, but it needs no shuffles and no per-row arithmetic is repeated.
    axis: int

    @property
    def gradient_axis(self) -> int:
        """The class axis while `grad_logits` is stored, chosen so that the stores coalesce."""
        return 1 if self.positions == 1 else 0

    @property
    def chunks(self) -> int:
        return -(-self.classes // self.chunk)

    @property
    def has_dense_weights(self) -> bool:
        return self.soft_target or self.smoothing > 0

    @property
    def divisor_depends_on_targets(self) -> bool:
        return self.reduction == "mean" and not self.soft_target


@triton.jit
def _load_targets(
    target: tl.tensor, weight: tl.tensor, row: tl.tensor, valid: tl.tensor, G: tl.constexpr
) -> tl.tuple:
    """Each row's label, whether it is ignored, whether it counts, and its class weight or 0."""
    label = tl.load(target + row, valid, other=0)
    ignored = (label == G.ignore_index) | ~valid
    is_counted = is_in_range(label, G.classes) & ~ignored
    if weight is None:
        class_weight = is_counted.to(tl.float32)
    else:
        class_weight = tl.load(weight + label, is_counted, other=0.0).to(tl.float32)
    return cast_index(label, G.use_int64_index), ignored, is_counted, class_weight


@triton.jit
def _sum_target_weights(
    target: tl.tensor, weight: tl.tensor, rows: tl.tensor, G: tl.constexpr
) -> tl.tensor:
    """This program's partial sum of the mean's divisor."""
    sums = tl.zeros((REDUCTION_BLOCK,), tl.float32)
    for start in range(
        cast_index(tl.program_id(0), G.use_int64_index) * REDUCTION_BLOCK,
        rows,
        tl.num_programs(0) * REDUCTION_BLOCK,
    ):
        row = start + tl.arange(0, REDUCTION_BLOCK)
        _, _, _, class_weight = _load_targets(target, weight, row, row < rows, G)
        sums += class_weight
    return tl.sum(sums)


@triton.jit
def _sum_partials(partials: tl.tensor, count: tl.tensor) -> tl.tensor:
    sums = tl.zeros((REDUCTION_BLOCK,), tl.float32)
    for start in range(0, count, REDUCTION_BLOCK):
        index = start + tl.arange(0, REDUCTION_BLOCK)
        sums += tl.load(partials + index, index < count, other=0.0)
    return tl.sum(sums)


@triton.jit
def _load_chunk(
    operands: tl.tuple,
    start: tl.tensor,
    valid: tl.tensor,
    chunk: tl.tensor,
    AXIS: tl.constexpr,
    G: tl.constexpr,
) -> tl.tuple:
    """Loads one chunk of a tile's rows: class indices, offsets, mask, logits and dense weights."""
    logits, target, weight = operands
    column = cast_index(chunk, G.use_int64_index) * G.chunk + make_lane_indices(G.chunk, AXIS == 1)
    offset = start + column * G.positions
    in_bounds = valid & (column < G.classes)
    values = tl.load(make_pointers(logits, offset, AXIS == 0), in_bounds, other=float("-inf")).to(
        tl.float32
    )
    dense_weight = tl.where(column < G.classes, G.smoothing / G.classes, 0.0)
    if G.soft_target:
        probabilities = tl.load(make_pointers(target, offset, AXIS == 0), in_bounds, other=0.0).to(
            tl.float32
        )
        dense_weight += (1 - G.smoothing) * probabilities
    if weight is not None and G.has_dense_weights:
        dense_weight *= tl.load(weight + column, column < G.classes, other=0.0).to(tl.float32)
    return column, offset, in_bounds, values, dense_weight


@triton.jit
def _compute_softmax_sums(
    operands: tl.tuple, start: tl.tensor, valid: tl.tensor, G: tl.constexpr
) -> tl.tuple:
    """Per row: shift, sum(exp(logit - shift)), sum(w), sum(w * (shift - logit)); w is dense."""
    row_max = tl.full(start.shape, float("-inf"), tl.float32)
    shift = tl.zeros(start.shape, tl.float32)
    exp_sum, dense_weight_sum, weighted_sum = shift, shift, shift
    for chunk in range(G.chunks):
        _, _, in_bounds, values, dense_weight = _load_chunk(
            operands, start, valid, chunk, G.axis, G
        )
        previous_max, previous_shift = row_max, shift
        row_max = tl.maximum(row_max, tl.max(values, G.axis, keep_dims=True))
        shift = tl.where(row_max == float("-inf"), 0.0, row_max)
        if G.chunks > 1:
            exp_sum *= tl.exp(previous_max - shift)
            weighted_sum += dense_weight_sum * (shift - previous_shift)
        exp_sum += tl.sum(tl.exp(values - shift), G.axis, keep_dims=True)
        if G.has_dense_weights:
            dense_weight_sum += tl.sum(dense_weight, G.axis, keep_dims=True)
            terms = tl.where(in_bounds, dense_weight * (shift - values), 0.0)
            weighted_sum += tl.sum(terms, G.axis, keep_dims=True)
    return shift, exp_sum, dense_weight_sum, weighted_sum


@triton.jit
def _store_grad_logits(
    operands: tl.tuple,
    grad_logits: tl.tensor,
    start: tl.tensor,
    valid: tl.tensor,
    terms: tl.tuple,
    G: tl.constexpr,
) -> None:
    """Stores exp(logit - shift) * factor - dense_weight * scale - label_weight * one_hot(label)."""
    AXIS: tl.constexpr = G.gradient_axis
    TRANSPOSE: tl.constexpr = G.axis != G.gradient_axis
    start, valid = transpose_if(start, TRANSPOSE), transpose_if(valid, TRANSPOSE)
    shift, factor, scale, label, label_weight = terms
    for reverse_index in range(G.chunks):  # In reverse: the end of the row is most likely cached.
        chunk = G.chunks - 1 - reverse_index
        column, offset, in_bounds, values, dense_weight = _load_chunk(
            operands, start, valid, chunk, AXIS, G
        )
        result = tl.exp(values - transpose_if(shift, TRANSPOSE)) * transpose_if(factor, TRANSPOSE)
        if not G.soft_target:
            result -= tl.where(
                column == transpose_if(label, TRANSPOSE), transpose_if(label_weight, TRANSPOSE), 0.0
            )
        if G.has_dense_weights:
            result -= dense_weight * transpose_if(scale, TRANSPOSE)
        tl.store(make_pointers(grad_logits, offset, AXIS == 0), result, in_bounds)


@triton.jit
def _compute_tile_losses(
    operands: tl.tuple,
    grad_logits: tl.tensor,
    row: tl.tensor,
    valid: tl.tensor,
    divisor: tl.tensor,
    G: tl.constexpr,
) -> tl.tensor:
    """Returns the rows' losses, and stores `grad_logits` unless it is None."""
    logits, target, weight = operands
    start = row // G.positions * (G.classes * G.positions) + row % G.positions
    if G.soft_target:
        is_counted, label, label_weight = valid, row, tl.zeros(row.shape, tl.float32)
    else:
        label, ignored, is_counted, class_weight = _load_targets(target, weight, row, valid, G)
        label_weight = (1 - G.smoothing) * class_weight
        label_logit = tl.load(logits + (start + label * G.positions), is_counted, other=0.0).to(
            tl.float32
        )

    shift, exp_sum, dense_weight_sum, weighted_sum = _compute_softmax_sums(
        operands, start, valid, G
    )
    log_exp_sum = tl.log(exp_sum)
    losses = tl.zeros(row.shape, tl.float32)
    if not G.soft_target:
        losses += label_weight * ((shift - label_logit) + log_exp_sum)
    if G.has_dense_weights:
        losses += weighted_sum + dense_weight_sum * log_exp_sum

    if grad_logits is not None:
        scale = tl.where(is_counted, 1 / divisor, 0.0)
        label_weight *= scale
        terms = (
            shift,
            (dense_weight_sum * scale + label_weight) / exp_sum,
            scale,
            label,
            label_weight,
        )
        _store_grad_logits(operands, grad_logits, start, valid, terms, G)

    if not G.soft_target:
        # The assertion comes last: its barrier would serialize the target and logit loads.
        tl.device_assert(is_counted | ignored, "cross_entropy: a target is out of bounds")
    return tl.where(is_counted, losses, 0.0)


@triton.jit(do_not_specialize=["batch_size", "stage", "weight_programs", "row_programs"])
def forward(
    logits: tl.tensor,
    target: tl.tensor,
    weight: tl.tensor,
    loss: tl.tensor,
    grad_logits: tl.tensor,
    partials: tl.tensor,
    batch_size: tl.tensor,
    stage: tl.tensor,
    weight_programs: tl.tensor,
    row_programs: tl.tensor,
    G: tl.constexpr,
) -> None:
    """`partials` holds `weight_programs` sums of weights, then `row_programs` sums of losses.

    The stages share one kernel, so a batch size that needs more stages compiles nothing.
    """
    program = tl.program_id(0)
    rows = cast_index(batch_size, G.use_int64_index) * G.positions
    divisor = rows.to(tl.float32) if G.reduction == "mean" else tl.full((), 1, tl.float32)
    if G.divisor_depends_on_targets:
        if (stage == SUM_WEIGHTS) | (row_programs == 1):
            divisor = _sum_target_weights(target, weight, rows, G)
        else:
            divisor = _sum_partials(partials, weight_programs)

    if stage == SUM_WEIGHTS:
        tl.store(partials + program, divisor)
    elif stage == SUM_LOSSES:
        tl.store(loss, _sum_partials(partials + weight_programs, row_programs) / divisor)
    else:
        lane = make_lane_indices(G.rows, G.axis == 0)
        sums = tl.zeros(lane.shape, tl.float32)
        for tile in range(program, tl.cdiv(rows, G.rows), row_programs):
            row = cast_index(tile, G.use_int64_index) * G.rows + lane
            losses = _compute_tile_losses(
                (logits, target, weight), grad_logits, row, row < rows, divisor, G
            )
            if G.reduction == "none":
                tl.store(loss + row, losses, row < rows)
            sums += losses
        if G.reduction != "none":
            if row_programs == 1:
                tl.store(loss, tl.sum(sums) / divisor)
            else:
                tl.store(partials + weight_programs + program, tl.sum(sums))


@triton.jit(do_not_specialize=["batch_size"])
def backward(
    grad: tl.tensor,
    grad_logits: tl.tensor,
    dlogits: tl.tensor,
    batch_size: tl.tensor,
    G: tl.constexpr,
    BLOCK: tl.constexpr,
    IN_PLACE: tl.constexpr,
) -> None:
    """dlogits = grad_logits * grad. The grid is small, so in place a `grad` of 1 is cheap."""
    size = cast_index(batch_size, G.use_int64_index) * (G.classes * G.positions)
    blocks = tl.cdiv(size, BLOCK)
    if G.reduction != "none":
        factor = tl.load(grad)
        if IN_PLACE:
            blocks = tl.where(factor == 1, 0, blocks)
    for block in range(tl.program_id(0), blocks, tl.num_programs(0)):
        index = cast_index(block, G.use_int64_index) * BLOCK + tl.arange(0, BLOCK)
        if G.reduction == "none":
            row = index // (G.classes * G.positions) * G.positions + index % G.positions
            factor = tl.load(grad + row, index < size, other=0.0)
        values = tl.load(grad_logits + index, index < size, other=0.0).to(tl.float32)
        tl.store(dlogits + index, values * factor.to(tl.float32), index < size)
