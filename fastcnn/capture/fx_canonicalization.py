"""Rewrites an FX graph, so that each computation has the one spelling that `fx_ops` converts."""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from .. import torch_private
from ..ops.arguments import are_compatible
from ..torch_private import get_example_value
from . import fx_ops
from .fx_grad_modes import has_same_grad_mode, is_unrecorded_write

_MULTIPLICATIONS = {operator.mul, torch.mul, "mul", operator.imul, "mul_"}
_ADDITIONS = {operator.add, torch.add, "add", operator.iadd, "add_"}
_RESHAPES = {"view", "reshape", torch.reshape, "unsqueeze", torch.unsqueeze, "squeeze"}
_EXPANSIONS = {"expand", "expand_as"}


def canonicalize(graph: fx.Graph) -> None:
    for node in graph.nodes:
        target = fx_ops.get_target(node)
        if target in _MULTIPLICATIONS or target in _ADDITIONS:
            if not _rewrite_silu(node):
                _rewrite_channel_broadcast(node)
        elif fx_ops.is_flatten(node):
            _set_call(node, torch.flatten, fx_ops.get_first_argument(node), 1)
        elif _returns_its_input(node):
            node.replace_all_uses_with(fx_ops.get_first_argument(node))
            graph.erase_node(node)
    # An extra use of a tensor prevents its fusion.
    for node in reversed(graph.nodes):
        if not node.users and _has_no_effect(node):
            graph.erase_node(node)


def _set_call(node: fx.Node, function: Any, *args: Any, **kwargs: Any) -> None:
    node.op, node.target, node.args, node.kwargs = "call_function", function, args, kwargs


def _has_no_effect(node: fx.Node) -> bool:
    target = fx_ops.get_target(node)
    return "out" not in node.kwargs and (
        fx_ops.is_metadata_query(node)
        or target in (*_RESHAPES, *_EXPANSIONS, torch.sigmoid, "sigmoid", F.sigmoid)
        or (target is operator.getitem and (get_example_value(node) is None or _is_reshape(node)))
        or fx_ops.get_name(node) == torch_private.TELEMETRY_FUNCTION
        or target is torch_private.is_functorch_active  # Left by fastcnn's own layers.
    )


def _returns_its_input(node: fx.Node) -> bool:
    """True for an inactive dropout, a flatten of one dimension, and a new sum divided by one."""
    target, source = fx_ops.get_target(node), fx_ops.get_first_argument(node)
    x, y = get_example_value(source), get_example_value(node)
    if x is None or y is None or not has_same_grad_mode(source, node):
        return False
    if target in (torch.flatten, "flatten"):
        return x.dim() == y.dim()
    if target is operator.truediv:
        is_private = fx_ops.get_target(source) is operator.add and len(source.users) == 1
        return bool(is_private and node.args[1] == 1 and x.dtype == y.dtype)
    if target not in (F.dropout, F.dropout1d, F.dropout2d) or not node.args:
        return False
    arguments = dict(zip(("input", "p", "training"), node.args, strict=False)) | node.kwargs
    return arguments.get("training") is False or bool(arguments.get("p") == 0)


def _rewrite_silu(node: fx.Node) -> bool:
    """`x * sigmoid(x)`."""
    if node.target not in (operator.mul, torch.mul, "mul") or len(node.args) != 2 or node.kwargs:
        return False
    gate: Any = node.prev
    is_gate = fx_ops.get_target(gate) in (torch.sigmoid, "sigmoid", F.sigmoid)
    if not is_gate or len(gate.users) != 1 or len(gate.args) != 1 or gate.kwargs:
        return False
    (x,) = gate.args
    if node.args not in ((x, gate), (gate, x)) or not _has_same_geometry(x, node):
        return False
    _set_call(node, F.silu, x)
    return True


def _has_same_geometry(first: Any, second: fx.Node) -> bool:
    """Comparing symbolic sizes would add guards. Equal expressions have equal strings."""
    x, y = get_example_value(first), get_example_value(second)
    if x is None or y is None:
        return False
    return str((x.shape, x.stride(), x.dtype)) == str((y.shape, y.stride(), y.dtype))


def _list_long_axes(tensor: Tensor) -> dict[int, str]:
    return {axis: str(size) for axis, size in enumerate(tensor.shape) if str(size) != "1"}


def _is_reshape(node: fx.Node) -> bool:
    """Whether the call only adds or removes dimensions of size 1."""
    target = fx_ops.get_target(node)
    if target is operator.getitem:
        index = node.args[1] if isinstance(node.args[1], tuple) else node.args[1:]
        if not all(each is None or each is ... or each == slice(None) for each in index):
            return False
    elif target not in _RESHAPES:
        return False
    x, y = get_example_value(fx_ops.get_first_argument(node)), get_example_value(node)
    if x is None or y is None or x.dtype != y.dtype:
        return False
    return [*_list_long_axes(x).values()] == [*_list_long_axes(y).values()]


def _rewrite_channel_broadcast(node: fx.Node) -> None:
    """A product or a sum of a layer's result and a value per channel, per image, or per both."""
    if len(node.args) != 2 or node.kwargs:
        return
    is_in_place = fx_ops.is_in_place(node)
    x: Any
    vector: Any
    for x, vector in [node.args] if is_in_place else [node.args, node.args[::-1]]:
        if fx_ops.get_target(vector) in _EXPANSIONS and _is_private_view(vector, node):
            vector = fx_ops.get_first_argument(vector)
        axes = _get_varying_axes(vector, x)
        if axes not in ([0], [1], [0, 1]) or not fx_ops.is_layer_result(x):
            continue
        if not _has_same_geometry(x, node):
            continue
        if is_in_place and (not _is_private(x) or is_unrecorded_write(node, x)):
            continue
        while _is_private_view(vector, node) and _is_reshape(vector):
            vector = fx_ops.get_first_argument(vector)
        name = "scale" if node.target in _MULTIPLICATIONS else "shift"
        view_axes = *_list_long_axes(get_example_value(vector)), *([None] if axes == [0] else [])
        _set_call(node, fx_ops.broadcast_over_channels, x, vector, name, view_axes)
        return


def _is_private_view(view: fx.Node, user: fx.Node) -> bool:
    """Whether `user` may read the view's source instead. Under `no_grad`, a view also detaches."""
    return len(view.users) == 1 and has_same_grad_mode(view, user)


def _is_private(call: fx.Node) -> bool:
    """Whether the call returns a new tensor that has one use."""
    node = fx_ops.convert_call(call)
    return node is not None and not node.in_place and node.op != "flatten" and len(call.users) == 1


def _get_varying_axes(vector_call: Any, x_call: Any) -> list[int] | None:
    """Returns the axes of x along which the smaller vector varies, if a kernel takes both."""
    vector, x = fx_ops.get_spec(vector_call), fx_ops.get_spec(x_call)
    if vector is None or x is None or not 0 < vector.numel < x.numel or len(x.shape) not in (3, 4):
        return None
    if not are_compatible(x, vector) or not x.has_plain_layout or x.is_layout_ambiguous:
        return None
    offset = len(x.shape) - len(vector.shape)
    return [axis + offset for axis in _list_long_axes(get_example_value(vector_call))]
