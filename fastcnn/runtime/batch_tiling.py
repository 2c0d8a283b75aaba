"""Runs CPU inference depth-first where a batch's tensors outgrow the L2 cache.

Each thread takes a tile of the batch through several kernels: see `BatchTiledKernel` in csrc/cpu.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .. import backends
from ..backends import cpu
from ..executor import Buffer, ProgramBuilder
from ..executor.instructions import Launch
from ..problems import Problem, TensorSpec
from .step import Step

_L2_FRACTION = 0.6  # For one kernel's input and output.
# Each tile reads and packs the weights again, which costs as much as this many bytes of images.
_WEIGHT_COST_FACTOR = 4
_CONSTANT_WEIGHT_COST_FACTOR = 2  # These are only read.
_MIN_THREAD_UTILIZATION = 0.85
_MAX_CANDIDATE_COUNT = 256


class _Footprint(NamedTuple):
    operand_strides: list[int]  # Bytes per image of each operand. 0 if all images share it.
    image_bytes: int  # Of the operands and the output.
    weight_cost: int  # In bytes of images.


@functools.lru_cache(maxsize=256)
def _measure_footprint(problem: Problem) -> _Footprint:
    single = dataclasses.replace(problem, batch_size=1)
    pairs = list(zip(single.operands, problem.operands, strict=True))
    strides = [one.nbytes if one and one != whole else 0 for one, whole in pairs]
    weight_bytes = sum(one.nbytes for one, whole in pairs if one and one == whole)
    factor = _CONSTANT_WEIGHT_COST_FACTOR if problem.has_constant_weights else _WEIGHT_COST_FACTOR
    return _Footprint(strides, sum(strides) + single.output.nbytes, weight_bytes * factor)


def _select_tile_size(footprints: Sequence[_Footprint], batch_size: int) -> int | None:
    """Returns the images that a thread should take through these kernels at once, if any pays."""
    threads, vector_width = torch.get_num_threads(), cpu.get_vector_width()
    capacity = int(cpu.get_l2_bytes() * _L2_FRACTION)
    max_size = min(max(capacity // max(f.image_bytes for f in footprints), 1), batch_size - 1)
    min_size = max(f.weight_cost / f.image_bytes for f in footprints)

    def estimate_utilization(size: int) -> float:
        return batch_size / (math.ceil(batch_size / size / threads) * size * threads)

    def rank_size(size: int) -> tuple[float, ...]:
        # The batch-vectorized kernels have an image in each lane.
        return size % vector_width == 0, round(estimate_utilization(size), 1), size

    # Thousands of rows of a linear layer fit in the cache, so only a sample of sizes is ranked.
    spacing = math.ceil(max_size / _MAX_CANDIDATE_COUNT)
    spacing = 1 if spacing == 1 else math.ceil(spacing / vector_width) * vector_width
    sizes = range(max(math.ceil(min_size / spacing), 1) * spacing, max_size + 1, spacing)
    balanced = (size for size in sizes if estimate_utilization(size) >= _MIN_THREAD_UTILIZATION)
    return max(balanced, key=rank_size, default=None)


def _is_tileable(step: Step, value_specs: Mapping[int, TensorSpec | None]) -> bool:
    problem = step.plan.problem
    if problem.training or problem.batch_size == 1 or not step.plan.forward.is_batch_separable:
        return False
    pairs = zip(step.operands, problem.operands, strict=True)
    sources = ((value_specs[value], spec) for value, spec in pairs if value is not None and spec)
    return all(source and source.is_viewable_as(spec) for source, spec in sources)


def group_steps(
    steps: Sequence[Step], value_specs: Mapping[int, TensorSpec | None]
) -> Iterator[tuple[Sequence[Step], int | None]]:
    """Yields consecutive groups of steps, each with its tile size or None if it is not tiled."""
    footprints = {
        index: _measure_footprint(step.plan.problem)
        for index, step in enumerate(steps)
        if len(steps) > 1 and _is_tileable(step, value_specs)
    }
    start = 0
    while start < len(steps):
        stop, tile_size, batch_size = start + 1, None, steps[start].plan.problem.batch_size
        while start in footprints and stop in footprints:
            step, outputs = steps[stop], {earlier.output for earlier in steps[start:stop]}
            pairs = zip(step.operands, footprints[stop].operand_strides, strict=True)
            # An operand that all images share must be complete before the first tile starts.
            if step.plan.problem.batch_size != batch_size or any(
                value in outputs and not stride for value, stride in pairs
            ):
                break
            size = _select_tile_size([footprints[i] for i in range(start, stop + 1)], batch_size)
            if size is None:
                break
            stop, tile_size = stop + 1, size
        yield steps[start:stop], tile_size
        start = stop


def emit_tiled(
    builder: ProgramBuilder,
    steps: Sequence[Step],
    tile_size: int,
    buffers: dict[int, Buffer],
    exports: set[int | None],
) -> None:
    """Emits the steps as one launch. Adds to `buffers` the outputs that `exports` lists."""
    batch_size = steps[0].plan.problem.batch_size
    step_strides = [_measure_footprint(step.plan.problem).operand_strides for step in steps]
    # The launch's operands, each a value and its bytes per image.
    operands = {
        (value, stride): buffers[value]
        for step, strides in zip(steps, step_strides, strict=True)
        for value, stride in zip(step.operands, strides, strict=True)
        if value in buffers
    }
    for step in steps:
        if step.output in exports:
            problem = step.plan.problem
            buffers[step.output] = builder.allocate(problem.output, problem.slack_bytes)
            operands[step.output, problem.output.nbytes // batch_size] = buffers[step.output]

    def build_launches(image_count: int) -> tuple[list[Launch], int]:
        inner = ProgramBuilder(builder.device)
        tiles: dict[Any, Any] = {
            key: inner.add_input(buffer.spec, buffer.constant) for key, buffer in operands.items()
        }
        for step, strides in zip(steps, step_strides, strict=True):
            problem = dataclasses.replace(step.plan.problem, batch_size=image_count)
            arguments = tuple(tiles.get(key) for key in zip(step.operands, strides, strict=True))
            kernel = backends.list_kernels("cpu", problem)[0]
            output = inner.run(kernel.run, arguments, problem.results)[0]
            key = step.output, problem.output.nbytes // image_count
            output.base = tiles.get(key)
            tiles[key] = output
        return inner.build_launches()

    launches, scratch_bytes = build_launches(tile_size)
    remainder = batch_size % tile_size
    last_launches, last_bytes = build_launches(remainder) if remainder else (launches, 0)
    kernel = cpu.load_extension().make_batch_tiled_kernel(
        launches,
        last_launches,
        [stride * tile_size for _, stride in operands],
        math.ceil(batch_size / tile_size),
        max(scratch_bytes, last_bytes),
    )
    builder.launch(kernel, *operands.values())
