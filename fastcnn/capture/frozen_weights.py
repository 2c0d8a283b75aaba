"""A snapshot's tensors as constants, and the captured graphs that are specialized for them."""

import copy
from collections.abc import Hashable, Iterable, Sequence
from itertools import repeat
from typing import Any

from torch import Tensor, fx, nn

from .. import torch_private
from ..executor import Constant, ConstantPool
from ..graph.compiled_graph import CompiledGraph, FrozenGraph


def _get_storage_address(tensor: Tensor) -> int | None:
    is_dense = type(tensor) in (Tensor, nn.Parameter) and torch_private.is_materialized(tensor)
    return (tensor.untyped_storage().data_ptr() or None) if is_dense else None


class FrozenWeights:
    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self.constants: dict[int, Constant] = {}  # By the tensor's id.
        self._pool = ConstantPool()
        self._storages: set[int] = set()
        self._expression_results: dict[Hashable, list[Tensor]] = {}
        self._graphs: dict[Hashable, fx.GraphModule] = {}
        for tensor in tensors:
            self._add_constant(tensor)

    def _add_constant(self, tensor: Tensor) -> None:
        self.constants[id(tensor)] = Constant(tensor, self._pool)
        if address := _get_storage_address(tensor):
            self._storages.add(address)

    def evaluate_once(self, expressions: fx.GraphModule, inputs: Sequence[Any]) -> list[Tensor]:
        """Returns the results of a graph from `split_weight_expressions`, as new constants."""
        if expressions not in self._expression_results:
            results = [
                self._pool.get_or_compute((expressions, index), repeat(result).__next__).tensor
                for index, result in enumerate(expressions.forward(*inputs))
            ]
            for result in results:
                self._add_constant(result)
            self._expression_results[expressions] = results
        return self._expression_results[expressions]

    def copy_if_aliased(self, tensor: Tensor) -> Tensor:
        """A result must not let its caller write to a weight."""
        return tensor.clone() if _get_storage_address(tensor) in self._storages else tensor

    def freeze_graph(self, module: fx.GraphModule, inputs: Sequence[Any]) -> fx.GraphModule:
        """Returns a copy of a rewritten graph that calls a `FrozenGraph` for each partition."""
        key = module, *(id(value) if id(value) in self.constants else None for value in inputs)
        if key not in self._graphs:
            graph = copy.deepcopy(module.graph)
            placeholders = [call for call in graph.nodes if call.op == "placeholder"]
            constants: dict[Any, Constant] = {
                call: self.constants[id(value)]
                for call, value in zip(placeholders, inputs, strict=True)
                if id(value) in self.constants
            }
            for call in graph.nodes:
                if compiled := get_compiled_graph(call):
                    pairs = zip(compiled.inputs, call.args, strict=True)
                    own = {
                        value: constants[source] for value, source in pairs if source in constants
                    }
                    call.target = FrozenGraph(compiled.nodes, own).run
            self._graphs[key] = fx.GraphModule(module, graph)
        return self._graphs[key]


def get_compiled_graph(call: fx.Node) -> Any:
    owner = getattr(call.target, "__self__", None)
    return owner if isinstance(owner, CompiledGraph) else None
