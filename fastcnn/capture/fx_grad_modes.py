"""Tracks the grad mode through an FX graph, so that no rewrite moves a call to another mode."""

from torch import fx

from ..torch_private import get_example_value

_META_KEY = "fastcnn_grad_mode_change"
_MODE_CHANGES = "_set_grad_enabled", "_enter_inference_mode", "_exit_inference_mode"


def annotate_grad_modes(graph: fx.Graph) -> None:
    """Records in each node the last call that changed the mode, if there is one."""
    change = None
    for node in graph.nodes:
        if getattr(node.target, "__name__", None) in _MODE_CHANGES:
            change = node
        node.meta[_META_KEY] = change


def has_same_grad_mode(first: fx.Node, second: fx.Node) -> bool:
    return first.meta[_META_KEY] is second.meta[_META_KEY]


def is_unrecorded_write(call: fx.Node, destination: fx.Node) -> bool:
    """For an in-place call: whether `destination` may keep its autograd history, which a new tensor
    would lack."""
    change = call.meta[_META_KEY]
    if change is None or (change.target.__name__, *change.args) == ("_set_grad_enabled", True):
        return False
    return bool(get_example_value(destination).requires_grad)
