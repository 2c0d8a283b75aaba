"""Batch norm, fused with a residual add and an activation."""

from typing import Any, NamedTuple

import torch

from ...executor import Buffer, Buffers, ProgramBuilder, Routine
from ...problems import BackwardConfig, NormProblem, TensorSpec
from .. import Kernel, norm_plans
from . import load_extension, make_struct
from .launch import make_native_kernel, make_workspace_spec
from .moments import request_moments

# The kernels index channels, and the pixels of one image, in 32 bits.
_MAX_EXTENT = 2**30


class _Schedule(NamedTuple):
    threads: int
    row_bytes: int
    blocks_per_multiprocessor: int
    whole_channels: bool = False


_SCHEDULES = {
    "resident": _Schedule(256, 128, 2),  # One wave of blocks.
    "whole": _Schedule(512, 32, 1, whole_channels=True),
    "waves": _Schedule(256, 512, 8),  # For channel counts that fill one wave badly.
}


def _list_shapes(problem: NormProblem) -> dict[str, Any]:
    """Returns the native `NormShape` of each applicable schedule, by kernel name."""
    extents = norm_plans.compute_extents(problem)
    if max(extents.channels, extents.inner) > _MAX_EXTENT:
        return {}
    return {
        f"cuda/{name}": make_struct(
            "NormShape",
            dtype=problem.dtype,
            is_mixed_precision=problem.is_mixed_precision,
            **extents._asdict(),
            statistics=getattr(load_extension().Statistics, problem.statistics),
            activation=getattr(load_extension().Activation, problem.activation),
            negative_slope=problem.negative_slope,
            eps=problem.eps,
            momentum=problem.momentum,
            schedule=make_struct("NormSchedule", **schedule._asdict()),
        )
        for name, schedule in _SCHEDULES.items()
        if problem.statistics == "batch" or not schedule.whole_channels
    }


def _make_partials_spec(problem: NormProblem, shape: Any, reduces: bool) -> TensorSpec | None:
    size = (
        load_extension().get_norm_workspace_doubles(problem.device.index or 0, shape)
        if reduces
        else 0
    )
    return make_workspace_spec(problem, size, torch.float64)


def forward(problem: NormProblem) -> list[Kernel]:
    def make_kernel(name: str, shape: Any) -> Kernel:
        workspace = _make_partials_spec(problem, shape, problem.statistics == "batch")

        def emit(builder: ProgramBuilder, x: Buffer, *others: Buffer | None) -> Buffers:
            # Without a workspace the norm takes one launch, and moments would add another.
            moments = request_moments(x) if workspace else None
            moments_per_channel = moments.spec.shape[0] if moments else 0
            native_kernel = make_native_kernel("norm_forward", problem, shape, moments_per_channel)
            results = tuple(map(builder.allocate, problem.results))
            builder.launch(
                native_kernel, moments, x, *others, *results, builder.allocate(workspace)
            )
            return results

        return Kernel(name, Routine(problem.device, emit))

    return [make_kernel(name, shape) for name, shape in _list_shapes(problem).items()]


def backward(problem: NormProblem, config: BackwardConfig) -> list[Kernel]:
    def make_kernel(name: str, shape: Any) -> Kernel:
        native_kernel = make_native_kernel("norm_backward", problem, shape)
        workspace = _make_partials_spec(
            problem, shape, norm_plans.needs_channel_reduction(problem, config)
        )

        def emit_launch(builder: ProgramBuilder, *buffers: Buffer | None) -> None:
            builder.launch(native_kernel, *buffers, builder.allocate(workspace))

        return Kernel(name, norm_plans.make_backward_routine(problem, config, emit_launch))

    return [make_kernel(name, shape) for name, shape in _list_shapes(problem).items()]
