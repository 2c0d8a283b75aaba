"""Maps each op type of the graph to the function that runs it, and to the op behind that."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import ops
from ..activations import Activation, apply_activation
from ..ops.cat import CAT
from ..ops.conv import CONV
from ..ops.conv_transpose import CONV_TRANSPOSE
from ..ops.dropout import DROPOUT
from ..ops.group_norm import GROUP_NORM, INSTANCE_NORM
from ..ops.layer_norm import LAYER_NORM
from ..ops.linear import LINEAR
from ..ops.loss import LOSS
from ..ops.norm import NORM, make_activation_options
from ..ops.pool import ADAPTIVE_AVG_POOL, AVG_POOL, MAX_POOL
from ..ops.scale import SCALE
from ..ops.upsample import UPSAMPLE
from ..ops.views import view_as_result
from ..runtime.layout import get_memory_format
from ..runtime.op import Op, Options
from .ir import Node, OpType, Value


class OpEntry(NamedTuple):
    function: Callable[..., Tensor]  # Takes a node's operands and options by name.
    op: Op | None = None  # None if it launches no kernel of fastcnn's.
    # From a node's options to the op's. It returns None if only `function` can handle them.
    parse_options: Callable[..., Options | None] | None = None


def _flatten(x: Tensor) -> Tensor:
    return torch.flatten(x, 1)


def select_sizes(shape: Sequence[int], axes: Sequence[int | None]) -> tuple[int, ...]:
    return tuple([1 if axis is None else shape[axis] for axis in axes])


def _to_layout(x: Tensor, axes: Sequence[int | None] | None, channels_last: bool) -> Tensor:
    if axes is not None:
        x, shape = x.contiguous(), select_sizes(x.shape, axes)
        return view_as_result(x, shape) if len(axes) < x.dim() else x.view(shape)
    memory_format = get_memory_format(channels_last)
    # `contiguous` alone would keep either set of strides where both describe the same memory.
    return x.contiguous(memory_format=memory_format).to(memory_format=memory_format)


def _concatenate(**inputs: Tensor) -> Tensor:
    return CAT.run_fallback(*inputs.values())


def _pad(x: Tensor, amounts: list[int], mode: str) -> Tensor:
    return F.pad(x, amounts, mode)


def _activate(
    x: Tensor,
    activation: Activation,
    negative_slope: float,
    residual: Tensor | None = None,
    inplace: bool = False,
) -> Tensor:
    if residual is not None or not (inplace or activation == "relu"):
        return ops.activate(x, activation, negative_slope, residual)
    return apply_activation(x, activation, negative_slope, inplace)


def _make_entry(function: Callable[..., Tensor], op: Op) -> OpEntry:
    return OpEntry(function, op, op.parse_options)


OPS: dict[OpType, OpEntry] = {
    "conv": _make_entry(ops.conv, CONV),
    "conv_bn_inference": _make_entry(ops.conv_bn_inference, ops.conv_bn_inference),
    "conv_bn_training": _make_entry(ops.conv_bn_training, ops.conv_bn_training),
    "conv_transpose": _make_entry(ops.conv_transpose, CONV_TRANSPOSE),
    "linear": _make_entry(ops.linear, LINEAR),
    "batch_norm": _make_entry(ops.batch_norm, NORM),
    "group_norm": _make_entry(ops.group_norm, GROUP_NORM),
    "instance_norm": _make_entry(ops.instance_norm, INSTANCE_NORM),
    "layer_norm": _make_entry(ops.layer_norm, LAYER_NORM),
    "scale": _make_entry(ops.scale, SCALE),
    "activation": OpEntry(_activate, NORM, make_activation_options),
    "max_pool": _make_entry(ops.max_pool, MAX_POOL),
    "avg_pool": _make_entry(ops.avg_pool, AVG_POOL),
    "adaptive_avg_pool": _make_entry(ops.adaptive_avg_pool, ADAPTIVE_AVG_POOL),
    "upsample": _make_entry(ops.upsample, UPSAMPLE),
    "cat": _make_entry(_concatenate, CAT),
    "dropout": _make_entry(ops.dropout, DROPOUT),
    "cross_entropy": _make_entry(ops.cross_entropy, LOSS),
    "flatten": OpEntry(_flatten),
    "to_layout": OpEntry(_to_layout),
    "pad": OpEntry(_pad),
    "aten_activation": OpEntry(apply_activation),
}


def run_node(node: Node, tensors: Mapping[Value, Tensor]) -> Tensor:
    """Runs one node as an eager call."""
    # Before the op, because a checkpoint's recomputation may stop inside it.
    if node.counter is not None:
        tensors[node.counter].add_(1)
    arguments: dict[str, Any] = {
        name: None if value is None else tensors[value] for name, value in node.operands.items()
    }
    if node.in_place:
        arguments["inplace"] = True
    return OPS[node.op].function(**arguments, **node.options)
