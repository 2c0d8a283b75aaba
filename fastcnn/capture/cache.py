"""The captured graphs of one model, and the budget that limits recapturing."""

import types
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from . import allow_list
from .rewrite import fastcnn_backend

# Capture time is estimated from the traced instructions and not measured, so that which calls are
# captured, and with it the rounding of their results, does not depend on the machine's load.
SECONDS_PER_INSTRUCTION = 3e-4
SYMBOLIC_SIZE_COST_FACTOR = 2
RECAPTURE_BUDGET_SECONDS = 10.0
# Each call that exceeds the budget restores this fraction of a capture's cost, so that a long job
# is captured eventually.
REFUND_FRACTION = 1 / 500
MAX_GRAPH_COUNT = 16
# A capture may fail because of one-time initialization. It is retried after this many calls, and
# each further failure multiplies the interval by this factor.
RETRY_INTERVAL = 32
RETRY_CALLS_PER_SECOND = 500  # The minimum retry interval, in calls per second of tracing.


class Session:
    """State that the modules of one model share."""

    def __init__(self, backend: Callable[..., Any] = fastcnn_backend) -> None:
        self.backend = backend
        self.caches: dict[Hashable, CaptureCache] = {}
        self.remaining_seconds = RECAPTURE_BUDGET_SECONDS
        self.has_exceeded_budget = False
        # True during a call whose capture for all sizes has failed. Its children skip their
        # capture for one size.
        self.expects_varying_sizes = False

    def get_cache(self, module: nn.Module, is_replayable: bool) -> "CaptureCache":
        """Identical blocks share a cache: parameters are inputs of a graph, not constants."""
        key = is_replayable, *_describe_structure(module)
        if key not in self.caches:
            self.caches[key] = CaptureCache(is_replayable)
        return self.caches[key]


def _describe_structure(module: nn.Module) -> Iterator[object]:
    """Yields a cache key. The guards decide whether a graph is valid for one."""
    for name, submodule in module.named_modules():
        yield name, type(submodule)
        for key, value in vars(submodule).items():
            if key != "training" and isinstance(value, int | float | str | tuple):
                yield key, tuple(map(_describe_value, value if type(value) is tuple else [value]))
            elif isinstance(value, types.FunctionType):
                yield key, id(value)
    for parameter in module.parameters():
        yield None if nn.parameter.is_lazy(parameter) else parameter.shape


def _describe_value(value: object) -> Hashable:
    return value if isinstance(value, int | float | str) else None


@dataclass
class CaptureFailure:
    reason: str
    retry_call_count: int
    call_count: int = 0


class CaptureCache:
    """The graphs of one kind of module, and the reasons why its other calls are not captured.

    Activation checkpointing repeats a call during backward, and needs the same saved tensors both
    times. So a replayable cache never changes how it runs a call: each graph has static sizes, and
    neither a failed capture nor one over the budget is retried.
    """

    def __init__(self, is_replayable: bool) -> None:
        from .. import torch_private_dynamo  # Dynamo takes a second to import.

        self.dynamo = torch_private_dynamo
        self.graphs = torch_private_dynamo.GuardedGraphs()
        self.miss = torch_private_dynamo.MISS
        self.is_replayable = is_replayable
        self.is_capture_disabled = False
        self.capture_seconds = 0.0
        self.first_sizes: list[torch.Size] | None = None
        self.has_varying_sizes = False
        self.attempted_modes: set[Hashable] = set()
        self.failures: dict[Hashable, CaptureFailure] = {}

    def request_capture(self, session: Session, module: nn.Module) -> str | None:
        """For a call that missed `graphs`: the reason not to capture it, if there is one."""
        mode = _get_mode(module)
        failure = self.failures.get(mode)
        if failure is not None:
            failure.call_count += 1
            if self.is_replayable or failure.call_count < failure.retry_call_count:
                return failure.reason
        if self._is_exempt_from_budget(session, mode):
            return None
        if session.remaining_seconds <= 0:
            session.remaining_seconds += self.capture_seconds * REFUND_FRACTION
        if (
            session.remaining_seconds > 0
            and self.graphs.count_graphs() < MAX_GRAPH_COUNT
            and not self.is_capture_disabled
        ):
            return None
        self.is_capture_disabled = self.is_replayable
        session.has_exceeded_budget = True
        return "the budget for recapturing is spent"

    def capture_and_run(
        self,
        session: Session,
        module: nn.Module,
        args: Any,
        kwargs: Any,
        descend: Callable[[nn.Module, Any, Any, str], Any],
    ) -> Any:
        """Runs the call as a new graph or, if the capture fails, through `descend`."""
        mode = _get_mode(module)
        is_exempt = self._is_exempt_from_budget(session, mode)
        self.attempted_modes.add(mode)
        self.has_varying_sizes |= session.expects_varying_sizes
        trace, dynamic = self.dynamo.Trace(allow_list), self._select_dynamic(args, kwargs)
        try:
            result = self.graphs.capture_and_run(
                module, args, kwargs, session.backend, trace, dynamic
            )
        finally:
            factor = SYMBOLIC_SIZE_COST_FACTOR if dynamic else 1
            self.capture_seconds = trace.instruction_count * SECONDS_PER_INSTRUCTION * factor
            session.remaining_seconds -= 0 if is_exempt else self.capture_seconds
        if trace.violation is None:
            self.failures.pop(mode, None)
            return result
        is_outermost = bool(dynamic) and not session.expects_varying_sizes
        session.expects_varying_sizes |= is_outermost
        try:
            # If this raises, the arguments were invalid, and the next call may still be captured.
            result = descend(module, args, kwargs, trace.violation)
        finally:
            session.expects_varying_sizes &= not is_outermost
        failure = self.failures.get(mode)
        retry_call_count = max(
            RETRY_INTERVAL * (failure.retry_call_count if failure else 1),
            int(self.capture_seconds * RETRY_CALLS_PER_SECOND),
        )
        self.failures[mode] = CaptureFailure(trace.violation, retry_call_count)
        return result

    def _is_exempt_from_budget(self, session: Session, mode: Hashable) -> bool:
        """A mode's first capture is not charged, unless an ancestor has exceeded the budget."""
        return mode not in self.attempted_modes and not session.has_exceeded_budget

    def _select_dynamic(self, args: Any, kwargs: Any) -> bool | None:
        """Dynamo makes one dimension symbolic at a time. That suits only the batch size."""
        if self.is_replayable:
            return False
        sizes: list[torch.Size] = []
        torch.fx.node.map_aggregate(
            (args, kwargs), lambda x: sizes.append(x.shape[1:]) if _is_dense(x) else None
        )
        if self.first_sizes is None or len(sizes) != len(self.first_sizes):
            self.first_sizes = sizes
        self.has_varying_sizes |= sizes != self.first_sizes
        return self.has_varying_sizes or None


def _get_mode(module: nn.Module) -> Hashable:
    return module.training, torch.is_grad_enabled()


def _is_dense(value: object) -> TypeGuard[Tensor]:
    return type(value) is Tensor and not value.is_nested
