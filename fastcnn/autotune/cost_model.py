"""Estimates times without running anything: launch latencies plus a roofline.

The rates are rough fractions of the peak rates of an H100's multiprocessor, not measurements.
Kernels are selected by the ratios between them, which differ less among GPUs than the rates do.
"""

import math
from typing import NamedTuple

import torch

from ..backends import Kernel, gpu
from ..problems import (
    BackwardConfig,
    ConvProblem,
    ConvTransposeProblem,
    LinearProblem,
    Problem,
    TensorSpec,
)
from ..timing import Timing


class _FlopRates(NamedTuple):
    """Per multiprocessor and microsecond."""

    float32: float
    tf32: float
    half: float


_LIBRARY_FLOP_RATES = _FlopRates(3e5, 1.8e6, 3.6e6)  # cuDNN and cuBLAS.
_OWN_FLOP_RATES = _FlopRates(1.5e5, 4e5, 4e5)
# A 32x32x16 step on float16 or bfloat16 tiles reads 2 KiB of shared memory, at 128 bytes a cycle.
# That bounds the rate at 3.5e6, and this is under a third of it.
_HALF_TILE_FLOP_RATES = _OWN_FLOP_RATES._replace(half=1e6)
# Each block of the direct conv copies all its weights first. Past this many, that copy dominates.
_MAX_HALF_TILE_WEIGHTS = 64 * 64 * 3 * 3
_BYTE_RATE = 22_000

# Microseconds for one launch.
_OWN_LAUNCH = Timing(device=3, host=7)
_ATEN_LAUNCH = Timing(device=2.5, host=7)
_LIBRARY_LAUNCH = Timing(device=7, host=18)
_AUTOGRAD_FUNCTION = Timing(device=0, host=25)  # Beyond a C++ autograd node.


def _add_timings(*timings: Timing) -> Timing:
    return Timing(*map(sum, zip(*timings, strict=True)))


def _count_bytes(*specs: TensorSpec | None) -> int:
    return sum(spec.numel * spec.dtype.itemsize for spec in specs if spec is not None)


def _estimate_roofline(
    problem: Problem, byte_count: float, flops: float = 0, rates: _FlopRates = _OWN_FLOP_RATES
) -> float:
    properties = gpu.get_properties(problem.device)
    if properties.capability < (8, 0):  # Only the libraries use Turing's tensor cores, for float16.
        is_fast = rates is _LIBRARY_FLOP_RATES and problem.dtype == torch.float16
        rate = rates.tf32 if is_fast else rates.float32
    elif problem.dtype != torch.float32:
        rate = rates.half
    else:
        rate = rates.tf32 if getattr(problem, "tf32", False) else rates.float32
    return max(byte_count / _BYTE_RATE, flops / rate) / properties.multiprocessors


def _estimate_launches(
    problem: Problem,
    launch: Timing,
    count: int,
    byte_count: float,
    flops: float = 0,
    rates: _FlopRates = _OWN_FLOP_RATES,
) -> Timing:
    busy = _estimate_roofline(problem, byte_count, flops, rates)
    return Timing(count * launch.device + busy, count * launch.host)


def _get_gemm_problem(problem: Problem) -> ConvProblem | LinearProblem | None:
    if isinstance(problem, ConvTransposeProblem):
        return problem.make_adjoint_conv()
    return problem if isinstance(problem, ConvProblem | LinearProblem) else None


def _count_flops(problem: ConvProblem | LinearProblem, min_channels: int = 1) -> int:
    """Of the forward pass or of one gradient, with tiles at least `min_channels` wide."""
    outputs, inputs, *window = problem.weight.shape
    rows = problem.batch_size * math.prod(getattr(problem, "conv_size", ()))
    return (
        2 * rows * max(outputs, min_channels) * max(inputs, min_channels // 4) * math.prod(window)
    )


def estimate_min_seconds(problem: Problem) -> float:
    """A lower bound on the time of one call, with its backward pass if it has one."""
    gemm = _get_gemm_problem(problem)
    byte_count = _count_bytes(*problem.operands, problem.output)
    device = _estimate_roofline(
        problem, byte_count, _count_flops(gemm) if gemm else 0, _LIBRARY_FLOP_RATES
    )
    return max(device, _OWN_LAUNCH.host) * (2 if problem.training else 1) * 1e-6


def has_native_torch_kernel(problem: Problem) -> bool:
    """Whether the torch backend's kernel is one call of ATen, and perhaps a ReLU."""
    if getattr(problem, "is_single_aten_call", False):
        return True
    return _get_gemm_problem(problem) is not None and not getattr(problem, "has_pool", False)


def favors_triton(problem: Problem) -> bool:
    """Whether a Triton kernel is likely to beat the precompiled ones by much."""
    return getattr(problem, "groups", 1) > 1 and not getattr(problem, "input_channels_last", False)


def _count_gemms(config: BackwardConfig | None) -> int:
    return 1 if config is None else config.output_mask[0] + config.output_mask[1]


def _estimate_library(
    problem: ConvProblem | LinearProblem, config: BackwardConfig | None, has_fused_epilogue: bool
) -> Timing:
    """cuDNN or cuBLAS, then the epilogue in one kernel of ours or in torch's operators."""
    is_conv, is_pooled = isinstance(problem, ConvProblem), getattr(problem, "has_pool", False)
    output_bytes = _count_bytes(problem.output) * (4 if is_pooled else 1)
    byte_count = _count_bytes(problem.input, problem.weight) + output_bytes
    count = _count_gemms(config)
    flops = count * _count_flops(problem, min_channels=64 if is_conv else 1)
    parts = [
        _estimate_launches(
            problem, _LIBRARY_LAUNCH, count, count * byte_count, flops, _LIBRARY_FLOP_RATES
        )
    ]
    if isinstance(problem, ConvProblem) and not (
        problem.input_channels_last or problem.weight_channels_last
    ):
        transposes = _estimate_launches(problem, _ATEN_LAUNCH, count, count * byte_count)
        parts.append(transposes._replace(host=0))
    has_relu = problem.relu if isinstance(problem, LinearProblem) else problem.epilogue != "none"
    # cuBLAS adds the bias itself.
    passes = (problem.has_bias and (is_conv or config is not None)) + has_relu + 2 * is_pooled
    if has_fused_epilogue:
        launch, passes = _OWN_LAUNCH, min(passes, 1)
    else:
        launch = _ATEN_LAUNCH
    return _add_timings(
        *parts, _estimate_launches(problem, launch, passes, 2 * passes * output_bytes)
    )


def _estimate_stock(problem: Problem, config: BackwardConfig | None) -> Timing:
    if gemm := _get_gemm_problem(problem):
        return _estimate_library(gemm, config, has_fused_epilogue=False)
    launch_count = (
        (2 if problem.op_name in ("norm", "loss") else 1)
        + (getattr(problem, "activation", "none") != "none" or getattr(problem, "relu", False))
        + getattr(problem, "has_residual", False)
    )
    byte_count = 1.5 * launch_count * _count_bytes(problem.operands[0], problem.output)
    return _estimate_launches(problem, _ATEN_LAUNCH, launch_count, byte_count)


def _select_own_rates(problem: ConvProblem | LinearProblem, kernel: Kernel) -> _FlopRates:
    has_half_tile_rate = isinstance(problem, LinearProblem) or (
        kernel.name.startswith("cuda/direct-half")
        and problem.weight.numel <= _MAX_HALF_TILE_WEIGHTS
    )
    return _HALF_TILE_FLOP_RATES if has_half_tile_rate else _OWN_FLOP_RATES


def estimate_kernel(problem: Problem, config: BackwardConfig | None, kernel: Kernel) -> Timing:
    """Kernels of one kind get one estimate, which leaves them in their backend's order."""
    gemm = _get_gemm_problem(problem)
    if kernel.is_torch:
        stock = _estimate_stock(problem, config)
        return stock if has_native_torch_kernel(problem) else _add_timings(*[stock] * 3)
    byte_count = _count_bytes(*problem.operands, problem.output)
    if gemm is None:
        return _estimate_launches(problem, _OWN_LAUNCH, 1, byte_count)
    if not kernel.exact:
        return _estimate_library(gemm, config, has_fused_epilogue=True)
    count = _count_gemms(config)
    flops, rates = count * _count_flops(gemm, min_channels=8), _select_own_rates(gemm, kernel)
    return _estimate_launches(problem, _OWN_LAUNCH, count, 1.5 * count * byte_count, flops, rates)


def estimate_dispatch_paths(
    problem: Problem, output_mask: tuple[bool, ...], kernel: Kernel
) -> tuple[Timing, Timing]:
    """A call and its backward pass: on kernels of the forward kernel's kind, and on stock torch."""
    requests = [None, BackwardConfig(output_mask, problem.output)] if any(output_mask) else [None]
    kernels = [estimate_kernel(problem, config, kernel) for config in requests]
    stock = [_estimate_stock(problem, config) for config in requests]
    return _add_timings(*kernels, *[_AUTOGRAD_FUNCTION] * any(output_mask)), _add_timings(*stock)
