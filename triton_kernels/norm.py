"""Batch norm fused with a residual add and an activation. z is the activation's input.

Grid axis 0 divides the channels, and axis 1 their items: see `channel_tiles`. A pass has two
stages: it REDUCES each channel to two sums, then NORMALIZES with them.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .activation import apply_activation, compute_activation_gradient, compute_gradient_from_output
from .channel_tiles import (
    Sums,
    load_float32,
    load_origin,
    locate_elements,
    store_partial,
    sum_items,
    sum_moments,
    sum_partials,
)
from .indexing import cast_index, is_below_if, make_lane_indices


class _Affine(NamedTuple):
    mean: tl.tensor
    scale: tl.tensor
    shift: tl.tensor


@triton.jit
def _get_work_range(
    outer: tl.tensor, IS_REVERSED: tl.constexpr, G: tl.constexpr, T: tl.constexpr
) -> tl.tuple:
    """This program's split, its channels, and its (first step, end step, total item count).

    A second launch sets IS_REVERSED, to start with the data that the first left in L2.
    """
    group, split = tl.program_id(0), tl.program_id(1)
    if IS_REVERSED:
        group, split = tl.num_programs(0) - 1 - group, tl.num_programs(1) - 1 - split
    count = cast_index(outer, G.use_int64_index) * G.inner
    steps = tl.cdiv(count, T.items)
    split_steps = tl.cdiv(steps, tl.num_programs(1))
    channel = cast_index(group, G.use_int64_index) * T.channels + make_lane_indices(
        T.channels, True
    )
    return (
        split,
        channel,
        (split * split_steps, tl.minimum(split * split_steps + split_steps, steps), count),
    )


@triton.jit(do_not_specialize=["partial_count"])
def reduce_partials(
    partials: tl.tensor,
    totals: tl.tensor,
    partial_count: tl.tensor,
    G: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """Sums `partial_count` partials into `totals`."""
    channel = tl.program_id(0) * T.channels + make_lane_indices(T.channels, True)
    store_partial(totals, 0, channel, sum_partials(partials, partial_count, channel, G, T), G)


@triton.jit
def _load_affine(
    weight: tl.tensor, bias: tl.tensor, channel: tl.tensor, stats: tl.tuple, G: tl.constexpr
) -> _Affine:
    """The mean, scale and shift, from `stats`: the mean and the inverse standard deviation."""
    mean, scale = stats
    if weight is not None:
        scale *= load_float32(weight, channel, channel < G.channels)
    shift = (
        tl.zeros_like(mean) if bias is None else load_float32(bias, channel, channel < G.channels)
    )
    return _Affine(mean, scale, shift)


@triton.jit
def _normalize(x: tl.tensor, affine: tl.tuple, G: tl.constexpr) -> tl.tensor:
    if G.statistics != "none":
        x = tl.fma(x - affine.mean, affine.scale, affine.shift)
    return x


@triton.jit
def _update_running_statistic(
    running: tl.tensor, new: tl.tensor, momentum: tl.tensor, offset: tl.tuple
) -> None:
    channel, valid = offset
    old = load_float32(running, channel, valid)
    tl.store(running + channel, (1 - momentum) * old + momentum * new, valid)


@triton.jit(do_not_specialize=["outer", "partial_count"])
def forward(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    y: tl.tensor,
    stats: tl.tensor,
    partials: tl.tensor,
    outer: tl.tensor,
    partial_count: tl.tensor,
    negative_slope: tl.tensor,
    eps: tl.tensor,
    momentum: tl.tensor,
    G: tl.constexpr,
    T: tl.constexpr,
    REDUCES: tl.constexpr,
    NORMALIZES: tl.constexpr,
) -> None:
    split, channel, work_range = _get_work_range(outer, not REDUCES, G, T)
    first, end, count = work_range
    if REDUCES:
        sums = sum_moments(x, channel, work_range, G, T)
    elif partials is not None:
        sums = sum_partials(partials, partial_count, channel, G, T)
    if not NORMALIZES:
        store_partial(partials, split, channel, sums, G)
    else:
        store_mask = is_below_if(channel, G.channels, split == 0)
        if G.statistics == "batch":
            sample_count = count.to(tl.float64)
            inverse_count = 1 / sample_count
            deviation = sums.first_order * inverse_count
            variance = (sums.second_order * inverse_count - deviation * deviation).to(tl.float32)
            variance = tl.where(variance < 0, 0.0, variance)
            mean = (load_origin(x, channel, G) + deviation).to(tl.float32)
            if running_mean is not None:
                unbiased = variance * (sample_count / (sample_count - 1)).to(tl.float32)
                _update_running_statistic(running_mean, mean, momentum, (channel, store_mask))
                _update_running_statistic(running_var, unbiased, momentum, (channel, store_mask))
        elif G.statistics == "running":
            mean = load_float32(running_mean, channel, channel < G.channels)
            variance = load_float32(running_var, channel, channel < G.channels)
        affine: tl.tuple = ()
        if G.statistics != "none":
            inverse_deviation = tl.rsqrt(variance + eps)
            affine = _load_affine(weight, bias, channel, (mean, inverse_deviation), G)
            if stats is not None:
                tl.store(stats + channel, mean, store_mask)
                tl.store(stats + G.channels + channel, inverse_deviation, store_mask)
                tl.store(stats + 2 * G.channels + channel, variance, store_mask)

        for step_index in range(end - first):
            item = (end - 1 - step_index) * T.items + make_lane_indices(T.items, False)
            offset, valid = locate_elements(item, channel, count, G)
            z = _normalize(load_float32(x, offset, valid), affine, G)
            if residual is not None:
                z += load_float32(residual, offset, valid)
            tl.store(y + offset, apply_activation(z, negative_slope, G), valid)


@triton.jit
def _load_gradient(
    grad: tl.tensor,
    activation_mask: tl.tensor,
    x: tl.tensor,
    offset: tl.tuple,
    affine: tl.tuple,
    negative_slope: tl.tensor,
    G: tl.constexpr,
) -> tl.tensor:
    """The gradient of z. If `activation_mask` is None, z is recomputed from the values `x`."""
    dy = load_float32(grad, *offset)
    if activation_mask is None:
        dz = compute_activation_gradient(dy, _normalize(x, affine, G), negative_slope, G)
    else:
        dz = compute_gradient_from_output(dy, load_float32(activation_mask, *offset), G)
    return dz


@triton.jit(do_not_specialize=["outer", "partial_count"])
def backward(
    grad: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    activation_mask: tl.tensor,
    stats: tl.tensor,
    dx: tl.tensor,
    dweight: tl.tensor,
    dbias: tl.tensor,
    dresidual: tl.tensor,
    partials: tl.tensor,
    outer: tl.tensor,
    partial_count: tl.tensor,
    negative_slope: tl.tensor,
    G: tl.constexpr,
    T: tl.constexpr,
    REDUCES: tl.constexpr,
    NORMALIZES: tl.constexpr,
) -> None:
    """The sums are those of dz and of dz * (x - mean)."""
    LOADS: tl.constexpr = T.items // T.accumulator_rows
    HAS_SUMS: tl.constexpr = REDUCES or partials is not None
    split, channel, work_range = _get_work_range(outer, not REDUCES, G, T)
    first, end, count = work_range
    affine: tl.tuple = ()
    if stats is not None:
        mean = load_float32(stats, channel, channel < G.channels)
        inverse_deviation = load_float32(stats + G.channels, channel, channel < G.channels)
        affine = _load_affine(weight, bias, channel, (mean, inverse_deviation), G)

    if REDUCES:
        totals = tl.full((T.accumulator_rows, T.channels), 0, tl.float32)
        products = totals
        for step in range(first, end):
            # A store would stall the loads after it, so all of a step's loads come first.
            loaded: tl.tuple = ()
            for load in tl.static_range(LOADS):
                items = (
                    step * T.items
                    + load * T.accumulator_rows
                    + make_lane_indices(T.accumulator_rows, False)
                )
                location = locate_elements(items, channel, count, G)
                values = load_float32(x, *location)
                dz = _load_gradient(
                    grad, activation_mask, values, location, affine, negative_slope, G
                )
                dz = tl.where(location.valid, dz, 0.0)
                totals += dz
                products += dz * tl.where(location.valid, values - mean, 0.0)
                # Triton 3.6 drops the field names of a tuple inside another.
                loaded += ((dz, location.offset, location.valid),)
            if dresidual is not None:
                for load in tl.static_range(LOADS):
                    dz, dz_offset, dz_valid = loaded[load]
                    tl.store(dresidual + dz_offset, dz, dz_valid)
        sums = Sums(sum_items(totals), sum_items(products))
        tl.debug_barrier()  # Other threads may read `dresidual` back.
    elif HAS_SUMS:
        sums = sum_partials(partials, partial_count, channel, G, T)

    if not NORMALIZES:
        store_partial(partials, split, channel, sums, G)
    else:
        if HAS_SUMS:
            store_mask = is_below_if(channel, G.channels, split == 0)
            bias_gradient, weight_gradient = (
                sums.first_order.to(tl.float32),
                sums.second_order.to(tl.float32) * inverse_deviation,
            )
            if dweight is not None:
                tl.store(dweight + channel, weight_gradient, store_mask)
            if dbias is not None:
                tl.store(dbias + channel, bias_gradient, store_mask)
            mean_gradient = bias_gradient / count.to(tl.float32)
            deviation_factor = weight_gradient * inverse_deviation / count.to(tl.float32)
        if dx is not None or (dresidual is not None and not HAS_SUMS):
            for step_index in range(end - first):
                item = (end - 1 - step_index) * T.items + make_lane_indices(T.items, False)
                offset, valid = locate_elements(item, channel, count, G)
                inputs = None if x is None else load_float32(x, offset, valid)
                if HAS_SUMS and dresidual is not None:  # Avoids reloading `activation_mask`.
                    gradient = load_float32(dresidual, offset, valid)
                else:
                    gradient = _load_gradient(
                        grad, activation_mask, inputs, (offset, valid), affine, negative_slope, G
                    )
                    if dresidual is not None:
                        tl.store(dresidual + offset, gradient, valid)
                if dx is not None:
                    if G.statistics == "batch":
                        gradient -= mean_gradient + (inputs - mean) * deviation_factor
                    if G.statistics != "none":
                        gradient *= affine.scale
                    tl.store(dx + offset, gradient, valid)
