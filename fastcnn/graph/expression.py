"""A converter may return an expression: a node of which some operands are nodes."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .converters import resolve_same_padding
from .ir import Graph, Node, Value, list_inputs
from .lowering import infer_spec
from .op_table import OPS


def list_leaves(expression: Node) -> list[Any]:
    leaves = []
    for operand in expression.operands.values():
        leaves += list_leaves(operand) if isinstance(operand, Node) else [operand]
    return [leaf for leaf in leaves if leaf is not None]


def append_expression(
    expression: Node, graph: Graph, get_value: Callable[[Any], Value | None] | None = None
) -> Value:
    """Appends the expression's nodes in execution order, and returns the value of its result.

    A node with no `output` gets a new value. `get_value` maps each leaf to its value.
    """
    operands: dict[str, Value | None] = {}
    for name, operand in expression.operands.items():
        if isinstance(operand, Node):
            operand = operand._replace(origins=expression.origins)
            operands[name] = append_expression(operand, graph, get_value)
        else:
            operands[name] = operand if get_value is None else get_value(operand)
    node = resolve_same_padding(expression._replace(operands=operands), graph.specs)
    if node.output < 0:
        node = node._replace(output=len(graph.specs))
        is_known = all(graph.specs[value] for value in list_inputs(node))
        graph.specs.append(infer_spec(node, graph.specs) if is_known else None)  # type: ignore[arg-type]
        if any(value in graph.differentiable for value in list_inputs(node)):
            graph.differentiable.add(node.output)
    graph.nodes.append(node)
    return node.output


def run_expression(expression: Node) -> Tensor:
    """Runs an expression whose leaves are tensors, as eager calls."""
    arguments = {
        name: run_expression(operand) if isinstance(operand, Node) else operand
        for name, operand in expression.operands.items()
    }
    return OPS[expression.op].function(**arguments, **expression.options)
