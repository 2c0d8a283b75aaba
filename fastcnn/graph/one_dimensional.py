"""Runs ops on (N, C, L) sequences as ops on (N, C, 1, L) images.

An importer wraps each such node in views. `elide_views` then removes those between neighbours, so
that they fuse and may be channels-last, as 2-D nodes do.
"""

from collections.abc import Callable
from typing import Any

from ..problems import TensorSpec
from .ir import AFFINE_OPS, Graph, Node, Value, find_users, make_view_node

_TO_IMAGES = {2: (0, 1, None, None), 3: (0, 1, None, 2)}  # By rank.
_FROM_IMAGES = {2: (0, 1), 3: (0, 1, 3)}
_ELEMENTWISE_OPS = ("activation", "add", "dropout", "cat")


def wrap_in_views(node: Node, get_spec: Callable[[Any], TensorSpec | None]) -> Node | None:
    """Returns an expression in which `node` has 4-D operands, or None if torch must run it."""
    x = get_spec(node.operands["x"])
    if not node.is_1d and (node.op not in AFFINE_OPS or x is None or len(x.shape) == 4):
        return node
    if x is None or len(x.shape) not in ((3,) if node.is_1d else _TO_IMAGES) or not x.numel:
        return None
    rank = len(x.shape)
    views: dict[str, Any] = {"x": make_view_node(node.operands["x"], _TO_IMAGES[rank])}
    strided: TensorSpec | None = x  # The operand whose strides decide those of torch's result.
    if node.op in ("conv", "conv_transpose"):  # torch makes their input contiguous.
        strided = get_spec(node.operands["weight"])
        views["weight"] = make_view_node(node.operands["weight"], _TO_IMAGES[rank])
    if strided is None or len(strided.shape) != rank or not strided.is_dense(channels_last=False):
        return None
    node = node._replace(operands=node.operands | views, is_1d=False)
    return make_view_node(node, _FROM_IMAGES[rank])


def _is_view(node: Node, axes: tuple[int | None, ...]) -> bool:
    return node.op == "to_layout" and node.options["axes"] == axes


def _accepts_images(graph: Graph, node: Node) -> bool:
    if node.op == "flatten" or _is_view(node, _TO_IMAGES[3]):
        return True
    specs = [graph.specs[v] for v in (node.output, *node.operands.values()) if v is not None]
    # An add of images with an ambiguous layout joins no plan, so torch runs it on the sequences.
    if node.op == "add" and specs[0] and 1 in specs[0].shape[1:]:
        return False
    return (
        node.op in _ELEMENTWISE_OPS
        and not node.in_place
        and all(spec and len(spec.shape) == 3 and spec.is_dense(False) for spec in specs)
    )


def elide_views(graph: Graph) -> Graph:
    """A sequence is elided only if all its users take images. Otherwise part of its gradient would
    bypass its tensor hooks."""
    if not any(_is_view(node, _FROM_IMAGES[3]) for node in graph.nodes):
        return graph
    users = find_users(graph.nodes, graph.outputs)
    accepts_images = [*(_accepts_images(graph, node) for node in graph.nodes), False]
    specs, differentiable = list(graph.specs), set(graph.differentiable)
    images: dict[Value | None, Any] = {}  # Maps an elided value to the images that replace it.
    nodes: list[Node] = []

    def add_images(node: Node, sequence: Any) -> Value:
        spec: Any = specs[sequence]
        specs.append(spec.reshape((*spec.shape[:2], 1, spec.shape[2])))
        nodes.append(node._replace(output=len(specs) - 1))
        if sequence in differentiable:
            differentiable.add(len(specs) - 1)
        return len(specs) - 1

    for node in graph.nodes:
        if node.op in _ELEMENTWISE_OPS and any(v in images for v in node.operands.values()):
            operands = {
                name: images[value]
                if value in images
                else add_images(make_view_node(value, _TO_IMAGES[3]), value)
                for name, value in node.operands.items()
            }
            result = add_images(node._replace(operands=operands), node.output)
            node = make_view_node(result, _FROM_IMAGES[3])._replace(output=node.output)
        elif _is_view(node, _TO_IMAGES[3]) and node.operands["x"] in images:
            images[node.output] = images[node.operands["x"]]
            continue
        elif node.operands.get("x") in images:
            node = node._replace(operands=node.operands | {"x": images[node.operands["x"]]})
        if _is_view(node, _FROM_IMAGES[3]) and all(accepts_images[i] for i in users[node.output]):
            images[node.output] = node.operands["x"]
        else:
            nodes.append(node)
    return graph._replace(nodes=nodes, specs=specs, differentiable=differentiable)
