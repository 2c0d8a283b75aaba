"""Converts layers between `permute(0, 2, 3, 1)` and its inverse to nodes on channels-last images.

This is how ConvNeXt and its kin write a layer norm over the channels, and their 1x1 convs.
"""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from ..graph.converters import convert_conv2d
from ..graph.ir import Node, make_view_node
from ..problems import TensorSpec
from ..torch_private import get_example_value, get_size_hint
from . import fx_ops
from .fx_grad_modes import has_same_grad_mode

_TO_NHWC, _TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)


def convert_permuted_chains(graph: fx.Graph) -> dict[fx.Node, Node | None]:
    """Maps each call of a chain to its node, and the inverse permute to None."""
    converted: dict[fx.Node, Node | None] = {}
    for call in graph.nodes:
        if _is_permute(call, _TO_NHWC):
            converted |= _convert_chain(call)
    return converted


def permute_to_nchw(spec: TensorSpec) -> TensorSpec:
    """Returns the spec of a chain's node, given that of its call."""
    return spec.reshape(tuple(spec.shape[axis] for axis in _TO_NCHW)).as_dense(channels_last=True)


def _is_permute(call: fx.Node, axes: tuple[int, ...]) -> bool:
    if fx_ops.get_target(call) not in (torch.permute, "permute") or call.kwargs:
        return False
    dims: Any = call.args[1] if len(call.args) == 2 else call.args[1:]
    return isinstance(dims, tuple | list) and tuple(dims) == axes


def _convert_chain(entry: fx.Node) -> dict[fx.Node, Node | None]:
    chain: dict[fx.Node, Node | None] = {entry: make_view_node(entry.args[0], channels_last=True)}
    call = entry
    while len(call.users) == 1:
        source, (call,) = call, call.users
        if not has_same_grad_mode(source, call):
            break
        if _is_permute(call, _TO_NCHW):
            spec = fx_ops.get_spec(call)
            if spec is None or not spec.numel or spec.is_layout_ambiguous or len(chain) == 1:
                break
            return chain | {call: None} if spec.is_dense(channels_last=True) else {}
        node = _convert_member(call, source)
        # The entry may copy what stock only views, so nothing may write between it and its user.
        if node is None or (source is entry and (node.in_place or call is not entry.next)):
            break
        chain[call] = node._replace(in_place=False)
    return {}


def _convert_layer_norm(
    input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> Node | None:
    if not isinstance(normalized_shape, tuple | list) or len(normalized_shape) != 1:
        return None
    return Node("layer_norm", {"x": input, "weight": weight, "bias": bias}, {"eps": eps})


def _convert_member(call: fx.Node, source: fx.Node) -> Node | None:
    target, x = fx_ops.get_target(call), get_example_value(source)
    assert x is not None
    if target is operator.mul:
        vector: Any = call.args[0] if call.args[1] is source else call.args[1]
        spec = fx_ops.get_spec(vector)
        if spec is None or spec.dtype != x.dtype or spec.shape != (get_size_hint(x.shape[3]),):
            return None
        operands: dict[str, Any] = {"x": source, "scale": vector}
        return Node("scale", operands, {})
    is_norm = target is F.layer_norm
    node = _convert_layer_norm(*call.args, **call.kwargs) if is_norm else fx_ops.convert_call(call)
    if node is None or node.operands["x"] is not source:
        return None
    if node.op in ("layer_norm", "activation"):
        return node
    # On a GPU, a conv may round to TF32 where a linear layer may not.
    if node.op != "linear" or not x.is_cpu:
        return None
    weight = fx_ops.get_spec(node.operands["weight"])
    bias = fx_ops.get_spec(node.operands["bias"])
    if weight is None or len(weight.shape) != 2 or (bias and bias.shape != weight.shape[:1]):
        return None
    filters = make_view_node(node.operands["weight"], (0, 1, None, None))
    return convert_conv2d(source, filters, node.operands["bias"])
