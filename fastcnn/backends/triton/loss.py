"""Plans the launches of cross-entropy."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...problems import BackwardConfig, LossProblem
from ...triton_kernels import loss as kernels
from ...triton_kernels.loss import Loss
from .. import Kernel
from .launch import Launch, ceil_div, get_block_size, get_multiprocessor_count, needs_int64_index

_MAX_WARPS = 16

# Up to this many classes, the L1 cache keeps up with threads that each read a row of their own.
_MAX_CLASSES_PER_THREAD = 16

# Up to this many padded logits, one program is faster than three launches.
_MAX_SINGLE_PROGRAM_LOGITS = 8192

_PROGRAMS_PER_MULTIPROCESSOR = 32


class _Tile(NamedTuple):
    rows: int
    classes: int
    warps: int


def forward(problem: LossProblem) -> list[Kernel]:
    return [_make_forward_kernel(problem, *tile) for tile in _list_tiles(problem)]


def backward(problem: LossProblem, config: BackwardConfig) -> list[Kernel]:
    dinput, saved = problem.input, problem.saved
    in_place = config.frees_saved and saved == dinput
    block = 2048
    grid = (min(ceil_div(dinput.numel, block), 16 * get_multiprocessor_count(problem.device)),)
    fixed_arguments = (problem.batch_size, _make_geometry(problem, 1, 1), block, in_place)
    launch = Launch(kernels.backward, problem.device, grid, *fixed_arguments)

    def run(grad: Tensor, grad_logits: Tensor) -> tuple[Tensor, None, None]:
        dlogits = grad_logits if in_place else dinput.empty()
        launch(grad, grad_logits, dlogits)
        return dlogits, None, None

    return [Kernel("triton/scale", run)]


def _list_tiles(problem: LossProblem) -> list[_Tile]:
    # Dense class weights keep a second value per logit in registers.
    dense_weight = problem.soft_target or (problem.smoothing > 0 and problem.has_weight)
    per_thread = 16 if dense_weight else 32
    chunk = get_block_size(problem.classes, 1, 2**30)
    if problem.positions > 1:
        if chunk <= per_thread:
            rows = 128 * min(4, per_thread // chunk)
            return [_Tile(rows, chunk, 4)]
        resident = (
            [_Tile(32, chunk, chunk // per_thread)] if chunk <= _MAX_WARPS * per_thread else []
        )
        return [*resident, _Tile(128, per_thread, 4)]
    if chunk <= _MAX_CLASSES_PER_THREAD:  # The first tile takes a small batch in one step.
        return [_Tile(256, chunk, 8), _Tile(128, chunk, 4)]
    if chunk <= 128:  # Rows share warps.
        return [_Tile(4096 // chunk, chunk, _MAX_WARPS), _Tile(1024 // chunk, chunk, 4)]
    # Each warp repeats a row's scalar arithmetic, so a row gets few warps. A row that exceeds their
    # registers is processed in chunks.
    warps = ceil_div(chunk, 32 * per_thread)
    streamed = _Tile(1, 128 * per_thread, 8)
    if warps > _MAX_WARPS:
        return [_Tile(1, 256 * per_thread, _MAX_WARPS), streamed]
    return [_Tile(1, chunk, warps), _Tile(1, chunk, 2 * warps) if warps < _MAX_WARPS else streamed]


def _make_geometry(problem: LossProblem, rows: int, chunk: int) -> Loss:
    return Loss(
        classes=problem.classes,
        positions=problem.positions,
        soft_target=problem.soft_target,
        ignore_index=problem.ignore_index,
        smoothing=float(problem.smoothing),
        reduction=problem.reduction,
        use_int64_index=needs_int64_index(problem.input.numel),
        rows=rows,
        chunk=chunk,
        axis=0 if problem.positions > 1 or problem.classes <= _MAX_CLASSES_PER_THREAD else 1,
    )


def _make_forward_kernel(problem: LossProblem, tile_rows: int, chunk: int, warps: int) -> Kernel:
    loss, output, saved = _make_geometry(problem, tile_rows, chunk), problem.output, problem.saved
    rows, multiprocessor_count = (
        problem.batch_size * problem.positions,
        get_multiprocessor_count(problem.device),
    )
    tiles = ceil_div(rows, tile_rows)
    if tiles * tile_rows * chunk * loss.chunks <= _MAX_SINGLE_PROGRAM_LOGITS:
        row_programs = 1
    else:
        row_programs = ceil_div(
            tiles, ceil_div(tiles, _PROGRAMS_PER_MULTIPROCESSOR * multiprocessor_count)
        )
    weight_programs = min(ceil_div(rows, kernels.REDUCTION_BLOCK.value), 8 * multiprocessor_count)
    scratch = problem.make_spec(weight_programs + row_programs, dtype=torch.float32)

    stages = [(kernels.COMPUTE_ROWS, row_programs)]
    if row_programs > 1 and loss.divisor_depends_on_targets:
        stages.insert(0, (kernels.SUM_WEIGHTS, weight_programs))
    if row_programs > 1 and problem.reduction != "none":
        stages.append((kernels.SUM_LOSSES, 1))
    launches = [
        Launch(
            kernels.forward,
            problem.device,
            (programs,),
            *(problem.batch_size, stage.value, weight_programs, row_programs, loss),
            num_warps=warps,
            debug=True,  # Without it, the assertion on the targets compiles to nothing.
            sanitize_overflow=False,
        )
        for stage, programs in stages
    ]
    checked_on_host = problem.device.type == "cpu" and not problem.soft_target

    def run(logits: Tensor, target: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if checked_on_host:
            _check_targets(problem, target)
        result, grad_logits, partials = (
            output.empty(),
            saved.empty() if saved else None,
            scratch.empty(),
        )
        for launch in launches:
            launch(logits, target, weight, result, grad_logits, partials)
        return result, grad_logits

    return Kernel(f"triton/{tile_rows}x{chunk}-{warps}-warps", run)


def _check_targets(problem: LossProblem, target: Tensor) -> None:
    """Replaces the kernel's assertion, which the interpreter skips."""
    invalid_targets = target[
        ((target < 0) | (target >= problem.classes)) & (target != problem.ignore_index)
    ]
    if invalid_targets.numel():
        raise IndexError(f"Target {int(invalid_targets[0])} is out of bounds.")
