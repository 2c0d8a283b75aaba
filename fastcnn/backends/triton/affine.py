"""Plans the launches that group norm, layer norm and `scale` share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...problems import BackwardConfig, Pair
from ...problems.affine import SeparableAffineProblem
from ...triton_kernels import affine as kernels
from ...triton_kernels.affine import Affine
from ...triton_kernels.channel_tiles import NormTile
from .. import Kernel, norm_plans
from .launch import (
    MEMORY_BOUND_REGISTERS,
    Launch,
    ceil_div,
    get_block_size,
    get_channel_block_size,
    get_multiprocessor_count,
    needs_int64_index,
)

WARPS = 4
_ROW_BYTES = 128  # Contiguous bytes per program, where channels are interleaved.
_LOADS_PER_STEP = 2  # Of each tensor, per thread.
_PROGRAMS_PER_MULTIPROCESSOR = 16
_MAX_STEPS_PER_SPLIT = 256  # It bounds the length of a float32 sum.
_REDUCTION_TILE = NormTile(1, 8, 1, 64, WARPS)
_PER_CHANNEL = (0, 1)


class AffineLauncher:
    """Makes launches whose programs each take some channels and some pixels of one image.

    The strides are the weight's and the bias's, from image to image and from channel to channel.
    """

    def __init__(
        self,
        problem: SeparableAffineProblem,
        statistics: str,
        statistics_per_image: int,
        weight_strides: Pair = _PER_CHANNEL,
        bias_strides: Pair = _PER_CHANNEL,
    ) -> None:
        channels, pixels = problem.channels, problem.pixels
        if not (weight_strides[1] or bias_strides[1]):
            channels, pixels = 1, channels * pixels
        self.problem = problem
        self.geometry = Affine(
            channels,
            1 if problem.channels_last and channels > 1 else pixels,
            statistics,
            problem.activation,
            needs_int64_index(2 * problem.input.numel),  # `stats` may be twice as large.
            pixels,
            statistics_per_image,
            *weight_strides,
            *bias_strides,
        )
        self.tile = self._make_tile()
        program_count = problem.batch_size * ceil_div(channels, self.tile.channels)
        steps = ceil_div(pixels, self.tile.items)
        capacity = _PROGRAMS_PER_MULTIPROCESSOR * get_multiprocessor_count(problem.device)
        split_steps = min(ceil_div(steps, ceil_div(capacity, program_count)), _MAX_STEPS_PER_SPLIT)
        self.split_count = min(ceil_div(steps, split_steps), 2**16 - 1)
        self._grid = program_count, self.split_count
        self.partials = problem.make_spec(
            problem.batch_size * self.split_count, 2, channels, dtype=torch.float64
        )

    def count_elements_per_load(self) -> int:
        """The elements that all threads of a program read with one instruction each."""
        geometry = self.geometry
        contiguous_size = geometry.channels if geometry.inner == 1 else geometry.inner
        lanes = min(16 // self.problem.dtype.itemsize, contiguous_size & -contiguous_size)
        return 32 * WARPS * max(lanes, 2)

    def _make_tile(self) -> NormTile:
        geometry, size = self.geometry, self.count_elements_per_load()
        if geometry.inner == 1:
            row_size = _ROW_BYTES // self.problem.dtype.itemsize
            channels = get_channel_block_size(geometry.channels, row_size)
        else:  # Small planes share a program.
            plane_count = size // get_block_size(geometry.pixels, 1, size)
            channels = get_block_size(geometry.channels, 1, plane_count)
        rows = get_block_size(geometry.pixels, 1, size // channels)
        items = get_block_size(geometry.pixels, 1, rows * _LOADS_PER_STEP)
        return NormTile(items, channels, rows, 1, WARPS)

    def make_launch(
        self, kernel: Any, grid: tuple[int, ...], tile: NormTile, *scalars: float, **flags: bool
    ) -> Launch:
        arguments = *scalars, self.geometry, tile, *flags.values()
        options = {"num_warps": tile.warps, "maxnreg": MEMORY_BOUND_REGISTERS}
        return Launch(kernel, self.problem.device, grid, *arguments, **options)

    def get_scalars(self) -> tuple[int, float]:
        return self.problem.batch_size, float(self.problem.negative_slope)

    def make_pass(self, kernel: Any, *scalars: float) -> Launch:
        return self.make_launch(kernel, self._grid, self.tile, *scalars)

    def make_parameter_reduction(self, strides: Pair) -> Launch:
        """Its tensors are the partials, then the gradients of a weight and a bias of `strides`."""
        is_per_image, is_per_channel = map(bool, strides)
        row_count = self.problem.batch_size if is_per_image else 1
        tiles = ceil_div(self.geometry.channels, _REDUCTION_TILE.channels) if is_per_channel else 1
        partial_count = self.partials.shape[0] // row_count
        return self.make_launch(
            kernels.reduce_to_parameters,
            (row_count * tiles,),
            _REDUCTION_TILE,
            partial_count,
            sums_channels=not is_per_channel,
        )


def list_backward_kernels(
    problem: SeparableAffineProblem, config: BackwardConfig, run: Callable[..., None]
) -> list[Kernel]:
    """`run` takes the backward kernel's arguments, then the four gradients to write or None."""
    routine = norm_plans.make_backward_routine(
        problem, config, lambda builder, *buffers: builder.call(run, *buffers)
    )
    return [Kernel(f"triton/{problem.op_name}", routine)]


def is_any_present(*tensors: Tensor | None) -> bool:
    return any(tensor is not None for tensor in tensors)
