"""Decides when a plan is captured, and sends each call to a graph or to the launch loop."""

import functools
import itertools
import os
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor

from ...autotune import cost_model
from ...backends import gpu
from ..autograd import run_plan
from ..execution_plan import ExecutionPlan
from . import capture, graph_cache
from .captured_plan import CapturedPlan, InputRoles

# What a replay costs the host: the copy in, the graph's launch and the copy out.
_REPLAY_MICROSECONDS = 30
# The optimizer and the data loader need the host too, so a loop is host-bound up to this ratio of a
# plan's device time to its host time.
_MAX_DEVICE_TO_HOST_RATIO = 2
# For one set of addresses, the forward passes that may await their backward passes in graphs.
_MAX_INSTANCE_COUNT = 4
_MAX_COUNTED_KEYS = 64


def _is_enabled() -> bool:
    value = os.environ.get("FASTCNN_CUDA_GRAPHS", "")
    if value not in ("", "0", "1"):
        raise ValueError(f"FASTCNN_CUDA_GRAPHS must be '0' or '1', but it is {value!r}")
    return value != "0"


def may_replay(plan: ExecutionPlan) -> bool:
    """A cheap first test. A call inside another capture has its own cache key, and so its plan."""
    return (
        len(plan.steps) > 1
        and capture.CudaGraphCapture.supports_device(plan.device)
        and all(spec and spec.device == plan.device for spec in plan.input_specs)
        and _is_enabled()
        and not gpu.is_capturing()
    )


def is_host_bound(plan: ExecutionPlan) -> bool:
    estimates = [
        cost_model.estimate_kernel(step.plan.problem, None, step.plan.forward)
        for step in plan.steps
    ]
    device, host = map(sum, zip(*estimates, strict=True))
    return bool(host > _REPLAY_MICROSECONDS and device < _MAX_DEVICE_TO_HOST_RATIO * host)


def _estimate_graph_bytes(plan: ExecutionPlan) -> int:
    sizes = [step.plan.problem.output.nbytes for step in plan.steps]
    return 2 * (sum(sizes) if plan.is_training else max(sizes))


class ReplayRunner:
    """Modules of equal shapes share a plan, so graphs are keyed by stream and parameter addresses.

    The plan's guard has checked the rest of each tensor's metadata. A graph therefore needs no
    reference to a parameter: it runs only when a call passes a tensor at that address.
    """

    def __init__(self, plan: ExecutionPlan, run_launch_loop: Callable[[list[Any]], Tensor]) -> None:
        self._plan, self._run_launch_loop = plan, run_launch_loop
        self._roles = InputRoles.from_plan(plan)
        self._parameter_mask = [
            index not in self._roles.activations for index in range(len(plan.input_specs))
        ]
        self._get_stream_handle = functools.partial(gpu.get_stream_handle, plan.device.index or 0)
        self._backoff = graph_cache.Backoff()
        self._captured_plans: dict[Hashable, list[CapturedPlan]] = {}
        # By key: the calls that no graph could take, and the timestamp of the first.
        self._misses: dict[Hashable, tuple[int, int]] = {}

    def __call__(self, inputs: list[Any]) -> Tensor:
        if self._backoff.is_disabled:
            return self._run_launch_loop(inputs)
        parameters = itertools.compress(inputs, self._parameter_mask)
        key = self._get_stream_handle(), *map(Tensor.data_ptr, parameters)
        for captured in self._captured_plans.get(key, ()):
            lease = captured.entry.acquire()
            if lease is not None:
                return run_plan(captured, inputs)
        miss_count, first_miss = self._misses.pop(key, (0, graph_cache.get_timestamp()))
        if miss_count < self._backoff.call_count:
            if len(self._misses) >= _MAX_COUNTED_KEYS:
                self._misses.clear()
            self._misses[key] = miss_count + 1, first_miss
        elif self._capture(key, inputs, first_miss):
            return self(inputs)
        return self._run_launch_loop(inputs)

    def _capture(self, key: Hashable, inputs: list[Any], first_miss: int) -> bool:
        """Returns whether it has added a graph for `key`."""
        plan, roles = self._plan, self._roles
        self._captured_plans = {
            other_key: active
            for other_key, instances in self._captured_plans.items()
            if (active := [each for each in instances if not each.entry.is_retired])
        }
        instances = self._captured_plans.get(key, [])
        if len(instances) >= _MAX_INSTANCE_COUNT:
            return False
        # Validation runs outside inference mode, where it could not write an inference tensor.
        if any(inputs[index].is_inference() for index in roles.statistics | roles.counters):
            return False
        if not is_host_bound(plan):
            self._backoff.is_disabled = True
            return False
        with self._backoff.handle_failure():
            graph_cache.check_capture_is_safe(plan.device)
            graph_cache.reserve_capacity(
                plan.device,
                _estimate_graph_bytes(plan),
                first_miss,
                self._backoff.has_exceeded_capacity,
            )
            entry = graph_cache.CacheEntry(plan.device, self, self._backoff)
            self._captured_plans[key] = [*instances, CapturedPlan(plan, roles, inputs, entry)]
            graph_cache.add_entry(entry)
            return True
        return False
