"""Plans the launches of a batch norm."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...problems import BackwardConfig, NormProblem
from ...triton_kernels import norm as kernels
from ...triton_kernels.channel_tiles import Norm, NormTile
from .. import Kernel, norm_plans
from .launch import (
    MEMORY_BOUND_REGISTERS,
    Launch,
    ceil_div,
    get_channel_block_size,
    get_multiprocessor_count,
    needs_int64_index,
)

# One program reads this many bytes in about the time that the extra launches would take.
_MAX_SINGLE_LAUNCH_BYTES = 192 * 1024
_REDUCTION_PARTIALS, _REDUCTION_CHANNELS = 256, 4
# Single-channel programs start quickly, so they run in several waves, which balances the load.
_PLANAR_WAVES = 4


class _Schedule(NamedTuple):
    warps: int
    row_bytes: int  # Contiguous bytes per program, where channels are interleaved.
    programs_per_multiprocessor: int
    whole_channels: bool = False  # One launch, unless that leaves multiprocessors idle.


_SCHEDULES = {"split": _Schedule(8, 128, 2), "whole": _Schedule(16, 32, 1, whole_channels=True)}


def _list_schedules(problem: NormProblem) -> dict[str, _Schedule]:
    return {
        f"triton/{name}": schedule
        for name, schedule in _SCHEDULES.items()
        if problem.statistics == "batch" or not schedule.whole_channels
    }


def _make_tile(problem: NormProblem, schedule: _Schedule, load_count: int) -> NormTile:
    """A tile in which each thread has `load_count` loads of each tensor in flight."""
    extents, itemsize = norm_plans.compute_extents(problem), problem.dtype.itemsize
    threads, interleaved = 32 * schedule.warps, extents.inner == 1
    channels = (
        get_channel_block_size(extents.channels, schedule.row_bytes // itemsize)
        if interleaved
        else 1
    )
    contiguous_size = extents.channels if interleaved else extents.inner
    lanes = min(16 // itemsize, contiguous_size & -contiguous_size)
    if lanes <= 2:  # It takes more narrow loads to keep memory busy.
        load_count *= 2
    accumulator_rows = max(threads * lanes // channels, 1)
    return NormTile(
        accumulator_rows * load_count,
        channels,
        accumulator_rows,
        1 if interleaved else 32,
        schedule.warps,
    )


def _make_pass(
    kernel: Any,
    problem: NormProblem,
    schedule: _Schedule,
    tile: NormTile,
    reduces: bool,
    *scalars: float,
) -> Callable[..., None]:
    """Returns a function that runs a pass on the kernel's tensors, in one to three launches."""
    device, (outer, channels, inner) = problem.device, norm_plans.compute_extents(problem)
    norm = Norm(
        channels,
        inner,
        problem.statistics,
        problem.activation,
        needs_int64_index(problem.input.numel),
    )
    groups, steps = ceil_div(channels, tile.channels), ceil_div(outer * inner, tile.items)
    multiprocessor_count = get_multiprocessor_count(device)
    is_small = outer * inner * tile.channels * problem.dtype.itemsize <= _MAX_SINGLE_LAUNCH_BYTES
    is_single_launch = schedule.whole_channels and (
        is_small or 4 * groups >= 3 * multiprocessor_count
    )
    programs = (
        schedule.programs_per_multiprocessor
        * multiprocessor_count
        * (_PLANAR_WAVES if inner > 1 else 1)
    )
    max_splits = 1 if is_single_launch else max(programs // groups, 1)
    splits = ceil_div(steps, ceil_div(steps, max_splits))

    def make_launch(partial_count: int, *, reduces: bool, normalizes: bool) -> Launch:
        fixed_arguments = (outer, partial_count, *scalars, norm, tile, reduces, normalizes)
        return Launch(
            kernel,
            device,
            (groups, splits),
            *fixed_arguments,
            num_warps=tile.warps,
            maxnreg=MEMORY_BOUND_REGISTERS,
        )

    if is_single_launch or not reduces:
        single_launch = make_launch(0, reduces=reduces, normalizes=True)
        return lambda *tensors: single_launch(*tensors, None)

    # A single-channel program sums its partials itself.
    has_reduction_launch = tile.partials_per_step == 1
    launch_partials = make_launch(0, reduces=True, normalizes=False)
    launch_normalize = make_launch(
        1 if has_reduction_launch else splits, reduces=False, normalizes=True
    )
    reduction_tile = replace(
        tile, channels=_REDUCTION_CHANNELS, partials_per_step=_REDUCTION_PARTIALS
    )
    launch_reduction = Launch(
        kernels.reduce_partials,
        device,
        (ceil_div(channels, _REDUCTION_CHANNELS),),
        splits,
        norm,
        reduction_tile,
    )
    partials_spec, totals_spec = (
        problem.make_spec(size, 2, channels, dtype=torch.float64) for size in (splits, 1)
    )

    def run(*tensors: Tensor | None) -> None:
        partials = totals = partials_spec.empty()
        launch_partials(*tensors, partials)
        if has_reduction_launch:
            totals = totals_spec.empty()
            launch_reduction(partials, totals)
        launch_normalize(*tensors, totals)

    return run


def forward(problem: NormProblem) -> list[Kernel]:
    output, saved, reduces = problem.output, problem.saved, problem.statistics == "batch"
    scalars = (float(problem.negative_slope), float(problem.eps), float(problem.momentum))

    def make_kernel(name: str, schedule: _Schedule) -> Kernel:
        tile = _make_tile(problem, schedule, load_count=4)
        run_pass = _make_pass(kernels.forward, problem, schedule, tile, reduces, *scalars)

        def run(*operands: Tensor | None) -> tuple[Tensor, Tensor | None]:
            y, stats = output.empty(), saved.empty() if saved else None
            run_pass(*operands, y, stats)
            return y, stats

        return Kernel(name, run)

    return [make_kernel(name, schedule) for name, schedule in _list_schedules(problem).items()]


def backward(problem: NormProblem, config: BackwardConfig) -> list[Kernel]:
    reduces = norm_plans.needs_channel_reduction(problem, config)
    # The other activations' derivatives need more registers.
    load_count = 4 if problem.activation in ("none", "relu") else 2

    def make_kernel(name: str, schedule: _Schedule) -> Kernel:
        tile = _make_tile(problem, schedule, load_count)
        run_pass = _make_pass(
            kernels.backward, problem, schedule, tile, reduces, float(problem.negative_slope)
        )
        routine = norm_plans.make_backward_routine(
            problem, config, lambda builder, *buffers: builder.call(run_pass, *buffers)
        )
        return Kernel(name, routine)

    return [make_kernel(name, schedule) for name, schedule in _list_schedules(problem).items()]
