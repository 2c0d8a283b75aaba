"""An execution plan whose passes are CUDA graphs, for one set of parameter addresses."""

import copy
import functools
import itertools
import math
import operator
import threading
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...backends import gpu
from ...executor import get_signature
from ...problems import Tensors
from ..execution_plan import ExecutionPlan
from . import graph_cache
from .captured_program import CapturedProgram, ProgramInterface

_FORWARD = "forward"
# One for each layout of the incoming gradient, with and without `retain_graph`.
_MAX_BACKWARD_GRAPH_COUNT = 4
# A forward pass has the output and the handle ahead of the saved tensors. A backward pass has
# their gradients there.
_SAVED_START = 2
_TF32_EPSILON = 2**-10


class InputRoles(NamedTuple):
    """Sets of input indices."""

    activations: frozenset[int]  # Copied at each replay. A graph holds the others' addresses.
    statistics: frozenset[int]  # Updated in place by a step.
    counters: frozenset[int]

    @classmethod
    def from_plan(cls, plan: ExecutionPlan) -> "InputRoles":
        activations, statistics, operands = (set[int | None]() for _ in range(3))
        for step in plan.steps:
            problem = step.plan.problem
            operands.update(step.operands)
            statistics.update(step.operands[index] for index in problem.mutated_indices)
            names = step.op.operand_names or ("x",) * len(step.operands)  # As for `cat`.
            for value, name, spec in zip(step.operands, names, problem.operands, strict=True):
                if spec and (name in ("x", "target") or (name != "weight" and len(spec.shape) > 1)):
                    activations.add(value)
        inputs = frozenset(index for index, spec in enumerate(plan.input_specs) if spec)
        activations -= plan.constants.keys()
        return cls(inputs & activations, inputs & statistics, inputs - operands)


def _get_tolerance(plan: ExecutionPlan) -> float:
    """cuDNN may sum with atomics. Every later step may then round differently, to its precision."""
    if gpu.is_deterministic():
        return 0
    epsilons = (torch.finfo(step.plan.problem.dtype).eps for step in plan.steps)
    return max(_TF32_EPSILON, *epsilons) * math.sqrt(len(plan.steps))


class CapturedPlan(ExecutionPlan):
    """The caller of `run_forward` holds a lease on `entry`. Its last saved tensor is another.

    Callers receive copies of the output and the gradients. Autograd saves the caller's own inputs
    and output, so it checks their versions as usual, and the graph's static tensors for the rest.
    """

    def __init__(
        self,
        plan: ExecutionPlan,
        roles: InputRoles,
        inputs: Sequence[Any],
        entry: graph_cache.CacheEntry,
    ) -> None:
        vars(self).update(vars(plan))
        del self.run_forward  # It would hide the method.
        self.is_large = False  # A partial backward pass replays the whole graph.
        self.entry, self._source, self._lock = entry, plan, threading.Lock()
        # Results are matched to inputs by identity, and one tensor may be several inputs. The
        # counters keep their identity, by which the program finds a duplicate among them.
        distinct = [t if i in roles.counters else t.detach() for i, t in enumerate(inputs)]
        interface = ProgramInterface(
            copied_inputs=roles.activations,
            updated_inputs=roles.statistics | roles.counters,
            returned_count=1,
            tolerance=_get_tolerance(plan),
        )
        graph_capture, max_bytes = graph_cache.prepare_capture(self.device)
        forward = CapturedProgram(graph_capture, plan.run_forward, distinct, interface, max_bytes)
        entry.programs[_FORWARD] = forward
        if self.is_training:
            self._index_saved_tensors(forward, roles)

    def _index_saved_tensors(self, forward: CapturedProgram, roles: InputRoles) -> None:
        """Each result is taken from (output, handle, lease, *inputs, *static results)."""
        results, returned_inputs = forward.results, forward.returned_inputs
        input_start = 3
        static_start = input_start + len(self.input_specs)
        self._static_indices: list[int] = []
        self._parameter_mask = [False] * len(results)
        sources = [0, 1]
        for index in range(_SAVED_START, len(results)):
            if index in returned_inputs:
                sources.append(input_start + returned_inputs[index])
                self._parameter_mask[index] = returned_inputs[index] not in roles.activations
            elif results[index] is results[0]:
                sources.append(0)
            else:
                sources.append(static_start + index)
                self._static_indices.append(index)
        self._gather_results = operator.itemgetter(*sources, 2)

    def run_forward(self, inputs: list[Any]) -> Any:
        entry = self.entry
        forward, entry.last_use = entry.programs[_FORWARD], graph_cache.get_timestamp()
        outputs = forward.replay(inputs)
        if not self.is_training:
            return outputs
        handle = None if forward.results[1] is None else forward.results[1].detach()
        return self._gather_results(
            (*outputs, handle, entry.make_lease(), *inputs, *forward.results)
        )

    def restrict_gradients(self, input_mask: tuple[bool, ...]) -> ExecutionPlan:
        """The steps say which saved tensors must be unchanged. The graph stays the same."""
        plan = copy.copy(self)
        plan.steps = self._source.restrict_gradients(input_mask).steps
        return plan

    def copy_static_tensors(self, tensors: Sequence[Any]) -> list[Any]:
        """Returns the arguments of a backward pass, which may then keep or overwrite them."""
        copies = list(tensors[:-1])
        for index in self._static_indices:
            copies[index] = copies[index].clone()
        return copies

    def run_backward(self, signature: Hashable, tensors: list[Any], frees_saved: bool) -> Tensors:
        if tensors[0] is not None and tensors[1] is None and not gpu.is_capturing():
            # An assignment to `.data` may have moved a parameter since the forward pass.
            parameters = itertools.compress(tensors, self._parameter_mask)
            key = signature, frees_saved, *map(Tensor.data_ptr, parameters)
            with self._lock:  # With `retain_graph`, two threads may share the lease.
                if key not in self.entry.programs:
                    self._capture_backward(key, tensors, frees_saved)
                if backward := self.entry.programs.get(key):
                    return backward.replay(tensors)  # type: ignore[return-value]
        copies = self.copy_static_tensors(tensors)
        return self._source.run_backward(get_signature(copies), copies, frees_saved)

    def _capture_backward(self, key: Hashable, tensors: list[Any], frees_saved: bool) -> None:
        """A forward graph without its backward graph is retired, as it would cost copies."""
        entry = self.entry
        if entry.is_retired or len(entry.programs) > _MAX_BACKWARD_GRAPH_COUNT:
            return
        forward = entry.programs[_FORWARD]
        arguments = tensors[:-1]
        for index in range(_SAVED_START, len(arguments)):
            if not self._parameter_mask[index]:
                input_index = forward.returned_inputs.get(index, -1)
                arguments[index] = forward.static_inputs.get(input_index, forward.results[index])
        interface = ProgramInterface(
            copied_inputs=[0],
            scratch_inputs=self._static_indices if frees_saved else (),
            tolerance=_get_tolerance(self._source),
        )
        program = functools.partial(
            self._source.run_backward, get_signature(arguments), frees_saved=frees_saved
        )
        try:
            with entry.backoff.handle_failure():
                graph_capture, max_bytes = graph_cache.prepare_capture(self.device)
                entry.programs[key] = CapturedProgram(
                    graph_capture, program, arguments, interface, max_bytes
                )
        finally:
            entry.is_retired = key not in entry.programs
