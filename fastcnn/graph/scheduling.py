"""Moves torch's ops ahead of ours where they are independent, so that they do not split a plan.

A frozen batch norm, for one, computes its factors from its buffers between a conv and the multiply.
"""

from .ir import EXTERNAL_OPS, VIEW_OPS, Graph, Node, Value, list_inputs, updates_statistics

_ALIASING_OPS = ("pure", "opaque", *VIEW_OPS)


def hoist_external_nodes(graph: Graph) -> Graph:
    """The order among torch's ops stays as it is, and so does that among ours."""
    nodes: list[Node] = []
    pending: list[Node] = []  # Our nodes since the last of torch's that could not move.
    blocked: set[Value | None] = set()  # What they define or write.
    aliases: dict[Value, set[Value]] = {}  # The earlier values whose memory a value may share.
    for node in graph.nodes:
        sources = {root for value in list_inputs(node) for root in aliases.get(value, {value})}
        if node.in_place or node.op in _ALIASING_OPS:
            aliases[node.output] = sources | {node.output}
        if node.op not in EXTERNAL_OPS and not node.in_place:
            pending.append(node)
            blocked.add(node.output)
            if updates_statistics(node):
                written = node.operands["running_mean"], node.operands["running_var"], node.counter
                blocked.update(*(aliases.get(value, {value}) for value in written))  # type: ignore[arg-type]
            continue
        is_movable = node.options.get("is_movable") and not node.in_place
        if not (is_movable and blocked.isdisjoint(sources)):
            nodes += pending
            pending, blocked = [], set()
        nodes.append(node)
    return graph._replace(nodes=nodes + pending)
