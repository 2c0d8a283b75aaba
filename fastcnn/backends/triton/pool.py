"""Plans the launches of a pool."""

import dataclasses

from torch import Tensor

from ...problems import BackwardConfig, PoolProblem
from ...triton_kernels import pool as kernels
from ...triton_kernels.pool import Pool
from .. import Kernel
from .launch import Launch, ceil_div, get_block_size, needs_int64_index
from .windows import make_axes

_THREADS = 128

# The backward pass is unrolled up to these counts of taps, and of pixels per cell.
_MAX_UNROLLED_TAPS = 16
_MAX_UNROLLED_PIXELS = 9


def forward(problem: PoolProblem) -> list[Kernel]:
    pool, output, saved = _make_geometry(problem), problem.output, problem.saved

    def make_kernel(name: str, function: object, *blocks: int) -> Kernel:
        grid = (ceil_div(output.numel, blocks[0]),)
        launch = Launch(function, problem.device, grid, problem.batch_size, pool, *blocks)

        def run(x: Tensor) -> tuple[Tensor, Tensor | None]:
            y, mask = output.empty(), saved.empty() if saved else None
            launch(x, y, mask)
            return y, mask

        return Kernel(f"triton/{name}-{'x'.join(map(str, blocks))}", run)

    if _is_global(problem):
        return [
            make_kernel("global", kernels.forward_global, *tile)
            for tile in _list_global_tiles(pool)
        ]
    return [
        make_kernel("windows", kernels.forward, block) for block in _list_block_sizes(problem, pool)
    ]


def backward(problem: PoolProblem, config: BackwardConfig) -> list[Kernel]:
    pool, dinput = _make_geometry(problem), problem.input

    def make_kernel(name: str, function: object, lanes: int, block: int) -> Kernel:
        grid = (ceil_div(lanes, block),)
        launch = Launch(function, problem.device, grid, problem.batch_size, pool, block)

        def run(grad: Tensor, mask: Tensor | None) -> tuple[Tensor]:
            dx = dinput.empty()
            launch(grad, mask, dx)
            return (dx,)

        return Kernel(f"triton/{name}-{block}", run)

    is_small = (
        pool.taps <= _MAX_UNROLLED_TAPS and pool.h.stride * pool.w.stride <= _MAX_UNROLLED_PIXELS
    )
    if is_small and not _is_global(problem):
        cells = problem.batch_size * problem.channels * pool.h.cells * pool.w.cells
        blocks = _list_block_sizes(problem, pool)
        return [make_kernel("cells", kernels.backward_cells, cells, block) for block in blocks]
    block = _THREADS * 16 // problem.dtype.itemsize
    return [make_kernel("pixels", kernels.backward_pixels, dinput.numel, block)]


def _list_block_sizes(problem: PoolProblem, pool: Pool) -> list[int]:
    """Lanes per program: 16 bytes per thread where accesses are vectorized, and half of that."""
    vector = 16 // problem.dtype.itemsize
    per_thread = vector if pool.inner % vector == 0 else 4
    return [_THREADS * per_thread, _THREADS * per_thread // 2]


def _list_global_tiles(pool: Pool) -> list[tuple[int, int]]:
    """Outputs and taps per step. A lane of an average adds four taps before lanes are summed."""
    if pool.is_max:
        widths = [get_block_size(pool.taps, 1, 256)]
    else:
        limits = (1024,) if pool.inner == 1 else (16, 128)
        widths = sorted({get_block_size(ceil_div(pool.taps, 4), 1, limit) for limit in limits})
    return [(min(512, 2048 // taps), taps) for taps in widths]


def _is_global(problem: PoolProblem) -> bool:
    return problem.is_global and problem.dilation == (1, 1)


def _make_geometry(problem: PoolProblem) -> Pool:
    if _is_global(problem):  # As one row of pixels, which takes less arithmetic.
        flat_size = (1, problem.input_size[0] * problem.input_size[1])
        h, w = make_axes(
            dataclasses.replace(
                problem, input_size=flat_size, kernel_size=flat_size, stride=flat_size
            ),
            (1, 1),
        )
    else:
        h, w = make_axes(problem, problem.output_size)
    if problem.count_include_pad:  # Only what ceil_mode adds past the padding is left out.
        has_uniform_divisor = all(
            (a.output_size - 1) * a.stride + a.taps <= a.input_size + 2 * a.padding for a in (h, w)
        )
    else:
        has_uniform_divisor = not (h.exceeds_bounds or w.exceeds_bounds)
    inner = problem.channels if problem.channels_last else 1
    return Pool(
        h=h,
        w=w,
        planes=problem.channels // inner,
        inner=inner,
        is_max=problem.kind == "max",
        relu=problem.relu,
        divisor=problem.divisor or (h.taps * w.taps if has_uniform_divisor else 0),
        count_include_pad=problem.count_include_pad,
        use_int64_index=needs_int64_index(problem.input.numel, problem.output.numel),
    )
