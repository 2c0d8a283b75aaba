"""Converts a captured FX graph to fastcnn's IR."""

from collections import Counter
from typing import Any

import torch.nn.functional as F
from torch import fx

from .. import torch_private
from ..graph.expression import append_expression
from ..graph.ir import Graph, Node, Origin, Value
from ..torch_private import get_example_value
from . import fx_ops
from .fx_canonicalization import canonicalize
from .fx_grad_modes import annotate_grad_modes, is_unrecorded_write
from .fx_permuted_chains import convert_permuted_chains, permute_to_nchw


class FxImporter:
    """After the import, `calls` has the FX node of each value."""

    def __init__(self, graph: fx.Graph) -> None:
        annotate_grad_modes(graph)
        canonicalize(graph)
        self.calls: list[fx.Node] = list(graph.nodes)
        self._values = {call: value for value, call in enumerate(self.calls)}
        self._specs = [fx_ops.get_spec(call) for call in self.calls]
        self._permuted = convert_permuted_chains(graph)
        # For each value, the value of each FX node that its call takes.
        self.arguments: list[dict[fx.Node, Value]] = []
        self._storage_counts = Counter(
            get_example_value(call).untyped_storage()
            for call, spec in zip(self.calls, self._specs, strict=True)
            if spec and not fx_ops.is_batch_counter_increment(call)
        )
        self._input_storage_counts = Counter(
            get_example_value(call).untyped_storage()
            for call, spec in zip(self.calls, self._specs, strict=True)
            if spec and call.op in ("placeholder", "get_attr")
        )

    def build_graph(self) -> Graph:
        graph = Graph([], [], [], self._specs, set())
        for value, (call, spec) in enumerate(zip(self.calls, self._specs, strict=True)):
            if spec and get_example_value(call).requires_grad:
                graph.differentiable.add(value)
            if spec and self._permuted.get(call):
                self._specs[value] = permute_to_nchw(spec)
        # Maps a value to the in-place call that modified it, or to the value that it equals.
        replacements: dict[Value, Value] = {}
        counter = None
        for value, call in enumerate(self.calls):
            self.arguments.append({})
            for argument in call.all_input_nodes:
                current = self._values[argument]
                while current in replacements:
                    current = replacements[current]
                self.arguments[value][argument] = current
            if call.op in ("placeholder", "get_attr"):
                graph.inputs.append(value)
            elif call.op == "output":
                graph.outputs.extend(self.arguments[value].values())
            elif self._is_counter_of_next_call(call):
                (counter,) = self.arguments[value].values()
            elif call in self._permuted and self._permuted[call] is None:
                (replacements[value],) = self.arguments[value].values()
            else:
                self._append_call(graph, call, counter)
                counter = None
                if graph.nodes[-1].in_place:
                    replacements[graph.nodes[-1].operands["x"]] = value  # type: ignore[index]
        return graph

    def _is_counter_of_next_call(self, call: fx.Node) -> bool:
        """The increment then moves with its batch norm, so nothing else may read the counter."""
        if not fx_ops.is_batch_counter_increment(call) or call.next.target is not F.batch_norm:
            return False
        (counter,) = call.all_input_nodes
        is_unshared = self._storage_counts[get_example_value(counter).untyped_storage()] == 1
        return is_unshared and fx_ops.convert_call(call.next) is not None

    def _reads_aliased_input(self, call: fx.Node) -> bool:
        """The IR does not show that two inputs share memory, as a buffer and its view do."""
        return any(
            self._input_storage_counts[get_example_value(argument).untyped_storage()] > 1
            for argument in call.all_input_nodes
            if self._specs[self._values[argument]]
        )

    def _append_call(self, graph: Graph, call: fx.Node, counter: Value | None) -> None:
        value = self._values[call]
        arguments: dict[Any, Value] = self.arguments[value]
        expression = self._permuted.get(call) or fx_ops.convert_call(call)
        source = fx_ops.get_first_argument(call)
        if expression and expression.in_place and is_unrecorded_write(call, source):
            expression = None
        origin = Origin(fx_ops.get_name(call), torch_private.get_module_path(call), value)
        if expression is None or not (
            call in self._permuted or fx_ops.is_worth_converting(expression)
        ):
            node = _make_external_node(call, arguments, self._reads_aliased_input(call))
            graph.nodes.append(node._replace(output=value, origins=(origin,)))
            return
        start = len(graph.nodes)
        append_expression(expression._replace(output=value), graph, arguments.get)
        for index, node in enumerate(graph.nodes[start:], start):
            # FX has its own list class, which the strict parsers of options would refuse.
            options = {k: tuple(v) if isinstance(v, list) else v for k, v in node.options.items()}
            graph.nodes[index] = node._replace(
                options=options,
                counter=counter if node.op == "batch_norm" else None,
                origins=(origin._replace(name=node.options.get("activation", node.op)),),
            )


def _make_external_node(call: fx.Node, arguments: dict[Any, Value], reads_alias: bool) -> Node:
    op = fx_ops.classify_call(call)
    operands: dict[str, Any] = {argument.name: value for argument, value in arguments.items()}
    source = fx_ops.get_first_argument(call)
    in_place = op == "layout_agnostic" and fx_ops.is_in_place(call)
    if in_place and get_example_value(source) is not None:
        operands = {f"{key}_": operand for key, operand in operands.items()}
        operands["x"] = operands.pop(f"{source.name}_")
    elif in_place:
        op, in_place = "opaque", False
    options = {
        "concatenates": op == "layout_agnostic" and call.target in fx_ops.CONCATENATIONS,
        # A method that is not in place may still draw, as `bernoulli` does.
        "is_movable": op != "opaque" and not (reads_alias or fx_ops.is_random(call)),
    }
    return Node(op, operands, options, in_place=in_place)
