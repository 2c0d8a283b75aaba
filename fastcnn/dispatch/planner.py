"""Makes plans, by heuristics on the CPU and by autotuning on a GPU."""

import functools

from .. import backends
from ..autotune import tuner
from ..backends import Kernel
from ..problems import BackwardConfig, DropoutProblem, Problem
from .backend_override import get_forced_backend, make_backend_error
from .cache import cached_plans, cached_runners
from .plan import Plan
from .tuned_plan import TunedPlan


def clear() -> None:
    """Clears all cached plans. Autotuning results on disk are not deleted."""
    cached_plans.clear()
    cached_runners.clear()
    tuner.clear_memory()


def plans() -> list[Plan]:
    """The cached plans, oldest first."""
    return list(cached_plans.values())


def _select_first_kernel(
    backend: str, problem: Problem, config: BackwardConfig | None
) -> tuple[Kernel, bool]:
    kernels = backends.list_kernels(backend, problem, config)
    if not kernels:
        raise make_backend_error(backend, problem)
    return kernels[0], True


def _select_by_heuristic(problem: Problem, config: BackwardConfig | None) -> tuple[Kernel, bool]:
    cpu_kernels = [
        kernel
        for kernel in backends.list_kernels("cpu", problem, config)
        if kernel.is_faster_than_aten
    ]
    return (cpu_kernels[0], True) if cpu_kernels else _select_first_kernel("torch", problem, config)


def make_plan(problem: Problem) -> Plan:
    if (forced := get_forced_backend()) is not None:
        return Plan(problem, functools.partial(_select_first_kernel, forced))
    if backends.has_gpu_backend(problem.device, problem.dtype):
        if isinstance(problem, DropoutProblem):
            # Stock torch draws another mask, so if estimates or timings could select it, a
            # checkpoint's recomputation could differ from its first pass.
            return Plan(problem, functools.partial(tuner.select_kernel, allowed=None))
        return TunedPlan(problem)
    return Plan(problem, _select_by_heuristic)
