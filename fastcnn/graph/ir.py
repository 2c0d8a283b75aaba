"""The graph that both importers produce and all passes transform.

Values are integers and the passes use only lists and dicts, so that TorchDynamo can trace the
pipeline when `torch.compile` meets a `fastcnn.nn.Sequential`.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from ..problems import TensorSpec

Value = int

OpType = Literal[
    # Ops of fastcnn's. A node's operands and options are the arguments of its function in `ops`.
    "conv",
    "conv_bn_inference",
    "conv_bn_training",
    "conv_transpose",
    "linear",
    "batch_norm",
    "group_norm",
    "instance_norm",
    "layer_norm",  # Over the channels.
    "scale",
    "activation",
    "max_pool",
    "avg_pool",
    "adaptive_avg_pool",
    "upsample",
    "cat",  # Along the channels.
    "dropout",
    "cross_entropy",
    "flatten",  # Of all but the first dimension.
    "to_layout",  # See `make_view_node`.
    "pad",
    "aten_activation",  # One whose result's strides only torch's own function knows.
    # Ops that torch runs unless they are fused, or for an add, join a plan.
    "add",  # Of two different tensors of one shape and dtype.
    "log_softmax",  # Over the classes.
    "nll_loss",
    # Ops that torch always runs, by what is known of them.
    "layout_agnostic",  # Returns a new tensor, with the same values in any layout.
    "reduction",  # Likewise, and the result is small.
    "metadata_query",  # Reads neither the values nor the strides of its operands.
    "pure",  # Writes no tensor and changes no mode, but may read strides or return a view.
    "opaque",
]

CONV_OPS = ("conv", "conv_bn_inference", "conv_bn_training")
# Each has a residual and an activation.
AFFINE_OPS = ("batch_norm", "group_norm", "instance_norm", "layer_norm", "scale")
VIEW_OPS = ("flatten", "to_layout")
UNFUSED_OPS = ("add", "log_softmax", "nll_loss")
EXTERNAL_OPS = (*UNFUSED_OPS, "layout_agnostic", "reduction", "metadata_query", "pure", "opaque")


class Origin(NamedTuple):
    """An op of the user's model."""

    name: str
    module_path: str | None
    call_index: int = -1  # In the FX graph.


class Node(NamedTuple):
    op: OpType
    operands: dict[str, Value | None]  # "x" is the main input.
    options: dict[str, Any]
    output: Value = -1
    in_place: bool = False  # It overwrites operand "x", and returns that tensor.
    counter: Value | None = None  # A batch norm's `num_batches_tracked`, which it increments.
    # What to run in its place, in order, where no kernel implements a fused node.
    parts: tuple["Node", ...] = ()
    origins: tuple[Origin, ...] = ()  # The ops that the node stands for.
    is_1d: bool = False  # The options are a 2-D op's, but the operands are still sequences.


class Graph(NamedTuple):
    """Nodes in execution order. Each value is defined once, also by an in-place node."""

    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]
    # By value: its geometry under stock torch. None if it is unknown, or if it is no tensor.
    specs: list[TensorSpec | None]
    differentiable: set[Value]


def make_view_node(
    x: Any, axes: tuple[int | None, ...] | None = None, channels_last: bool = False
) -> Node:
    """Returns a node whose result is `x`, dense in the given layout.

    `axes` has the axis of `x` for each of the result's, or None for a new one of size 1.
    """
    return Node("to_layout", {"x": x}, {"axes": axes, "channels_last": channels_last})


def list_inputs(node: Node) -> list[Value]:
    return [value for value in (*node.operands.values(), node.counter) if value is not None]


def list_free_values(nodes: Sequence[Node]) -> list[Value]:
    """Returns the values that the nodes use and do not define, in order of first use."""
    defined = {node.output for node in nodes}
    used = [value for node in nodes for value in list_inputs(node) if value not in defined]
    return list(dict.fromkeys(used))


def find_users(nodes: Sequence[Node], outputs: Iterable[Value]) -> Mapping[Value, list[int]]:
    """Returns the index of the node of each use of each value. An output's is `len(nodes)`."""
    users: dict[Value, list[int]] = {node.output: [] for node in nodes}
    for index, node in enumerate(nodes):
        for value in list_inputs(node):
            users.setdefault(value, []).append(index)
    for value in outputs:
        users.setdefault(value, []).append(len(nodes))
    return users


def find_private_values(graph: Graph) -> set[Value]:
    """Returns the values that have one use, and whose memory no other value shares.

    Whether such a value is overwritten, copied or never stored, nothing else can tell.
    """
    users = find_users(graph.nodes, graph.outputs)
    private: set[Value] = set()
    for node in graph.nodes:
        if node.op in ("metadata_query", "pure", "opaque") or len(users[node.output]) != 1:
            continue
        aliases_input = node.in_place or node.op in VIEW_OPS
        if not aliases_input or node.operands["x"] in private:
            private.add(node.output)
    return private


def updates_statistics(node: Node) -> bool:
    return bool(node.options.get("training")) and node.operands.get("running_mean") is not None


def has_plain_layout(graph: Graph, value: Value | None) -> bool:
    """Whether stock's tensor is contiguous or channels-last, which a conversion can restore."""
    spec = None if value is None else graph.specs[value]
    return spec is not None and spec.has_plain_layout


def is_ambiguous_channels_last(graph: Graph, node: Node) -> bool:
    """Whether the result is dense in both layouts, and it or an operand is not NCHW.

    Each of torch's ops has a rule of its own for the size-1 strides of such a result, and those
    strides decide the next conv's layout.
    """
    result = graph.specs[node.output]
    if result is None or not (result.is_layout_ambiguous and result.has_plain_layout):
        return False
    specs = [result, *(graph.specs[value] for value in list_inputs(node))]
    return any(
        spec is not None and (spec.is_channels_last or not spec.has_plain_layout) for spec in specs
    )


def has_unknown_strides(activation: Node, source: TensorSpec | None) -> bool:
    """Whether the size-1 strides of an activation's result depend on how torch implements it."""
    is_ambiguous = source is not None and source.is_layout_ambiguous and source.is_channels_last
    return is_ambiguous and not activation.in_place and activation.options["activation"] != "relu"
