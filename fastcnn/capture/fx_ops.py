"""Classifies an FX node, whether it was written as a layer, a function, a method or in place."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from ..activations import ACTIVATION_TYPES, Activation
from ..graph import converters
from ..graph.expression import list_leaves, run_expression
from ..graph.ir import Node, OpType, make_view_node
from ..graph.one_dimensional import wrap_in_views
from ..ops.linear import LINEAR
from ..problems import TensorSpec
from ..runtime.dispatcher import is_launch_bound
from ..torch_private import get_example_value, get_size_hint


def _convert_activation(
    name: Activation, defaults: dict[str, Any], input: Any, *args: Any, **kwargs: Any
) -> Node | None:
    if not kwargs.keys() <= defaults.keys():
        return None
    arguments = defaults | dict(zip(defaults, args, strict=False)) | kwargs
    return converters.convert_activation(name, input, **arguments)


def get_spec(node: Any) -> TensorSpec | None:
    """Returns the spec of the node's result in the call that is being captured."""
    tensor = get_example_value(node)
    if tensor is None or tensor.layout != torch.strided or tensor.is_nested:
        return None
    shape, strides, dtype, device = TensorSpec.from_tensor(tensor)
    return TensorSpec(
        tuple(map(get_size_hint, shape)), tuple(map(get_size_hint, strides)), dtype, device
    )


def broadcast_over_channels(x: Tensor, vector: Tensor, name: str, axes: Any) -> Tensor:
    """The canonical call for `x` times a "scale", or plus a "shift", that is viewed by `axes`."""
    return run_expression(_convert_broadcast(x, vector, name, axes))


def _convert_broadcast(x: Any, vector: Any, name: str, axes: Any) -> Node:
    operands: dict[str, Any] = {"x": x, name: make_view_node(vector, axes)}
    return Node("scale", operands, {})


def _convert_mean(input: fx.Node, dim: Any = None, keepdim: Any = False) -> Node | None:
    """A mean over all spatial axes of a layer's result is a global pool."""
    source, dims = get_spec(input), dim if isinstance(dim, tuple | list) else (dim,)
    if source is None or len(source.shape) < 3 or not all(type(each) is int for each in dims):
        return None
    rank = len(source.shape)
    if rank > 4 or sorted(each % rank for each in dims) != list(range(2, rank)):
        return None
    if not (source.has_plain_layout and is_layer_result(input)) or source.is_layout_ambiguous:
        return None
    pool = converters.convert_adaptive_avg_pool2d(input, 1)
    pooled: Any = wrap_in_views(pool._replace(is_1d=rank == 3), get_spec)
    if not keepdim:
        return pooled and make_view_node(pooled, (0, 1))
    return pooled if rank == 3 else make_view_node(pooled)


def _convert_1d(convert_2d: Callable[..., Node | None], *args: Any, **kwargs: Any) -> Node | None:
    """A symbolic option must be one size. It may also be a `torch.Size`, which is left to torch."""
    node = converters.convert_1d(convert_2d, *args, **kwargs)
    symbolic: list[fx.Node] = []
    fx.node.map_arg(node and node.options, symbolic.append)
    values = (option.meta.get("example_value") for option in symbolic)
    return node if all(isinstance(value, int | torch.SymInt) for value in values) else None


def _convert_interpolate(input: fx.Node, *args: Any, **kwargs: Any) -> Node | None:
    is_4d = get_example_value(input).dim() == 4
    return converters.convert_interpolate(input, *args, **kwargs) if is_4d else None


def _convert_cat(tensors: Any, dim: Any = 0) -> Node | None:
    specs: list[Any] = [get_spec(tensor) for tensor in tensors]
    rank = len(specs[0].shape)
    if len(specs) < 2 or dim not in (1, 1 - rank) or rank != 4 or not all(specs):
        return None
    if any(len(spec.shape) != rank or spec.is_layout_ambiguous for spec in specs):
        return None
    names = "x", *(f"x{index}" for index in range(1, len(specs)))
    is_near_layer = any(map(is_layer_result, tensors))
    return Node("cat", dict(zip(names, tensors, strict=True)), {}) if is_near_layer else None


def _convert_log_softmax(
    input: fx.Node, dim: Any = None, dtype: Any = None, _stacklevel: int = 3
) -> Node | None:
    rank = get_example_value(input).dim()
    is_over_classes = rank >= 2 and dim in (1, 1 - rank) and dtype is None
    return Node("log_softmax", {"x": input}, {}) if is_over_classes else None  # type: ignore[dict-item]


def _convert_functional_log_softmax(
    input: fx.Node, dim: Any = None, _stacklevel: int = 3, dtype: Any = None
) -> Node | None:
    return _convert_log_softmax(input, dim, dtype)


def _convert_nll_loss(*args: Any, **kwargs: Any) -> Node | None:
    node = converters.convert_cross_entropy(*args, **kwargs)
    # Given probabilities, `nll_loss` raises and `cross_entropy` does not.
    is_soft = get_example_value(node.operands["target"]).is_floating_point()
    return None if is_soft else node._replace(op="nll_loss")


def _convert_add(input: Any, other: Any, *, in_place: bool = False) -> Node | None:
    """Converts the sum of two different tensors, without broadcasting or promotion."""
    first, second = get_example_value(input), get_example_value(other)
    if second is None or input is other:
        return None
    # Comparing symbolic sizes would add guards. Equal expressions have equal strings.
    if (str(first.shape), first.dtype) != (str(second.shape), second.dtype):
        return None
    return Node("add", {"x": input, "other": other}, {}, in_place=in_place)


_REDUCTIONS = {torch.mean, "mean"}
CONCATENATIONS = {torch.cat, torch.concat}
_SPATIAL_CONVERTERS: dict[tuple[Any, Any], Callable[..., Node | None]] = {
    (F.conv1d, F.conv2d): converters.convert_conv2d,
    (F.conv_transpose1d, F.conv_transpose2d): converters.convert_conv_transpose2d,
    (F.max_pool1d, F.max_pool2d): converters.convert_max_pool2d,
    (torch.max_pool1d, torch.max_pool2d): converters.convert_max_pool2d,
    (F.avg_pool1d, F.avg_pool2d): converters.convert_avg_pool2d,
    (F.adaptive_avg_pool1d, F.adaptive_avg_pool2d): converters.convert_adaptive_avg_pool2d,
}
_LAYER_FUNCTIONS: dict[Any, Callable[..., Node | None]] = {
    **{function: convert for (_, function), convert in _SPATIAL_CONVERTERS.items()},
    **{
        function: functools.partial(_convert_1d, convert)
        for (function, _), convert in _SPATIAL_CONVERTERS.items()
    },
    F.batch_norm: converters.convert_batch_norm,
    F.group_norm: converters.convert_group_norm,
    F.instance_norm: converters.convert_instance_norm,
    F.interpolate: _convert_interpolate,
    broadcast_over_channels: _convert_broadcast,
    **dict.fromkeys(CONCATENATIONS, _convert_cat),
}
# By a function, or by a method's name.
_CONVERTERS: dict[Any, Callable[..., Node | None]] = {
    **_LAYER_FUNCTIONS,
    **dict.fromkeys(_REDUCTIONS, _convert_mean),
    F.linear: converters.convert_linear,
    F.dropout: converters.convert_dropout,
    F.log_softmax: _convert_functional_log_softmax,
    **dict.fromkeys((torch.log_softmax, "log_softmax"), _convert_log_softmax),
    F.nll_loss: _convert_nll_loss,
    F.cross_entropy: converters.convert_cross_entropy,
    **dict.fromkeys((operator.add, torch.add, "add"), _convert_add),
    **dict.fromkeys((operator.iadd, "add_"), functools.partial(_convert_add, in_place=True)),
    **{
        target: functools.partial(_convert_activation, name, defaults)
        for name, activation in ACTIVATION_TYPES.items()
        for target, defaults in activation.functions.items()
    },
}

_MAX_SEARCHED_CALLS = 8
_IN_PLACE_OPERATORS = {operator.iadd, operator.isub, operator.imul, operator.itruediv}
_ARITHMETIC = ("add", "sub", "mul", "div", "sigmoid", "tanh", "clamp")

# These give the same values in any layout, and return no view of an operand.
LAYOUT_AGNOSTIC = {
    *_IN_PLACE_OPERATORS,
    *(operator.add, operator.sub, operator.mul, operator.truediv, operator.neg),
    *_ARITHMETIC,
    *(f"{name}_" for name in _ARITHMETIC),
    *(getattr(torch, name) for name in _ARITHMETIC),
    *(*CONCATENATIONS, *_REDUCTIONS, F.interpolate, F.pad, F.dropout2d),
    *(F.sigmoid, F.tanh, F.hardsigmoid, F.hardtanh, F.elu, F.mish, F.gelu, F.prelu),
}
_QUERY_METHODS = {"size", "dim", "numel", "new_empty", "new_zeros", "new_ones"}
_PURE_FUNCTIONS = {
    *(operator.getitem, torch.arange, torch.zeros, torch.ones, torch.flatten),
    *(torch.rsqrt, torch.sqrt, torch.reshape, torch.permute),
}
# The position of `inplace`, for the layout-agnostic functions that take it.
_INPLACE_POSITIONS: dict[Any, int] = {
    **dict.fromkeys((F.hardsigmoid, F.mish), 1),
    F.elu: 2,
    **dict.fromkeys((F.hardtanh, F.dropout2d), 3),
}


def get_target(node: Any) -> Any:
    is_call = isinstance(node, fx.Node) and node.op in ("call_function", "call_method")
    return node.target if is_call else None


def get_name(node: fx.Node) -> str:
    return getattr(node.target, "__name__", str(node.target))


def get_first_argument(node: fx.Node) -> Any:
    return node.args[0] if node.args else node.kwargs.get("input")


def convert_call(node: fx.Node) -> Node | None:
    """Returns an expression with FX nodes for leaves, if the call is an op that may fuse."""
    source, target = get_first_argument(node), get_target(node)
    if target in CONCATENATIONS and isinstance(source, tuple | list) and source:
        source = source[0]
    if get_spec(source) is None or get_example_value(node) is None:
        return None
    if is_flatten(node):
        return Node("flatten", {"x": source}, {})
    converter = _CONVERTERS.get(target)
    try:
        converted = converter and converter(*node.args, **node.kwargs)
    except TypeError:  # A keyword that the converter lacks, such as `out`.
        return None
    if not converted or any(get_example_value(leaf) is None for leaf in list_leaves(converted)):
        return None
    return wrap_in_views(converted, get_spec)


def is_worth_converting(expression: Node) -> bool:
    """False for a call on a sequence that would run alone and no faster, as in a transformer."""
    source = expression.operands["x"]
    if expression.op not in ("linear", "activation"):
        return True
    x = get_spec(source)
    assert x is not None
    if expression.op == "activation":
        return len(x.shape) != 3 or is_layer_result(source)
    weight = get_spec(expression.operands["weight"])
    if len(x.shape) < 3 or weight is None:
        return True
    return not is_launch_bound(
        LINEAR, x.reshape((math.prod(x.shape[:-1]), x.shape[-1])), weight, None
    )


def is_layer_result(node: Any) -> bool:
    """Whether the call is one of a convolutional layer, whose plan a following op could join."""
    pending = [node]
    for call in pending:  # Through activations, adds and the like.
        target = get_target(call)
        if target in _LAYER_FUNCTIONS or (
            target in (torch.permute, "permute") and get_example_value(call).dim() == 4
        ):
            return True
        if target in _CONVERTERS and target is not F.linear and len(pending) < _MAX_SEARCHED_CALLS:
            pending += call.all_input_nodes
    return False


def is_flatten(node: fx.Node) -> bool:
    """Whether the call flattens all but the first dimension, as `x.view(len(x), -1)` does."""
    target = get_target(node)
    if target not in (torch.flatten, "flatten", torch.reshape, "reshape", "view"):
        return False
    source, result = get_example_value(get_first_argument(node)), get_example_value(node)
    if source is None or result is None or source.dim() < 3 or result.dim() != 2:
        return False
    is_same_batch = str(source.shape[0]) == str(result.shape[0])
    return is_same_batch and source.dtype == result.dtype and result.is_contiguous()


def classify_call(node: fx.Node) -> OpType:
    """Returns the op type of a call that has no converter, which torch runs."""
    target = get_target(node)
    if is_metadata_query(node):
        return "metadata_query"
    if "out" in node.kwargs:
        return "opaque"
    if target in LAYOUT_AGNOSTIC:
        return "reduction" if target in _REDUCTIONS else "layout_agnostic"
    if node.op == "call_method" and get_example_value(node) is not None:
        return "opaque" if get_name(node).endswith("_") else "pure"
    return "pure" if target in _PURE_FUNCTIONS else "opaque"


def is_random(node: fx.Node) -> bool:
    """For a call that is not opaque."""
    return get_name(node) in ("dropout2d", "bernoulli", "multinomial")


def is_in_place(node: fx.Node) -> bool:
    """For a layout-agnostic call: whether it overwrites its first argument and returns it."""
    position = _INPLACE_POSITIONS.get(get_target(node))
    if position is None:
        return node.target in _IN_PLACE_OPERATORS or get_name(node).endswith("_")
    return bool(node.args[position] if len(node.args) > position else node.kwargs.get("inplace"))


def is_batch_counter_increment(node: fx.Node) -> bool:
    """Whether this is the increment of `num_batches_tracked` that precedes a batch norm."""
    if node.target != "add_" or node.args[1:] != (1,) or node.kwargs or node.users:
        return False
    counter = get_example_value(node)
    return counter is not None and counter.dim() == 0 and not counter.is_floating_point()


def is_metadata_query(node: fx.Node) -> bool:
    if get_target(node) is getattr:
        return node.args[1] in ("shape", "ndim", "dtype", "device")
    return get_target(node) in _QUERY_METHODS
