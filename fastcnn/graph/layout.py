"""Assigns each conv's output layout, and converts back to stock's where the layout could show.

A value is *visible* if it leaves the graph or reaches an op that may read its strides. It and its
gradient have stock's strides. Any other value may be in another layout.
"""

from ..backends import has_gpu_backend
from .ir import (
    CONV_OPS,
    VIEW_OPS,
    Graph,
    Node,
    Value,
    find_private_values,
    has_plain_layout,
    is_ambiguous_channels_last,
    make_view_node,
)

# What a value's users ask of its layout. Among several constraints, the largest holds.
ANY, CONTIGUOUS, STOCK, CHANNELS_LAST, VISIBLE = range(5)

# With this many output channels, a CPU conv has a channel in each SIMD lane, as does the next.
_MIN_CHANNELS_LAST_CHANNELS = 16
# The gradient of the main input of these has that input's own layout.
_LAYER_OPS = (
    *(*CONV_OPS, "conv_transpose", "linear", "batch_norm", "cross_entropy"),
    *("group_norm", "instance_norm", "layer_norm"),
    *("max_pool", "avg_pool", "adaptive_avg_pool", *VIEW_OPS),
)
_SHRINKING_OPS = ("adaptive_avg_pool", "reduction", "cross_entropy")
_LAYOUT_SENSITIVE_OPS = ("metadata_query", "pure", "opaque", "pad")
_KEEPS_LAYOUT = {"keeps_layout": True}


def assign_layouts(graph: Graph) -> Graph:
    private = find_private_values(graph)
    agnostic = {
        node.output
        for node in graph.nodes
        if node.op not in _LAYOUT_SENSITIVE_OPS
        and has_plain_layout(graph, node.output)
        # A flatten may return a view, through which a write would reach the other users.
        and (node.op != "flatten" or node.operands["x"] in private)
    }
    pinned = _find_pinned_values(graph, agnostic)
    agnostic -= {node.output for node in graph.nodes if node.op not in CONV_OPS} & pinned
    constraints = _propagate_constraints(graph, agnostic, pinned)
    mispredicted = _find_mispredicted_values(graph)
    may_convert = not (
        mispredicted or any(is_ambiguous_channels_last(graph, node) for node in graph.nodes)
    )

    specs, nodes = list(graph.specs), []
    converted: set[Value | None] = set()  # Values that may be in another layout than stock's.
    for node in graph.nodes:
        spec = specs[node.output]
        if node.output not in agnostic or spec is None or node.op in VIEW_OPS:
            nodes.append(node)
            continue
        is_converted = any(value in converted for value in node.operands.values())
        # Fused ops read unusual strides otherwise than their members do one by one.
        may_reorder = node.op in ("activation", "max_pool") and node.output not in mispredicted
        is_converted |= may_reorder and not has_plain_layout(graph, node.operands["x"])
        constraint = constraints.get(node.output, ANY)
        if node.op in CONV_OPS and len(spec.shape) == 4:
            if constraint == ANY and _prefers_channels_last(graph, node):
                constraint = CHANNELS_LAST
            output_channels_last = None
            if may_convert and constraint in (CONTIGUOUS, CHANNELS_LAST):
                output_channels_last = constraint == CHANNELS_LAST
            elif is_converted and constraint != ANY:
                output_channels_last = spec.is_channels_last
            if output_channels_last is not None:
                node = node._replace(
                    options=node.options | {"output_channels_last": output_channels_last}
                )
                is_converted = output_channels_last != spec.is_channels_last
        elif node.op in ("group_norm", "instance_norm"):  # torch's may return NCHW for any input.
            x = node.operands["x"]
            is_internal = x in agnostic and constraints[x] != VISIBLE
            if may_convert and is_internal and constraint in (ANY, CHANNELS_LAST):
                node, is_converted = node._replace(options=node.options | _KEEPS_LAYOUT), True
        if is_converted and constraint == VISIBLE and len(spec.shape) == 4:
            # All users get the copy, so that a write by one is still seen by the others.
            specs.append(spec)
            nodes.append(_rename_output(node, len(specs) - 1))
            conversion = make_view_node(len(specs) - 1, channels_last=spec.is_channels_last)
            nodes.append(conversion._replace(output=node.output))
            continue
        nodes.append(node)
        if is_converted:
            converted.add(node.output)
    return graph._replace(nodes=nodes, specs=specs)


def _find_mispredicted_values(graph: Graph) -> set[Value]:
    """Returns the values whose fake tensor may be in another layout than the real one, so that
    stock's layout cannot be restored: from a batch norm of unusual strides onwards."""
    values: set[Value] = set()
    for node in graph.nodes:
        is_unusual = node.op == "batch_norm" and not has_plain_layout(graph, node.operands["x"])
        if is_unusual or not values.isdisjoint(node.operands.values()):
            values.add(node.output)
    return values


def _rename_output(node: Node, output: Value) -> Node:
    parts = (*node.parts[:-1], _rename_output(node.parts[-1], output)) if node.parts else ()
    return node._replace(output=output, parts=parts)


def _prefers_channels_last(graph: Graph, conv: Node) -> bool:
    x, weight = graph.specs[conv.operands["x"]], graph.specs[conv.operands["weight"]]  # type: ignore[index]
    if x is None or weight is None or len(weight.shape) != 4:
        return False
    if has_gpu_backend(x.device, x.dtype):
        return True  # Tensor cores need the channels innermost.
    out_channels, channels_per_group = weight.shape[:2]
    is_depthwise = channels_per_group == 1 and conv.options["groups"] != 1
    return out_channels >= _MIN_CHANNELS_LAST_CHANNELS or is_depthwise


def _propagate_constraints(
    graph: Graph, agnostic: set[Value], pinned: set[Value]
) -> dict[Value | None, int]:
    constraints: dict[Value | None, int] = dict.fromkeys(graph.outputs, VISIBLE)
    for node in reversed(graph.nodes):
        if node.op == "metadata_query":
            continue
        if node.output not in agnostic:
            constraint = VISIBLE
        elif node.op in (*CONV_OPS, "conv_transpose"):
            constraint = CHANNELS_LAST if _prefers_channels_last(graph, node) else ANY
        elif node.op in _SHRINKING_OPS:
            constraint = ANY  # A copy of the result costs less than a slower conv.
        elif node.op in VIEW_OPS:
            constraint = CHANNELS_LAST if node.options.get("channels_last") else CONTIGUOUS
        else:
            constraint = constraints.get(node.output, ANY)
            constraint = STOCK if constraint == VISIBLE else constraint  # That saves a copy.
        for value in node.operands.values():
            constraints[value] = max(constraints.get(value, ANY), constraint)
    return constraints | dict.fromkeys(pinned, VISIBLE)


def _find_pinned_values(graph: Graph, agnostic: set[Value]) -> set[Value]:
    """Returns the values whose layout, or whose gradient's, reaches a visible value's gradient."""
    visible: set[Value | None] = {*graph.inputs, *graph.outputs}
    for node in graph.nodes:
        if node.output not in agnostic and node.op != "metadata_query":
            visible |= {node.output, *node.operands.values()}
    pinned = set()
    for node in graph.nodes:
        inheriting = _list_inheriting_operands(graph, node) if node.output in agnostic else []
        if any(value in visible and value in graph.differentiable for value in inheriting):
            pinned.add(node.output)
            # The gradient before a ReLU takes the layout of the ReLU's result.
            if node.options.get("activation") != "relu":
                visible.add(node.output)
    return pinned


def _list_inheriting_operands(graph: Graph, node: Node) -> list[Value | None]:
    """Returns the operands whose gradient's layout does not follow from their own."""
    if node.op in _LAYER_OPS:
        return [node.operands.get("residual")]
    specs = {value: graph.specs[value] for value in node.operands.values() if value is not None}
    images = {value: spec for value, spec in specs.items() if spec and len(spec.shape) == 4}
    result = graph.specs[node.output]
    is_concatenation = node.op == "cat" or node.options.get("concatenates")
    if len(images) == 1 or is_concatenation or result is None:
        return list(images)
    # The gradient of a broadcast operand is a sum, which is contiguous.
    return [value for value, spec in images.items() if spec.shape == result.shape]
