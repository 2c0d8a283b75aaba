"""Selects the kernel for one pass of a GPU problem."""

import dataclasses
import enum
import functools
import time
from collections.abc import Callable

import torch

from .. import backends, timing
from ..backends import Kernel, gpu
from ..backends.torch import cudnn_fusion
from ..executor import Buffer, Buffers, ProgramBuilder, Routine
from ..problems import BackwardConfig, NormProblem, Problem, Tensors
from ..timing import Timing
from . import cache, cost_model, isolation
from .samples import SampleInputs, limit_batch_size, resize_request
from .validation import is_jit_compiled, validate_fused_kernel, validate_kernel, warn_once

# Autotuning may take this fraction of the time that calls have already spent in a problem.
BUDGET_FRACTION = 0.05
# No further Triton candidate is compiled once a pass has spent this long on them.
_COMPILE_TIMEOUT_SECONDS = 1.0
_COMPILE_SECONDS = 1.5  # For one Triton candidate.
# For one candidate: a fixed part (launches, stalls, cuDNN's heuristics), and the calls timed.
_TIMING_SECONDS, _TIMED_CALL_COUNT = 0.005, 8
# Triton is not compiled against a kernel that already runs in less than this.
_LAUNCH_BOUND_MICROSECONDS = 10
# A candidate is not timed if its estimate exceeds the best estimate by this factor.
_PRUNING_FACTOR = 4
# Host time is all that counts in a small eager step, and nothing in a graph's replay.
_HOST_WEIGHT = 0.3
_SEPARATOR = " + "
# In place of a result, for the rest of the process.
FAILED = "failed"

Timings = dict[str, Timing]
# CUDA's kernels and torch's with their estimated costs, cheapest first.
Ranking = list[tuple[Kernel, float]]


class Scope(enum.Enum):
    """The candidates of an autotuning run."""

    PRECOMPILED = enum.auto()  # CUDA's and torch's. The result serves a bucket of sizes.
    ALL = enum.auto()  # Triton's too. They are compiled for one image size, as is the result.


@dataclasses.dataclass
class Budget:
    """The time that calls have spent in a bucket of problems, which pays for autotuning it."""

    spent_seconds: float = 0


def _round_down(size: int, bits: int) -> int:
    """The largest power of 2**bits that does not exceed `size`."""
    return 1 << (size.bit_length() - 1) // bits * bits


def make_key(problem: Problem, scope: Scope, *details: object) -> str:
    """Batch sizes share a bucket within a factor of 8, and image sides within a factor of 2."""
    fields = {field.name: getattr(problem, field.name) for field in dataclasses.fields(problem)}
    fields |= {"device": None, "momentum": None, "batch_size": _round_down(problem.batch_size, 3)}
    if scope is Scope.PRECOMPILED:
        if "positions" in fields:
            fields["positions"] = _round_down(fields["positions"], 2)
        if "input_size" in fields:
            if fields.get("kernel_size") == fields["input_size"]:  # A global pool.
                fields["kernel_size"] = fields["stride"] = None
            fields["input_size"] = [_round_down(size, 1) for size in fields["input_size"]]
    is_benchmark = torch.backends.cudnn.benchmark
    return cache.make_key(
        problem.device, scope.name, problem.op_name, fields, is_benchmark, *details
    )


def list_scopes(problem: Problem) -> list[Scope]:
    """The scopes that have a candidate besides torch's, cheapest to autotune first."""
    if gpu.is_deterministic():
        return []
    pairs = (Scope.PRECOMPILED, "cuda"), (Scope.ALL, "triton")
    device, dtype = problem.device, problem.dtype
    return [scope for scope, backend in pairs if backends.is_supported(backend, device, dtype)]


@functools.lru_cache(maxsize=4096)
def _get_shared_budget(key: str) -> Budget:
    return Budget()


def get_budget(problem: Problem, scope: Scope) -> Budget:
    """The budget that the problem shares with the others of its bucket."""
    return _get_shared_budget(make_key(problem, scope))


def estimate_tuning_seconds(problem: Problem, scope: Scope, call_seconds: float) -> float:
    """The cost of autotuning all passes of a problem, of which one call takes `call_seconds`."""
    pass_count = 3 if problem.training else 1  # The two kinds of gradient are tuned separately.
    candidate_count = 8  # Six kernels at most, and the comparison with stock torch.
    seconds = candidate_count * (
        pass_count * _TIMING_SECONDS + _TIMED_CALL_COUNT * _PRUNING_FACTOR * call_seconds
    )
    if scope is Scope.ALL:
        seconds += pass_count * (_COMPILE_TIMEOUT_SECONDS + _COMPILE_SECONDS)
    return seconds


def clear_memory() -> None:
    """Forget what this process has counted and loaded. Results on disk stay."""
    cache.clear_memory()
    _get_shared_budget.cache_clear()


def _list_kernels(problem: Problem, config: BackwardConfig | None, *names: str) -> list[Kernel]:
    listed = (kernel for name in names for kernel in backends.list_kernels(name, problem, config))
    return [kernel for kernel in listed if kernel.is_faster_than_aten]


def _list_fused_kernels(problem: Problem, may_validate: bool) -> list[Kernel]:
    kernels = cudnn_fusion.list_fused_kernels(problem)
    return [kernel for kernel in kernels if validate_fused_kernel(problem, kernel, may_validate)]


def _get_cost(measured: Timing) -> float:
    return measured.device + _HOST_WEIGHT * measured.host


def _rank_precompiled(problem: Problem, config: BackwardConfig | None) -> Ranking:
    pairs = (
        (kernel, _get_cost(cost_model.estimate_kernel(problem, config, kernel)))
        for kernel in _list_kernels(problem, config, "cuda", "torch")
    )
    return sorted(pairs, key=lambda pair: pair[1])


def _split_request(
    problem: Problem, config: BackwardConfig | None
) -> tuple[BackwardConfig, BackwardConfig] | None:
    """A request for the input's gradient and one for the parameters', if both are required."""
    if config is None or not (config.output_mask[0] and any(config.output_mask[1:])):
        return None
    if isinstance(problem, NormProblem):  # Its gradients all come from the same sums.
        return None
    input_only = (True,) + (False,) * (len(config.output_mask) - 1)
    return config._replace(output_mask=input_only), config._replace(
        output_mask=(False, *config.output_mask[1:])
    )


def _find_kernel(problem: Problem, config: BackwardConfig | None, name: str) -> Kernel | None:
    if _SEPARATOR not in name:
        listed = _list_kernels(problem, config, name.partition("/")[0])
        return next((kernel for kernel in listed if kernel.name == name), None)
    halves = _split_request(problem, config)
    if halves is None:
        return None
    first, second = (
        _find_kernel(problem, *pair) for pair in zip(halves, name.split(_SEPARATOR), strict=False)
    )
    if first is None or second is None:
        return None

    def emit(builder: ProgramBuilder, *arguments: Buffer | None) -> Buffers:
        input_specs, parameter_specs = (
            problem.select_gradient_specs(half.output_mask) for half in halves
        )
        dx = builder.run(first.run, arguments, input_specs)[0]
        return dx, *builder.run(second.run, arguments, parameter_specs)[1:]

    return Kernel(name, Routine(problem.device, emit), exact=first.exact and second.exact)


def _get_fastest(timings: Timings) -> str:
    return min(timings, key=lambda name: _get_cost(timings[name]))


def _is_launch_bound(timings: Timings, pass_count: int = 1) -> bool:
    return any(t.device < pass_count * _LAUNCH_BOUND_MICROSECONDS for t in timings.values())


def _benchmark_candidates(
    inputs: SampleInputs, config: BackwardConfig | None, scope: Scope
) -> Timings:
    """The timings of the valid candidates."""
    problem, timings = inputs.problem, dict[str, Timing]()
    arguments = inputs.make_arguments(config, _select_precompiled(problem, None)[0].run)

    def time_kernel(kernel: Kernel) -> None:
        timings[kernel.name] = timing.time_gpu_call(lambda: kernel.run(*arguments))

    min_cost = float("inf")
    for kernel, cost in _rank_precompiled(problem, config):
        if cost <= _PRUNING_FACTOR * min_cost and validate_kernel(problem, config, kernel):
            min_cost = min(min_cost, cost)
            time_kernel(kernel)
    if config is None:
        for kernel in _list_fused_kernels(problem, may_validate=True):
            time_kernel(kernel)
    if halves := _split_request(problem, config):
        if not _is_launch_bound(timings, pass_count=2) and (len(timings) > 1 or scope is Scope.ALL):
            names = [_get_fastest(_benchmark_candidates(inputs, half, scope)) for half in halves]
            if paired := _find_kernel(problem, config, _SEPARATOR.join(names)):
                time_kernel(paired)
    elif scope is Scope.ALL:
        deadline = time.monotonic() + _COMPILE_TIMEOUT_SECONDS
        for kernel in _list_kernels(problem, config, "triton"):
            if _is_launch_bound(timings):
                break
            if validate_kernel(problem, config, kernel):
                time_kernel(kernel)
            if time.monotonic() > deadline:
                break
    return timings


def run_autotuning(
    problem: Problem, key: str, benchmark: Callable[[SampleInputs], tuple[str, Timings]]
) -> str | None:
    """Run `benchmark` on sample inputs and store its result. None if it cannot run now."""
    if gpu.is_capturing():
        return None
    try:
        result, timings = isolation.run_in_worker_thread(
            problem.device, lambda: benchmark(SampleInputs(limit_batch_size(problem)))
        )
    except Exception as error:
        if not isinstance(error, torch.OutOfMemoryError):
            warn_once("autotuning", problem, error)
        cache.store_in_memory(key, FAILED)
        return FAILED
    cache.store_result(key, result, {name: str(value) for name, value in timings.items()})
    return result


def _select_precompiled(
    problem: Problem, config: BackwardConfig | None, ranking: Ranking | None = None
) -> tuple[Kernel, bool]:
    """The valid kernel with the lowest estimate, and False if a capture hid a better one."""
    is_cacheable = True
    for kernel, _ in ranking or _rank_precompiled(problem, config):
        is_valid = validate_kernel(problem, config, kernel)
        if is_valid:
            return kernel, is_cacheable
        is_cacheable &= is_valid is not None
    raise AssertionError("torch's kernel is always listed")


def _add_fallback(
    problem: Problem, config: BackwardConfig | None, kernel: Kernel, is_validated: bool
) -> Kernel:
    """Triton compiles at the first launch, which may fail and must not be in a graph capture."""
    active: Kernel | None = None

    def run(*arguments: torch.Tensor | None) -> Tensors:
        nonlocal active
        if active is None:
            if gpu.is_capturing():
                return _select_precompiled(problem, config)[0].run(*arguments)
            is_valid = is_validated or validate_kernel(problem, config, kernel)
            active = kernel if is_valid else _select_precompiled(problem, config)[0]
        try:
            return active.run(*arguments)
        except Exception as error:
            if active is not kernel or isinstance(error, torch.OutOfMemoryError):
                raise
            warn_once(f"kernel {kernel.name}", problem, error)
        active = _select_precompiled(problem, config)[0]
        return active.run(*arguments)

    return kernel._replace(run=run)


def _select_tuned(
    problem: Problem,
    config: BackwardConfig | None,
    ranking: Ranking,
    scope: Scope,
    may_benchmark: bool,
) -> Kernel | None:
    details = config and (config.output_mask, config.frees_saved, config.grad != problem.output)
    # Sizes in one bucket differ in the kernels that apply to them.
    names = sorted(kernel.name for kernel, _ in ranking)
    key = make_key(problem, scope, details, names)

    def benchmark(inputs: SampleInputs) -> tuple[str, Timings]:
        resized_request = resize_request(config, problem, inputs.problem)
        timings = _benchmark_candidates(inputs, resized_request, scope)
        return _get_fastest(timings), timings

    name = cache.load_result(key)
    if name is None and may_benchmark:
        name = run_autotuning(problem, key, benchmark)
    if name == cudnn_fusion.KERNEL_NAME:  # Its validation covers no other size of the bucket.
        return next(iter(_list_fused_kernels(problem, may_validate=may_benchmark)), None)
    # The fastest kernel for a limited batch may not support the whole one.
    return _find_kernel(problem, config, name) if name and name != FAILED else None


def select_kernel(
    problem: Problem, config: BackwardConfig | None, allowed: Scope | None
) -> tuple[Kernel, bool]:
    """The pass's kernel, and whether a plan may cache it.

    A stored result comes first. Without one, only the scope `allowed` is benchmarked.
    """
    ranking = _rank_precompiled(problem, config)
    for scope in reversed(list_scopes(problem)):
        if kernel := _select_tuned(problem, config, ranking, scope, scope is allowed):
            if is_jit_compiled(kernel):
                kernel = _add_fallback(problem, config, kernel, is_validated=True)
            return kernel, True
    kernel, is_cacheable = _select_precompiled(problem, config, ranking)
    # torch's kernel for such a problem is a chain of unfused operators. An eager call takes stock
    # torch instead, so only a compiled graph, which has no such route, launches Triton here.
    if kernel.is_torch and is_cacheable and not cost_model.has_native_torch_kernel(problem):
        for candidate in _list_kernels(problem, config, "triton")[:1]:
            return _add_fallback(problem, config, candidate, is_validated=False), True
    return kernel, is_cacheable and not (allowed and gpu.is_capturing())
