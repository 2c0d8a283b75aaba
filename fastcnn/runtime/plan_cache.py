"""Caches each problem's kernels, and wraps an execution plan as the function that runs it."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import dispatch, torch_private
from ..backends import gpu
from ..dispatch import Plan
from ..problems import Problem, TensorSpec
from .autograd import run_plan
from .execution_plan import ExecutionPlan
from .guards import current_observer
from .op import Op, Options
from .replay.runner import ReplayRunner, may_replay
from .step import Step

# Takes the inputs, and may empty their list.
Runner = Callable[[list[Any]], Tensor]


def get_plan(
    op: Op, problem: Problem, output_mask: tuple[bool, ...], options: Options | None
) -> Plan:
    """Given the call's `options`, the plan also knows whether its kernels beat stock torch."""
    is_cuda = problem.device.type == "cuda"
    setting = op.tf32_setting
    if is_cuda and problem.dtype == torch.float32 and setting and gpu.allows_tf32(setting):
        problem = dataclasses.replace(problem, tf32=True)  # type: ignore[call-arg]
    gpu_settings = is_cuda and (gpu.is_deterministic(), torch_private.is_cudnn_enabled())
    settings = dispatch.get_forced_backend(), gpu_settings
    key = op, problem, settings, options is not None and output_mask
    plan: Plan | None = dispatch.cached_plans.get(key)
    if plan is None:
        plan = dispatch.make_plan(problem)
        if options is not None:
            paths = dispatch.DispatchPaths(
                fallback=lambda *tensors: op.run_fallback(*tensors, *options),
                planned=functools.partial(_run_for_comparison, op, output_mask),
            )
            plan.compare_with_fallback(output_mask, paths)
        if plan.is_cacheable:
            dispatch.cached_plans.add(key, plan)
    return plan


def make_single_step_plan(
    op: Op, plan: Plan, specs: Sequence[TensorSpec | None], output_mask: tuple[bool, ...]
) -> ExecutionPlan:
    operands = tuple(None if spec is None else value for value, spec in enumerate(specs))
    step = Step(op, plan, operands, len(specs), output_mask)
    return ExecutionPlan(specs, [step], plan.problem.output)


@functools.lru_cache(maxsize=4)
def _get_comparison_plan(op: Op, output_mask: tuple[bool, ...], plan: Plan, _: object) -> Any:
    return make_single_step_plan(op, plan, plan.problem.operands, output_mask)


def _run_for_comparison(op: Op, output_mask: tuple[bool, ...], plan: Plan, *tensors: Any) -> Tensor:
    return run_plan(_get_comparison_plan(op, output_mask, plan, plan.forward), list(tensors))


def count_calls(runner: Runner, plans: Sequence[Plan]) -> Runner:
    """Returns a runner that also reports its calls to the plans that await autotuning."""
    pending = [plan for plan in plans if plan.is_tuning_pending]
    if not pending:
        return runner
    # One plan in turn is told of the calls since its last turn, so the cost does not grow.
    turns = itertools.cycle(pending)

    def run_counted(inputs: list[Any]) -> Tensor:
        next(turns).record_calls(len(pending))
        return runner(inputs)

    return run_counted


def make_runner(plan: ExecutionPlan) -> Runner:
    runner: Runner = functools.partial(run_plan, plan)
    if may_replay(plan):
        runner = ReplayRunner(plan, runner)
    runner = count_calls(runner, [step.plan for step in plan.steps])
    if (observer := current_observer.get()) is not None:
        runner = observer.observe_plan(plan, runner)
    return runner
