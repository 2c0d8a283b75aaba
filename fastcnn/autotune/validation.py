"""Checks each kernel variant against torch in float64, once per GPU model."""

import dataclasses
import math
import warnings
from typing import Any

import torch
from torch import Tensor

from .. import backends
from ..backends import Kernel, gpu
from ..backends.cuda import moments
from ..problems import BackwardConfig, ConvProblem, NormProblem, Problem
from . import cache, isolation
from .samples import SampleInputs, limit_batch_size, resize_request

_VALID, _INVALID = "valid", "invalid"
_MAX_BATCH_SIZE = 3
# Sizes keep their remainder modulo this, because vectorized code paths depend on it.
_SIZE_STEP = 16
_SIZE_LIMITS = {"in_features": 256, "out_features": 128, "classes": 4096, "positions": 64}
_CHANNEL_LIMIT = 32
# With up to this many values per channel, a batch norm may take one launch and request no moments.
_MAX_SINGLE_LAUNCH_VALUES = 1024

_reported: set[str] = set()


def warn_once(subject: str, problem: Problem, cause: str | Exception) -> None:
    if isinstance(cause, Exception):
        cause = f"it raised {type(cause).__name__}: {cause}"
    if (subject := f"{problem.op_name} {subject}") not in _reported:
        _reported.add(subject)
        warnings.warn(f"fastcnn dropped the {subject} for {problem}: {cause}", stacklevel=1)


def is_jit_compiled(kernel: Kernel) -> bool:
    return "triton/" in kernel.name


def _reduce_size(size: int, limit: int, step: int = _SIZE_STEP) -> int:
    return min(size, limit + (size - limit) % step)


def shrink_problem(problem: Problem) -> Problem:
    """A small problem with the same options, layouts and size remainders."""
    fields = {field.name: getattr(problem, field.name) for field in dataclasses.fields(problem)}
    groups = fields.get("groups", 1)
    limits = _SIZE_LIMITS | dict.fromkeys(
        ("in_channels", "out_channels", "channels") * (groups == 1), _CHANNEL_LIMIT
    )
    sizes: dict[str, Any] = {
        name: _reduce_size(fields[name], limit) for name, limit in limits.items() if name in fields
    }
    if "shape" in fields:
        sizes["shape"] = tuple(_reduce_size(size, _SIZE_STEP) for size in fields["shape"])
    if "input_size" in fields:
        window = (fields.get(name, (1, 1)) for name in ("kernel_size", "dilation", "stride"))
        padding = fields.get("padding", (0, 0))
        sizes["input_size"] = tuple(
            _reduce_size(size, kernel * dilation + 2 * (stride + pad), _SIZE_STEP * stride)
            for size, kernel, dilation, stride, pad in zip(
                fields["input_size"], *window, padding, strict=True
            )
        )
    return dataclasses.replace(
        problem, batch_size=min(problem.batch_size, _MAX_BATCH_SIZE), **sizes
    )


def _make_key(problem: Problem, config: BackwardConfig | None, kernel: Kernel) -> str:
    """A variant is a kernel with its options. Triton also compiles one for each image size."""
    variant: object = dataclasses.replace(problem, batch_size=1, device=torch.device("cuda"))
    if not is_jit_compiled(kernel):
        values = {field.name: getattr(problem, field.name) for field in dataclasses.fields(problem)}
        variant = {name: value for name, value in values.items() if isinstance(value, bool | str)}
    details = problem.op_name, kernel.name, problem.dtype, variant, config and config.output_mask
    return cache.make_key(problem.device, "validation", *details)


def _matches_reference(kernel: Kernel, actual: Tensor | None, expected: Tensor | None) -> bool:
    if actual is None or expected is None:
        return actual is expected
    if actual.shape != expected.shape:
        return False
    if not expected.is_floating_point():
        # A kernel that rounds may break ties another way.
        return not kernel.exact or torch.equal(actual, expected)
    # On the host, because each of torch's GPU kernels takes milliseconds to load at its first use.
    return _is_within_rounding(kernel, actual.cpu(), expected.cpu().to(actual.dtype))


def _is_within_rounding(kernel: Kernel, actual: Tensor, expected: Tensor) -> bool:
    rounding = max(4 * torch.finfo(actual.dtype).eps, 1e-5 if kernel.exact else 4e-3)
    scale = float(expected.abs().nan_to_num(0, 0, 0).max())
    return torch.allclose(actual, expected, rtol=0, atol=rounding * scale, equal_nan=True)


def _find_listed_kernel(
    problem: Problem, config: BackwardConfig | None, name: str
) -> Kernel | None:
    listed = backends.list_kernels(name.partition("/")[0], problem, config)
    return next((kernel for kernel in listed if kernel.name == name), None)


def _check_moments(problem: ConvProblem, kernel_name: str) -> bool:
    """Compare the statistics that a conv passes to a batch norm with those of the conv's output."""
    batch_size = _MAX_SINGLE_LAUNCH_VALUES // math.prod(problem.conv_size) + 1
    problem = dataclasses.replace(problem, batch_size=max(batch_size, problem.batch_size))
    norm = NormProblem(
        device=problem.device,
        dtype=problem.dtype,
        batch_size=problem.batch_size,
        training=True,
        channels=problem.out_channels,
        input_size=problem.conv_size,
        has_weight=False,
        has_bias=False,
        has_running_stats=False,
        channels_last=problem.output_channels_last,
    )
    conv_kernel = _find_listed_kernel(problem, None, kernel_name)
    if conv_kernel is None:
        return True
    operands = SampleInputs(problem).operands
    for norm_kernel in backends.list_kernels("cuda", norm):
        output, _, stats, is_fused = moments.run_conv_and_norm(conv_kernel, norm_kernel, operands)
        if is_fused:
            actual = torch.stack([stats.cpu()[2].sqrt(), stats.cpu()[0]])
            expected = torch.stack(torch.std_mean(output.cpu().double(), (0, 2, 3), correction=0))
            return _is_within_rounding(norm_kernel, actual, expected.float())
    return True


def _check_kernel(problem: Problem, config: BackwardConfig | None, kernel: Kernel) -> bool:
    """Compare on the smallest version of the problem for which the backend lists the kernel."""
    resizers = [limit_batch_size] if is_jit_compiled(kernel) else [shrink_problem, limit_batch_size]
    for resized in (resize(problem) for resize in resizers):
        resized_request = resize_request(config, problem, resized)
        if same := _find_listed_kernel(resized, resized_request, kernel.name):
            problem, config, kernel = resized, resized_request, same
            break
    inputs = SampleInputs(problem)
    arguments = inputs.make_arguments(config)
    expected = inputs.run_reference(config, arguments)
    # Copies, because a kernel may overwrite a saved tensor that `expected` aliases.
    actual = kernel.run(*[None if t is None else t.clone() for t in arguments])
    if not all(_matches_reference(kernel, *pair) for pair in zip(actual, expected, strict=True)):
        return False
    if config is None and isinstance(problem, ConvProblem) and moments.can_gather(problem, kernel):
        return _check_moments(problem, kernel.name)
    return True


def validate_kernel(problem: Problem, config: BackwardConfig | None, kernel: Kernel) -> bool | None:
    """Whether the kernel matches torch. None if a graph capture prevents the first check."""
    if kernel.is_torch:
        return True
    key = _make_key(problem, config, kernel)
    if (result := cache.load_result(key)) is not None:
        return result == _VALID
    if gpu.is_capturing():
        return None
    try:
        is_valid = isolation.run_in_worker_thread(
            problem.device, lambda: _check_kernel(problem, config, kernel)
        )
    except torch.OutOfMemoryError:
        return False
    except Exception as error:
        warn_once(f"kernel {kernel.name}", problem, error)
        cache.store_in_memory(key, _INVALID)
        return False
    if is_valid:
        cache.store_result(key, _VALID)
    else:  # Not on disk, so that every process gives the warning.
        warn_once(f"kernel {kernel.name}", problem, "it disagrees with torch")
        cache.store_in_memory(key, _INVALID)
    return is_valid


def _check_fused_kernel(problem: Problem, kernel: Kernel) -> bool:
    """Compare with torch's unfused operators: on finite values, then with NaN in one image."""
    (reference,) = backends.list_kernels("torch", problem)
    operands: Any = SampleInputs(problem).operands

    def matches_reference() -> bool:
        expected = reference.run(*operands)[0]
        # The output reuses this block, and torch passes it to cuDNN as a residual of weight 0.
        problem.output.empty().fill_(math.nan)
        return _is_within_rounding(kernel, kernel.run(*operands)[0], expected)

    if not matches_reference():
        return False
    operands[0][0].fill_(math.nan)
    return matches_reference()


def validate_fused_kernel(problem: Problem, kernel: Kernel, may_run: bool) -> bool:
    """Whether cuDNN's engine for exactly this problem matches torch. Many do not, which is no
    cause for a warning. Without `may_run`, only a stored result counts."""
    variant = dataclasses.replace(problem, device=torch.device("cuda"))
    details = kernel.name, variant, torch.backends.cudnn.benchmark
    key = cache.make_key(problem.device, "validation", *details)
    if cache.load_result(key) is None and may_run and not gpu.is_capturing():
        try:
            is_valid = isolation.run_in_worker_thread(
                problem.device, lambda: _check_fused_kernel(problem, kernel)
            )
        except RuntimeError:  # cuDNN has no engine for it, or the device has no memory.
            cache.store_in_memory(key, _INVALID)
        else:
            cache.store_result(key, _VALID if is_valid else _INVALID)
    return cache.load_result(key) == _VALID
