"""Runs a call of a snapshot with its weights as constants, and records it for replay.

A call can be replayed if it is a pure function of its arguments: one graph that Dynamo captured,
or a chain of graphs from the Sequential importer. A replay evaluates no guard on the model.
"""

import collections
import functools
import operator
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from ..graph.compiled_graph import FrozenGraph, GraphInterceptor
from ..graph.ir import Node, Value
from ..nn.sequential_importer import run_layers
from ..runtime.guards import current_observer
from ..runtime.plan_cache import Runner
from .frozen_weights import FrozenWeights, get_compiled_graph
from .model import Accelerator
from .rewrite import rewrite
from .weight_expressions import is_written, split_weight_expressions

# Takes the positional arguments of a call, followed by the values of its keyword arguments.
Replay = Callable[[Sequence[Any]], Any]


class _GraphCall(NamedTuple):
    run: Callable[[list[Any]], Any]  # May empty the list.
    inputs: Sequence[Any]
    result: Any  # A tensor, or a tuple of an FX graph's outputs.


class Recording:
    def __init__(self, weights: FrozenWeights, arguments: Sequence[Any]) -> None:
        self.weights, self.arguments = weights, arguments
        self.calls: list[_GraphCall] = []
        self.is_impure = False  # The model's own code ran, or a graph wrote to a weight.
        self.is_replayable = True

    @property
    def may_have_written(self) -> bool:
        return self.is_impure or not self.calls

    def record_call(self, call: Callable[[], Any]) -> Any:
        token = _current_recording.set(self)
        try:
            return call()
        finally:
            _current_recording.reset(token)

    def run_partition(self, graph: FrozenGraph, tensors: Sequence[Tensor]) -> Tensor:
        runner, is_cacheable = graph.get_runner(tensors)
        self.is_replayable &= is_cacheable
        self.calls.append(_GraphCall(runner, tensors, runner(list(tensors))))
        result: Tensor = self.calls[-1].result
        return result

    def run_fx_graph(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Sequence[Any]:
        module = self.weights.freeze_graph(module, inputs)
        *placeholders, last, output = module.graph.nodes
        graph = get_compiled_graph(last)
        is_one_partition = graph and all(call.op == "placeholder" for call in placeholders)
        if is_one_partition and tuple(output.args[0]) == (last,):
            values = dict(zip(placeholders, inputs, strict=True))
            return (self.run_partition(graph, [values[call] for call in last.args]),)
        forward = torch.no_grad()(module.forward)  # The mode of this call, whose plans are cached.
        outputs = forward(*inputs)
        self.calls.append(_GraphCall(lambda values: forward(*values), inputs, outputs))
        copy_if_aliased = self.weights.copy_if_aliased
        return tuple(copy_if_aliased(y) if isinstance(y, Tensor) else y for y in outputs)

    def make_replay(self, result: Any) -> Replay | None:
        """Returns None unless the graphs alone lead from the arguments to `result`."""
        if self.may_have_written or not self.is_replayable:
            return None
        stages, sources = [], self.arguments
        for call in self.calls:
            stages.append(self._bind_inputs(call, sources))
            sources = (call.result,) if isinstance(call.result, Tensor) else call.result
        if len(stages) == 1 and result is self.calls[0].result:
            return stages[0]
        build_result = _make_result_builder(result, sources)
        if build_result is None or None in stages:
            return None
        return functools.partial(_replay_stages, stages, build_result)

    def _bind_inputs(self, call: _GraphCall, sources: Sequence[Any]) -> Any:
        """Returns the call as a function of `sources`, or None if it reads another tensor."""
        template, substitutions = list(call.inputs), []
        for index, value in enumerate(call.inputs):
            if not isinstance(value, Tensor) or id(value) in self.weights.constants:
                continue  # A number is a size, which the signature determines.
            matches = [i for i, source in enumerate(sources) if source is value]
            if len(matches) != 1:
                return None
            template[index] = None
            substitutions.append((index, matches[0]))
        # Dynamo passes one tensor for two arguments that are the same.
        tensor_ids = [id(source) for source in sources if isinstance(source, Tensor)]
        if len(set(tensor_ids)) < len(tensor_ids):
            return None
        run = call.run

        def replay_call(values: Sequence[Any]) -> Any:
            inputs = template.copy()
            for input_index, value_index in substitutions:
                inputs[input_index] = values[value_index]
            return run(inputs)

        return replay_call


def _replay_stages(stages: Sequence[Replay], build_result: Replay, values: Sequence[Any]) -> Any:
    for stage in stages:
        result = stage(values)
        values = (result,) if isinstance(result, Tensor) else result
    return build_result(values)


def _make_result_builder(result: Any, outputs: Sequence[Any]) -> Replay | None:
    """Returns a function that builds `result` from `outputs`, if it holds nothing else."""
    if isinstance(result, Tensor):
        indices = [index for index, output in enumerate(outputs) if output is result]
        return operator.itemgetter(indices[0]) if len(indices) == 1 else None
    if result is None:
        return lambda values: None
    container = type(result)
    is_mapping = container in (dict, collections.OrderedDict)
    if not (container in (tuple, list) or (is_mapping and all(type(k) is str for k in result))):
        return None
    keys = list(result) if is_mapping else []
    builders: list[Any] = [
        _make_result_builder(item, outputs) for item in (result.values() if is_mapping else result)
    ]
    if None in builders:
        return None

    def build_container(values: Sequence[Any]) -> Any:
        items = [build(values) for build in builders]
        return container(zip(keys, items, strict=True) if is_mapping else items)

    return build_container


_current_recording: ContextVar[Recording | None] = ContextVar("fastcnn_recording", default=None)


class ObservedAccelerator(Accelerator):
    def descend(self, *args: Any, **kwargs: Any) -> Any:
        if (recording := _current_recording.get()) is not None:
            recording.is_impure = True
        return super().descend(*args, **kwargs)


def fastcnn_frozen(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """Dynamo's backend for a snapshot."""
    placeholders = [call for call in module.graph.nodes if call.op == "placeholder"]
    written_indices = [index for index, call in enumerate(placeholders) if is_written(call)]
    first = _current_recording.get()
    weights = first.weights.constants if first and not first.is_impure else {}
    is_weight = [id(value) in weights for value in example_inputs]
    expressions = None
    if not any(is_weight[index] for index in written_indices):
        expressions = split_weight_expressions(module, is_weight)
    rewrite(module)

    def run_graph(*inputs: Any) -> Any:
        recording = _current_recording.get()
        if recording and any(id(inputs[i]) in recording.weights.constants for i in written_indices):
            recording.is_impure = True
        if recording is None or recording.is_impure:
            return module.forward(*inputs, *(expressions.forward(*inputs) if expressions else ()))
        folded = recording.weights.evaluate_once(expressions, inputs) if expressions else ()
        return recording.run_fx_graph(module, (*inputs, *folded))

    return run_graph


class _LayerRecorder(GraphInterceptor, TorchFunctionMode):
    """Runs the Sequential importer's graphs, and detects any tensor operation between them."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self.recording: Any = recording
        self.is_in_graph = False

    def get_path(self, module: nn.Module) -> str:
        return ""

    def observe_plan(self, plan: object, runner: Runner) -> Runner:
        return runner

    def run_graph(
        self, nodes: Sequence[Node], inputs: Sequence[Value], tensors: list[Tensor]
    ) -> Tensor:
        values, constants = (
            dict(zip(inputs, tensors, strict=True)),
            self.recording.weights.constants,
        )
        own = {value: constants[id(t)] for value, t in values.items() if id(t) in constants}
        graph = FrozenGraph(nodes, own)
        token, self.is_in_graph = current_observer.set(None), True
        try:
            result: Tensor = self.recording.run_partition(graph, [values[v] for v in graph.inputs])
            return result
        finally:
            current_observer.reset(token)
            self.is_in_graph = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if not self.is_in_graph and isinstance(result, Tensor):
            self.recording.is_impure = True
        return result


def record_layers(recording: Recording, model: nn.Module) -> Any:
    """Runs a model that holds only layers that the Sequential importer knows."""
    recorder = _LayerRecorder(recording)
    token = current_observer.set(recorder)
    try:
        with recorder:
            return run_layers((model,), recording.arguments[0])
    finally:
        current_observer.reset(token)
        recorder.recording = None  # The keys of `cached_runners` may hold the recorder.
