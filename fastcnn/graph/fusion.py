"""Replaces each sequence of nodes that one kernel implements by one node."""

from typing import Any

from ..activations import is_gradient_from_output
from ..problems import Epilogue
from .ir import (
    AFFINE_OPS,
    EXTERNAL_OPS,
    Graph,
    Node,
    OpType,
    Value,
    find_private_values,
    find_users,
    has_plain_layout,
    has_unknown_strides,
    is_ambiguous_channels_last,
    updates_statistics,
)
from .one_dimensional import elide_views
from .scheduling import hoist_external_nodes

_MAX_PATTERN_LENGTH = 5
_ZERO, _ONE, _TWO = ((size, (size, size), [size, size]) for size in range(3))


def _find_fusible_values(graph: Graph) -> set[Value]:
    ambiguous = [node for node in graph.nodes if is_ambiguous_channels_last(graph, node)]
    unfusible = {value for node in ambiguous for value in (node.output, *node.operands.values())}
    return find_private_values(graph) - unfusible


def _remove_in_place_writes(graph: Graph) -> Graph:
    """An in-place op on a private value may as well return a new tensor, unless that would replace
    unusual size-1 strides by canonical ones."""
    unusual = {
        value
        for value, spec in enumerate(graph.specs)
        if spec is not None and 1 in spec.shape and not spec.has_plain_layout
    }
    replaceable = _find_fusible_values(graph) - unusual
    nodes = []
    for node in graph.nodes:
        source: Any = node.operands.get("x")
        if node.op == "activation" and has_unknown_strides(node, graph.specs[source]):
            node = node._replace(op="aten_activation")
        elif node.in_place and node.op != "layout_agnostic" and source in replaceable:
            node = node._replace(in_place=False)
        nodes.append(node)
    return graph._replace(nodes=nodes)


def fuse(graph: Graph) -> Graph:
    """Also removes what would separate a pattern's members, or the nodes of one plan."""
    graph = _fuse_patterns(elide_views(_remove_in_place_writes(graph)))
    return hoist_external_nodes(_adopt_adds(graph))


def _fuse_patterns(graph: Graph) -> Graph:
    """A fused node runs where its last member stood."""
    nodes = graph.nodes
    private = _find_fusible_values(graph)
    successors = _find_successors(graph, private)
    fused: dict[int, Node | None] = {}  # By index. Members but the last are None.
    for start in range(len(nodes)):
        if start in fused:
            continue
        indices = [start]
        while len(indices) < _MAX_PATTERN_LENGTH and indices[-1] in successors:
            successor = successors[indices[-1]]
            # The nodes in between may read the statistics that an earlier member updates.
            is_writer = any(updates_statistics(nodes[index]) for index in indices)
            if successor in fused or (is_writer and successor > indices[-1] + 1):
                break
            indices.append(successor)
        node, length = _match([nodes[index] for index in indices], graph, private)
        for index in indices[: length - 1]:
            fused[index] = None
        fused[indices[length - 1]] = node
    ordered = [fused[index] for index in range(len(nodes))]
    return graph._replace(nodes=[node for node in ordered if node is not None])


def _convert_add(add: Node) -> Node:
    operands = {"x": add.operands["x"], "residual": add.operands["other"]}
    return add._replace(op="scale", operands=operands)


def _adopt_adds(graph: Graph) -> Graph:
    """An unfused add of a result of ours runs as a scale without factors, and stays in the plan."""
    nodes: list[Node] = []
    own_values: set[Value | None] = set()
    for node in graph.nodes:
        if node.op == "add" and not (
            node.in_place or own_values.isdisjoint(node.operands.values())
        ):
            x, spec = node.operands["x"], graph.specs[node.output]
            is_plain = spec and len(spec.shape) == 4 and not spec.is_layout_ambiguous
            if is_plain and has_plain_layout(graph, x):
                node = _convert_add(node)
        if node.op not in EXTERNAL_OPS:
            own_values.add(node.output)
        nodes.append(node)
    return graph._replace(nodes=nodes)


def _find_successors(graph: Graph, private: set[Value]) -> dict[int, int]:
    """Maps a node's index to that of its only user, if the node may be delayed until then."""
    users = find_users(graph.nodes, graph.outputs)
    has_side_effect = [
        node.op == "opaque" or node.in_place or updates_statistics(node) for node in graph.nodes
    ]
    successors = {}
    for index, node in enumerate(graph.nodes):
        if node.output not in private or node.in_place:
            continue
        user_index = users[node.output][0]
        if user_index == len(graph.nodes):
            continue
        user = graph.nodes[user_index]
        is_main_input = user.operands.get("x") == node.output
        # A fused add keeps its input's layout, and torch's add its first operand's.
        if user.op == "add":
            is_main_input = graph.specs[node.output] == graph.specs[user.output]
        may_delay = user_index == index + 1 or not any(has_side_effect[index:user_index])
        if is_main_input and may_delay and not user.in_place:
            successors[index] = user_index
    return successors


def _is_relu(node: Node | None) -> bool:
    return node is not None and node.op == "activation" and node.options["activation"] == "relu"


def _commutes_with_relu(node: Node | None) -> bool:
    """A dilated window can hold only padding. Its maximum is -inf, which a later ReLU clears."""
    return node is not None and node.op == "max_pool" and node.options["dilation"] in _ONE


def _get_pool_epilogue(node: Node | None) -> Epilogue | None:
    """Returns the conv epilogue that ends in this node, if it is a 2x2 pool of stride 2."""
    if node is None or not (node.op == "avg_pool" or _commutes_with_relu(node)):
        return None
    options = node.options
    is_2x2 = options["kernel_size"] in _TWO and options["stride"] in _TWO
    if not is_2x2 or options["padding"] not in _ZERO or options["ceil_mode"]:
        return None
    if node.op == "max_pool":
        return "max"
    if options["divisor_override"] in (None, 4):
        return "avg"
    return "sum" if options["divisor_override"] == 1 else None


def _merge(members: list[Node], main: Node, **options: Any) -> tuple[Node, int]:
    """Returns `main` with more options, from the first member's input to the last one's output."""
    node = main._replace(
        operands=main.operands | {"x": members[0].operands["x"]},
        options=main.options | options,
        output=members[-1].output,
        origins=tuple(origin for member in members for origin in member.origins),
    )
    return node, len(members)


def _match(chain: list[Node], graph: Graph, private: set[Value]) -> tuple[Node, int]:
    """Returns the node for the longest pattern at the start of `chain`, and its length."""
    first = chain[0]
    second = chain[1] if len(chain) > 1 else None
    third = chain[2] if len(chain) > 2 else None
    if second is None:
        return first, 1
    if first.op == "conv":
        if second.op == "batch_norm":
            return _match_conv_bn(chain, graph)
        if second.op in ("group_norm", "instance_norm", "layer_norm"):
            return first._replace(options=first.options | {"allow_inexact_zeros": True}), 1
        if _is_relu(second) and _get_pool_epilogue(third):
            return _merge(chain[:3], first, epilogue=_get_pool_epilogue(third))
        if _get_pool_epilogue(second) == "max" and _is_relu(third):
            return _merge(chain[:3], first, epilogue="max")
        # A max pool applies the ReLU for less: it has fewer outputs, and saves a mask anyway.
        if _is_relu(second) and not _commutes_with_relu(third):
            return _merge(chain[:2], first, epilogue="relu")
        if not _is_relu(second):
            return _match_conv_affine(chain, graph, private)
    elif first.op in AFFINE_OPS:
        if first.op == "scale" and first.operands["x"] not in private:
            chain = _drop_recomputed_activation(chain, graph)
        return _match_affine(chain, graph, first.operands["x"])
    elif first.op == "add" and second.op == "activation":
        operands = {"x": first.operands["x"], "residual": first.operands["other"]}
        return _merge(chain[:2], second._replace(operands=operands))
    elif first.op == "linear" and _is_relu(second):
        return _merge(chain[:2], first, relu=True)
    elif first.op == "log_softmax" and second.op == "nll_loss":
        return _merge(chain[:2], second._replace(op="cross_entropy"))
    elif first.op == "max_pool" and _is_relu(second):
        return _merge(chain[:2], first, relu=True)
    elif (
        _is_relu(first)
        and _commutes_with_relu(second)
        # The two read other strides differently, so only stock's order gives its layout.
        and has_plain_layout(graph, first.operands["x"])
    ):
        return _merge(chain[:2], second, relu=True)
    return first, 1


def _drop_recomputed_activation(chain: list[Node], graph: Graph) -> list[Node]:
    """Fused, its gradient would read the scale's input, which torch lets a caller overwrite."""
    for index, node in enumerate(chain):
        is_differentiable = node.op == "activation" and node.output in graph.differentiable
        if is_differentiable and not is_gradient_from_output(node.options["activation"]):
            return chain[:index]
    return chain


def _match_affine(chain: list[Node], graph: Graph, source: Value | None) -> tuple[Node, int]:
    """A norm or a scale, an optional add and an optional activation. `source` is the pattern's
    input."""
    node, length = chain[0], 1
    if len(chain) > 1 and "scale" in node.operands and "shift" in chain[1].operands:
        node, length = _merge(chain[:2], node._replace(operands=chain[1].operands | node.operands))
    if len(chain) > length and chain[length].op == "add":
        summands = chain[length].operands
        residual = summands["other"] if summands["x"] == node.output else summands["x"]
        # A sum of gradients has the layout of its first term, which must be the add's.
        if residual != source or residual not in graph.differentiable:
            with_residual = node._replace(operands=node.operands | {"residual": residual})
            node, length = _merge(chain[: length + 1], with_residual)
    if len(chain) > length and chain[length].op == "activation":
        parts = node, chain[length]
        node, length = _merge(chain[: length + 1], node._replace(parts=parts), **parts[1].options)
    return node, length


def _merge_conv(chain: list[Node], op: OpType, tail: Node, **options: Any) -> tuple[Node, int]:
    """Returns the node for the conv that starts `chain`, and `tail`, which stands for the rest."""
    conv, renamed = chain[0], {"weight": "scale", "bias": "shift"}
    operands = {renamed.get(name, name): value for name, value in tail.operands.items()}
    node = tail._replace(op=op, operands=operands | conv.operands, parts=(conv, tail))
    return _merge(chain, node, **conv.options, **options)


def _match_conv_bn(chain: list[Node], graph: Graph) -> tuple[Node, int]:
    norm, length = _match_affine(chain[1:], graph, chain[0].operands["x"])
    op: OpType = "conv_bn_training" if norm.options["training"] else "conv_bn_inference"
    return _merge_conv(chain[: length + 1], op, norm)


def _match_conv_affine(chain: list[Node], graph: Graph, private: set[Value]) -> tuple[Node, int]:
    """In inference, a conv applies a scale, a shift, an add and any activation as it stores."""
    conv = chain[0]
    tail, length = _match(chain[1:], graph, private)
    spec = graph.specs[tail.output]
    if tail.op == "add":
        tail = _convert_add(tail)
    is_supported = spec and len(spec.shape) == 4 and spec.device.type == "cpu"
    if tail.op not in ("scale", "activation") or tail.output in graph.differentiable:
        return conv, 1
    if not is_supported or not has_plain_layout(graph, conv.output):
        return conv, 1
    if tail.operands["x"] != conv.output:  # The conv's result is the second summand.
        tail = tail._replace(operands={"x": conv.output, "residual": tail.operands["x"]})
    options = {"training": False, "momentum": 0.0, "eps": 0.0, "has_norm": False}
    return _merge_conv(chain[: length + 1], "conv_bn_inference", tail, **options)
