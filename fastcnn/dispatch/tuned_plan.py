"""A GPU plan. It uses the cost model until it has run long enough to amortize autotuning."""

import functools

import torch

from .. import timing, torch_private
from ..autotune import cache, cost_model, isolation, tuner
from ..autotune.samples import SampleInputs
from ..autotune.tuner import Scope
from ..autotune.validation import is_jit_compiled
from ..backends import Kernel, gpu
from ..problems import BackwardConfig, Problem
from ..timing import Timing
from .cache import cached_runners
from .plan import DispatchPaths, Plan

# An op stays in an execution plan if its device time exceeds the fallback's by less than this.
_MAX_PLAN_SLOWDOWN_US = 3


def _list_faster_modes(kernels: Timing, fallback: Timing) -> str:
    """The modes of execution in which the kernels should be used, separated by spaces."""
    is_faster = {
        "eager": max(kernels) < max(fallback),
        "cuda_graph": kernels.device < fallback.device,
        "execution_plan": kernels.device < fallback.device + _MAX_PLAN_SLOWDOWN_US,
    }
    return " ".join(mode for mode in is_faster if is_faster[mode])


class TunedPlan(Plan):
    """Autotuning discards the cached runners, which hold the kernels that were selected before."""

    def __init__(self, problem: Problem) -> None:
        self._pending_scopes = tuner.list_scopes(problem)
        self._allowed_scope: Scope | None = None
        self._comparison: tuple[tuple[bool, ...], DispatchPaths] | None = None
        self._is_path_fixed = False
        self._call_seconds = cost_model.estimate_min_seconds(problem)
        self._budget: tuner.Budget | None = None
        if torch.backends.cudnn.benchmark and self._pending_scopes:
            self._allowed_scope = self._pending_scopes.pop(0)
            if cost_model.favors_triton(problem) and self._pending_scopes:
                self._allowed_scope = self._pending_scopes.pop(0)
        super().__init__(problem, self._select_kernel)
        self._set_forward(self.forward)

    def _select_kernel(
        self, problem: Problem, config: BackwardConfig | None
    ) -> tuple[Kernel, bool]:
        return tuner.select_kernel(problem, config, self._allowed_scope)

    def _set_forward(self, kernel: Kernel) -> None:
        self.forward = kernel
        self._budget = None
        if self._pending_scopes:
            scope = self._pending_scopes[0]
            self._budget = tuner.get_budget(self.problem, scope)
            seconds = tuner.estimate_tuning_seconds(self.problem, scope, self._call_seconds)
            self._required_seconds = seconds / tuner.BUDGET_FRACTION

    @property
    def is_tuning_pending(self) -> bool:
        return self._budget is not None

    def record_calls(self, count: int) -> None:
        if (budget := self._budget) is None:
            return
        # A checkpoint's recomputation must save the same tensors as its first pass did.
        if torch_private.has_saved_tensors_hooks():
            self._is_path_fixed = True
        budget.spent_seconds += count * self._call_seconds
        if budget.spent_seconds >= self._required_seconds and not gpu.is_capturing():
            self._run_autotuning()

    def _run_autotuning(self) -> None:
        self._budget = None
        try:
            self._allowed_scope = self._pending_scopes.pop(0)
        except IndexError:  # Another thread has taken the last scope.
            return
        self._set_forward(self._select_kernel(self.problem, None)[0])
        self._backward.clear()
        if self._comparison is not None and not self._is_path_fixed:
            self.compare_with_fallback(*self._comparison)
        cached_runners.clear()

    def compare_with_fallback(self, output_mask: tuple[bool, ...], paths: DispatchPaths) -> None:
        is_first = self._comparison is None
        self._comparison = output_mask, paths
        modes = self._get_faster_modes(output_mask, paths).split() if self.is_cacheable else []
        self.use_in_eager, self.use_in_cuda_graph = "eager" in modes, "cuda_graph" in modes
        self.use_in_execution_plan = "execution_plan" in modes
        if self.use_in_eager != self.use_in_cuda_graph or not is_first:
            self._warm_up_cuda_graph_path(output_mask, paths)

    def _get_faster_modes(self, output_mask: tuple[bool, ...], paths: DispatchPaths) -> str:
        problem, kernel = self.problem, self.forward
        for scope in reversed(tuner.list_scopes(problem)):
            key = tuner.make_key(problem, scope, "fallback comparison", output_mask, kernel.name)
            modes = cache.load_result(key)
            if modes is None and scope is self._allowed_scope:
                benchmark = functools.partial(self._time_paths, output_mask, paths)
                modes = tuner.run_autotuning(problem, key, benchmark)
                self.is_cacheable &= modes is not None
            if modes is not None and modes != tuner.FAILED:
                return modes
        if is_jit_compiled(kernel):
            return ""
        return _list_faster_modes(*cost_model.estimate_dispatch_paths(problem, output_mask, kernel))

    def _time_paths(
        self, output_mask: tuple[bool, ...], paths: DispatchPaths, inputs: SampleInputs
    ) -> tuple[str, dict[str, Timing]]:
        plan = Plan(inputs.problem, self._select_kernel)
        planned = functools.partial(paths.planned, plan)
        kernels = timing.time_gpu_call(inputs.make_step(planned, output_mask))
        fallback = timing.time_gpu_call(inputs.make_step(paths.fallback, output_mask))
        return _list_faster_modes(kernels, fallback), {"fastcnn": kernels, "stock": fallback}

    def _warm_up_cuda_graph_path(self, output_mask: tuple[bool, ...], paths: DispatchPaths) -> None:
        """Runs the path that CUDA graph capture will use, since eager warm-up may use the other.

        It must run on the user's threads: cuDNN and cuBLAS keep their handles and tuning results
        per thread, and can create neither during a capture.
        """

        def run_step() -> None:
            planned = functools.partial(paths.planned, self)
            call = planned if self.use_in_cuda_graph else paths.fallback
            SampleInputs(self.problem).make_step(call, output_mask)()

        if not gpu.is_capturing():
            budget, self._budget = self._budget, None  # This call is not the user's.
            try:
                return isolation.run_in_calling_thread(self.problem.device, run_step)
            except torch.OutOfMemoryError:
                pass
            finally:
                self._budget = budget
        self.use_in_cuda_graph = self.use_in_eager
        self.is_cacheable = not gpu.is_capturing()
