"""Plans the launches of a convolution's three implicit GEMMs."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...problems import BackwardConfig, ConvProblem, TensorSpec
from ...triton_kernels import conv as kernels
from ...triton_kernels import depthwise
from ...triton_kernels.conv_tiles import Conv, Layout
from ...triton_kernels.linear import ReductionTile, Tile, splitk_epilogue
from .. import Kernel
from . import tiles
from .launch import (
    MEMORY_BOUND_REGISTERS,
    Launch,
    ceil_div,
    get_block_size,
    get_multiprocessor_count,
    needs_int64_index,
)
from .windows import make_axes

# Split-K aims at this many programs per multiprocessor.
_PROGRAMS_PER_MULTIPROCESSOR = 4
_MIN_STEPS_PER_SPLIT = 2

# From this weight size on, repacking for vectorized loads saves more than its launch costs.
_MIN_NUMEL_TO_REPACK = 4096

# The depthwise kernels unroll a row of taps.
_MAX_DEPTHWISE_WIDTH = 9

Gradients = tuple[Tensor | None, Tensor | None]


def forward(problem: ConvProblem) -> list[Kernel]:
    return list_forward_kernels(problem, problem.output)


def backward(problem: ConvProblem, config: BackwardConfig) -> list[Kernel]:
    return list_backward_kernels(problem, config, problem.input, problem.weight)


def list_forward_kernels(problem: ConvProblem, output: TensorSpec) -> list[Kernel]:
    """The forward kernels. `output` may be another view of the memory of `problem.output`."""
    conv = _make_geometry(problem, problem.output)
    vectorized = _is_vectorized(conv.x, conv.in_channels)
    gemm = tiles.GemmParams(problem, conv.out_channels, False, vectorized, conv.use_int64_index)
    return [
        _make_kernel(conv, _format_tile(tile), _make_forward(problem, conv, tile, output))
        for tile in _list_pixel_tiles(conv, gemm, conv.in_channels)
    ]


def list_backward_kernels(
    problem: ConvProblem, config: BackwardConfig, dinput: TensorSpec, dweight: TensorSpec
) -> list[Kernel]:
    """The backward kernels. If both gradients are required, each uses its first tile."""
    conv = _make_geometry(problem, config.grad)
    has_activation_mask = problem.epilogue != "none"
    needs_input, needs_weight, needs_bias = config.output_mask
    vectorized = _is_vectorized(conv.grad, conv.out_channels) and conv.grad == conv.y
    gemm = tiles.GemmParams(
        problem, conv.in_channels, has_activation_mask, vectorized, conv.use_int64_index
    )
    input_tiles = _list_pixel_tiles(conv, gemm, conv.out_channels)
    vectorized = vectorized and _is_vectorized(conv.x, conv.in_channels)
    gemm = tiles.GemmParams(
        problem, conv.out_channels, has_activation_mask, vectorized, conv.use_int64_index
    )
    if conv.depthwise:
        weight_tiles = tiles.list_depthwise_weight_tiles(gemm)
    else:
        weight_tiles = tiles.list_weight_tiles(gemm, conv.im2col_size)
    results = (dweight if needs_weight else None, problem.bias if needs_bias else None)

    def make_kernel(input_tile: Tile | None, weight_tile: Tile | None) -> Kernel:
        run_input_gradient = input_tile and _make_input_gradient(problem, conv, input_tile, dinput)
        run_weight_gradient = weight_tile and _make_weight_gradient(
            problem, conv, weight_tile, *results
        )

        def run(
            grad: Tensor, x: Tensor, weight: Tensor, activation_mask: Tensor | None
        ) -> tuple[Any, ...]:
            dx = run_input_gradient(grad, activation_mask, weight) if run_input_gradient else None
            return (
                (dx, *run_weight_gradient(grad, activation_mask, x))
                if run_weight_gradient
                else (dx, None, None)
            )

        name = "+".join(_format_tile(tile) for tile in (input_tile, weight_tile) if tile)
        return _make_kernel(conv, name, run)

    if not needs_input:
        return [make_kernel(None, tile) for tile in weight_tiles]
    if not (needs_weight or needs_bias):
        return [make_kernel(tile, None) for tile in input_tiles]
    return [make_kernel(input_tiles[0], weight_tiles[0])]


def _list_pixel_tiles(conv: Conv, gemm: tiles.GemmParams, channel_count: int) -> list[Tile]:
    if conv.depthwise:
        return tiles.list_depthwise_pixel_tiles(gemm)
    return tiles.list_pixel_tiles(gemm, conv.taps, channel_count)


def _make_kernel(conv: Conv, name: str, run: Callable[..., tuple[Any, ...]]) -> Kernel:
    if conv.depthwise:
        return Kernel(f"triton/depthwise-{name}", run)
    # A tile never spans two groups, so with few channels per group most of its lanes are idle.
    return Kernel(
        f"triton/{name}", run, is_faster_than_aten=conv.groups == 1 or conv.out_channels >= 8
    )


def _format_tile(tile: Tile) -> str:
    shape = f"{tile.block_m}x{tile.block_n}x{tile.block_k}x{tile.stages}"
    return f"{shape}-split" if tile.split_k else shape


def _make_layout(spec: TensorSpec, planar: bool | None = None) -> Layout:
    _, channels, height, width = spec.shape
    _, channel, row, column = spec.strides
    pixel = column if width > 1 else row if height > 1 else 0
    if planar is None:
        # Below 8 channels no load is vectorized, and one pixel per thread needs the least
        # arithmetic.
        planar = pixel == 1 or (pixel > 0 and channels < 8)
    return Layout(channels * height * width, channel if channels > 1 else 0, pixel, planar)


def _is_vectorized(layout: Layout, channel_count: int) -> bool:
    return not layout.planar and channel_count % 4 == 0


def _make_geometry(problem: ConvProblem, grad: TensorSpec) -> Conv:
    pool = 2 if problem.has_pool else 1
    height, width = problem.conv_size
    h, w = make_axes(problem, (height // pool * pool, width // pool * pool))
    cells = problem.batch_size * h.cells * w.cells
    is_depthwise = 1 < problem.groups == problem.in_channels == problem.out_channels
    is_depthwise = is_depthwise and w.taps <= _MAX_DEPTHWISE_WIDTH
    groups = 1 if is_depthwise else problem.groups
    return Conv(
        h=h,
        w=w,
        groups=groups,
        in_channels=problem.in_channels // groups,
        out_channels=problem.out_channels // groups,
        epilogue=problem.epilogue,
        pool=pool,
        precision="tf32" if problem.tf32 else "ieee",
        use_int64_index=needs_int64_index(
            problem.input.numel, problem.weight.numel, grad.numel * pool**2, cells
        ),
        x=_make_layout(problem.input),
        weight=_make_layout(problem.weight, planar=False),
        y=_make_layout(problem.output),
        grad=_make_layout(grad),
        depthwise=is_depthwise,
    )


def _choose_weight_layout(
    problem: ConvProblem, conv: Conv, reduces_out_channels: bool
) -> tuple[Conv, TensorSpec | None]:
    """Where it is faster, a weight layout in which the channels along K are contiguous.

    Without repacking, every tile would gather such a weight element by element.
    """
    weight = problem.weight
    if conv.taps == 1 or (weight.numel < _MIN_NUMEL_TO_REPACK and not conv.depthwise):
        return conv, None
    filters, (_, width) = problem.out_channels, problem.kernel_size
    if conv.depthwise:
        if not _is_vectorized(conv.grad if reduces_out_channels else conv.x, filters):
            return conv, None
        layout = Layout(1, 1, filters, planar=True)
    elif reduces_out_channels and _is_vectorized(conv.grad, conv.out_channels):
        layout = Layout(1, conv.taps * filters, filters, planar=True)
    elif (
        not reduces_out_channels
        and _is_vectorized(conv.x, conv.in_channels)
        and conv.weight.channel_stride != 1
    ):
        layout = Layout(conv.im2col_size, 1, conv.in_channels, planar=False)
    else:
        return conv, None
    strides = (
        layout.outer_stride,
        layout.channel_stride,
        width * layout.pixel_stride,
        layout.pixel_stride,
    )
    return dataclasses.replace(conv, weight=layout), weight._replace(strides=strides)


def _make_launch(
    kernel: Any,
    problem: ConvProblem,
    grid: tuple[int, int],
    conv: Conv,
    tile: Tile,
    *extra_arguments: int,
) -> Launch:
    options = {"num_warps": tile.warps, "num_stages": tile.stages}
    if conv.depthwise and not tile.split_k:
        options["maxnreg"] = MEMORY_BOUND_REGISTERS
    return Launch(
        kernel, problem.device, grid, problem.batch_size, conv, tile, *extra_arguments, **options
    )


def _count_splits(problem: ConvProblem, tile: Tile, programs: int, k: int) -> int:
    """The number of splits of `k` that fills the GPU."""
    if not tile.split_k:
        return 1
    steps = ceil_div(k, tile.block_k)
    target_programs = _PROGRAMS_PER_MULTIPROCESSOR * get_multiprocessor_count(problem.device)
    steps_per_split = max(
        _MIN_STEPS_PER_SPLIT, ceil_div(steps, max(1, target_programs // programs))
    )
    return ceil_div(steps, steps_per_split)


def _make_splitk_epilogue(
    problem: ConvProblem, conv: Conv, splits: int, result: TensorSpec, relu: bool
) -> tuple[TensorSpec, Callable[[Tensor, Tensor | None], Tensor]]:
    """The spec of a split-K GEMM's partial sums, and a function that reduces them with a bias."""
    block = ReductionTile(16, 128, conv.use_int64_index)
    fixed_arguments = (problem.batch_size, splits, result.numel // problem.batch_size, relu, block)
    grid = (ceil_div(result.numel, block.elements),)
    launch_reduction = Launch(splitk_epilogue, problem.device, grid, *fixed_arguments)

    def reduce_partials(partials: Tensor, bias: Tensor | None) -> Tensor:
        output = result.empty()
        launch_reduction(partials, bias, output)
        return output

    return problem.make_spec(splits, result.numel, dtype=torch.float32), reduce_partials


def _make_forward(
    problem: ConvProblem, conv: Conv, tile: Tile, output: TensorSpec
) -> Callable[..., tuple[Tensor, Tensor | None]]:
    conv, packed_weight = _choose_weight_layout(problem, conv, reduces_out_channels=False)
    programs = ceil_div(problem.batch_size * conv.h.output_size * conv.w.output_size, tile.block_m)
    programs *= conv.groups * ceil_div(conv.out_channels, tile.block_n)
    splits = _count_splits(problem, tile, programs, conv.im2col_size)
    kernel = depthwise.forward if conv.depthwise else kernels.forward
    launch_gemm = _make_launch(kernel, problem, (programs, splits), conv, tile)
    partials, reduce_partials = _make_splitk_epilogue(
        problem, conv, splits, output, problem.epilogue == "relu"
    )
    gemm_output, saved = partials if tile.split_k else output, problem.saved

    def run(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
        y, mask = gemm_output.empty(), saved.empty() if saved else None
        launch_gemm(x, packed_weight.to_layout(weight) if packed_weight else weight, bias, y, mask)
        return reduce_partials(y, bias) if tile.split_k else y, mask

    return run


def _make_input_gradient(
    problem: ConvProblem, conv: Conv, tile: Tile, dinput: TensorSpec
) -> Callable[..., Tensor]:
    conv, packed_weight = _choose_weight_layout(problem, conv, reduces_out_channels=True)
    programs = ceil_div(problem.batch_size * conv.h.cells * conv.w.cells, tile.block_m)
    programs *= (
        conv.h.stride * conv.w.stride * conv.groups * ceil_div(conv.in_channels, tile.block_n)
    )
    splits = _count_splits(problem, tile, programs, conv.taps * conv.out_channels)
    kernel = depthwise.input_gradient if conv.depthwise else kernels.input_gradient
    launch_gemm = _make_launch(kernel, problem, (programs, splits), conv, tile)
    partials, reduce_partials = _make_splitk_epilogue(problem, conv, splits, dinput, relu=False)
    gemm_output = partials if tile.split_k else dinput

    def run(grad: Tensor, activation_mask: Tensor | None, weight: Tensor) -> Tensor:
        dx = gemm_output.empty()
        launch_gemm(
            grad, activation_mask, packed_weight.to_layout(weight) if packed_weight else weight, dx
        )
        return reduce_partials(dx, None) if tile.split_k else dx

    return run


def _make_weight_gradient(
    problem: ConvProblem,
    conv: Conv,
    tile: Tile,
    weights: TensorSpec | None,
    biases: TensorSpec | None,
) -> Callable[..., Gradients]:
    if conv.depthwise:
        kernel, m_tile_count = (
            depthwise.weight_gradient,
            conv.taps // tile.block_m if weights else 1,
        )
    else:
        kernel = kernels.weight_gradient
        m_tile_count = (ceil_div(conv.im2col_size, tile.block_m) if weights else 0) + (
            1 if biases else 0
        )
    programs = m_tile_count * conv.groups * ceil_div(conv.out_channels, tile.block_n)
    splits = _count_splits(
        problem, tile, programs, problem.batch_size * conv.h.output_size * conv.w.output_size
    )
    size = sum(spec.numel for spec in (weights, biases) if spec)
    launch_gemm = _make_launch(kernel, problem, (programs, splits), conv, tile, size)
    if conv.depthwise:  # The partial sums have the layout of one group per channel.
        conv = dataclasses.replace(conv, groups=conv.out_channels, in_channels=1, out_channels=1)

    scratch = problem.make_spec(splits, size, dtype=torch.float32)
    # A small weight has many splits. The tile suits the maximum split count over all batch sizes.
    splits_per_step = get_block_size(_count_splits(problem, tile, programs, 2**40), 1, 256)
    block = ReductionTile(splits_per_step, min(512, 2048 // splits_per_step), conv.use_int64_index)
    grid = (ceil_div(size, block.elements),)
    launch_reduction = Launch(
        kernels.reduce_weight_gradient, problem.device, grid, splits, conv, block, size
    )

    def run(grad: Tensor, activation_mask: Tensor | None, x: Tensor) -> Gradients:
        dweight = weights.empty() if weights else None
        dbias = biases.empty() if biases else None
        if tile.split_k:
            partials = scratch.empty()
            launch_gemm(
                grad,
                activation_mask,
                x,
                partials if weights else None,
                partials if biases else None,
            )
            launch_reduction(partials, dweight, dbias)
        else:
            launch_gemm(grad, activation_mask, x, dweight, dbias)
        return dweight, dbias

    return run
