"""Sends a call of one op down one of three dispatch paths.

An eager call runs an execution plan of one step. Raw pointers are invisible to tracers, so under
`torch.compile`, export or `make_fx` the call becomes a registered operator. All else, and every
call that has no faster kernel, falls back to ATen.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .. import torch_private
from ..backends import gpu, has_gpu_backend
from ..dispatch import Plan, cached_runners, get_forced_backend
from ..dispatch.backend_override import make_backend_error
from ..executor import get_portable_signature, get_signature
from ..problems import Tensors, TensorSpec
from .guards import get_mode, is_eager_mode, is_plain_tensor, is_transform_active, requires_gradient
from .op import Op, Options, generate_seed
from .plan_cache import Runner, count_calls, get_plan, make_runner, make_single_step_plan

# What a standalone op costs in Python, forward and backward, beyond stock torch's cost.
LAUNCH_NANOSECONDS = 20_000


def get_specs(tensors: Tensors) -> list[TensorSpec | None]:
    return [None if t is None else TensorSpec.from_tensor(t) for t in tensors]


def is_launch_bound(op: Op, x: TensorSpec, *others: Any) -> bool:
    """Whether a standalone call is so small that its kernel would not repay the launch."""
    if x.device.type != "cpu" or get_forced_backend() is not None:
        return False
    return op.estimate_saved_ns(x, *others) < LAUNCH_NANOSECONDS


def is_faster_than_aten(plan: Plan) -> bool:
    """For a standalone call."""
    if plan.use_in_eager != plan.use_in_cuda_graph and gpu.is_capturing():
        return plan.use_in_cuda_graph
    return plan.use_in_eager


def check_fallback(result: Any, description: str) -> Any:
    """Returns stock torch's result for a call that no kernel takes, unless a backend is forced.

    Running the call first lets torch raise its own error for bad arguments.
    """
    if not is_compiling() and (forced := get_forced_backend()) not in (None, "torch"):
        raise make_backend_error(str(forced), description)
    return result


def _should_show_aten_ops(op: Op) -> bool:
    """Whether a dispatch mode, such as a FLOP counter's, expects ATen's operators.

    A checkpoint may be recomputed outside the mode, so its saved tensors and any random bits must
    not depend on the mode.
    """
    return (
        not is_compiling()
        and torch_private.are_only_user_dispatch_modes_active()
        and not torch_private.has_saved_tensors_hooks()
        and not op.takes_seed
        and get_forced_backend() is None
    )


def _run_traced(op: Op, tensors: Tensors, options: Options) -> Tensor:
    if not (
        is_transform_active()
        or _should_show_aten_ops(op)
        or torch.onnx.is_in_onnx_export()
        or not all(t is None or is_plain_tensor(t) for t in tensors)
    ):
        tensors = op.cast(tensors)
        problem = op.describe(*get_specs(tensors), *options, training=requires_gradient(tensors))
        if problem is not None and (
            (problem.device.type == "cpu" and problem.dtype == torch.float32)
            or has_gpu_backend(problem.device, problem.dtype)
        ):
            seeded = (*tensors[:-1], generate_seed(problem.device)) if op.takes_seed else tensors
            return op.call_registered(problem, seeded, options)
    return op.run_fallback(*tensors, *options)


def _run_fallback(op: Op, options: Options, tensors: list[Any]) -> Tensor:
    return op.run_fallback(*tensors, *options)


def _run_unsupported(op: Op, options: Options, tensors: list[Any]) -> Tensor:
    result = op.run_fallback(*tensors, *options)
    return check_fallback(result, f"{op.name} on {get_specs(tuple(tensors))}")


def _specialize(op: Op, tensors: Tensors, options: Options) -> tuple[Runner, bool]:
    """Returns the runner for calls of this signature, and whether it may be cached."""
    fallback = functools.partial(_run_fallback, op, options)
    if not all(t is None or isinstance(t, Tensor) for t in tensors):
        return fallback, False
    specs = get_specs(tensors)
    mask = tuple(torch.is_grad_enabled() and t is not None and t.requires_grad for t in tensors)
    problem = op.describe(*op.cast_specs(specs), *options, training=any(mask))
    if problem is None or not op.is_differentiable(mask):
        is_forced = get_forced_backend() is not None and not op.is_composite
        return functools.partial(_run_unsupported, op, options) if is_forced else fallback, True
    if is_launch_bound(op, *specs):  # type: ignore[arg-type]
        return fallback, True
    plan = get_plan(op, problem, mask, options)
    if not is_faster_than_aten(plan):
        return count_calls(fallback, [plan]), plan.is_cacheable
    return make_runner(make_single_step_plan(op, plan, specs, mask)), plan.is_cacheable


def dispatch_op(op: Op, tensors: Tensors, options: Options) -> Tensor:
    """Runs the op. `options` are those that `op.parse_options` returns."""
    if is_compiling() or (mode := get_mode(tensors[0])) is None:
        if is_eager_mode():
            return op.run_fallback(*tensors, *options)
        return _run_traced(op, tensors, options)
    if torch_private.get_saved_tensors_hooks(False) is not None:
        tensors = op.cast(tensors)  # A cast inside the plan would add its handle to what hooks see.
    signature = get_signature(tensors) or get_portable_signature(tensors)
    if signature is None:
        return op.run_fallback(*tensors, *options)
    key = op, options, mode, signature
    runner = cached_runners.get(key)
    if runner is None:
        runner, is_cacheable = _specialize(op, tensors, options)
        if is_cacheable:
            cached_runners.add(key, runner)
    return runner(list(tensors))
