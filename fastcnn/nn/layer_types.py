"""The layer classes that the Sequential importer converts to nodes, and the fields it reads."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from .. import torch_private
from ..activations import ACTIVATION_TYPES
from ..graph import converters
from ..graph.ir import Node

# Takes a layer's tensors and attributes by name, and `input`. Returns a sequence of nodes, each
# the input of the next. None means that the layer must be called.
Converter = Callable[..., Node | list[Node] | None]


class LayerType(NamedTuple):
    """A converter sees only the listed fields, so the guard that compares them is complete."""

    convert: Converter | None  # None for a container of layers.
    attributes: tuple[str, ...] = ()
    parameters: tuple[str, ...] = ()
    buffers: tuple[str, ...] = ()
    # The methods that the converter describes. A layer whose class has others now is called.
    forward: Any = None
    conv_forward: Any = None
    ranks: tuple[int, ...] = ()  # If given, the layer is called for an input of another rank.


def _convert_conv(input: Any, padding_mode: str, padding: Any, **fields: Any) -> Node | list[Node]:
    amounts = fields.pop(torch_private.PAD_AMOUNTS)
    if padding_mode == "zeros":
        return converters.convert_conv2d(input, padding=padding, **fields)
    pad = Node("pad", {"x": input}, {"amounts": amounts, "mode": padding_mode})
    return [pad, converters.convert_conv2d(input, **fields)]


def convert_conv_relu(input: Any, **fields: Any) -> list[Node]:
    nodes = _convert_conv(input, **fields)
    relu = converters.convert_activation("relu", input)
    assert relu is not None
    return [*nodes, relu] if isinstance(nodes, list) else [nodes, relu]


def _convert_conv_transpose(input: Any, padding_mode: str, **fields: Any) -> Node | None:
    return converters.convert_conv_transpose2d(input, **fields) if padding_mode == "zeros" else None


def _convert_conv1d(input: Any, padding_mode: str, **fields: Any) -> Node | None:
    return converters.convert_conv2d(input, **fields) if padding_mode == "zeros" else None


def _convert_instance_norm(input: Any, track_running_stats: bool, **fields: Any) -> Node | None:
    return None if track_running_stats else converters.convert_instance_norm(input, **fields)


def _convert_batch_norm(
    input: Any, training: bool, track_running_stats: bool, num_batches_tracked: Any, **fields: Any
) -> Node | None:
    is_tracked = fields["running_mean"] is not None
    if fields["momentum"] is None or track_running_stats != is_tracked:
        return None
    node = converters.convert_batch_norm(input, training=training or not is_tracked, **fields)
    return node._replace(counter=num_batches_tracked) if node and training and is_tracked else node


def _convert_dropout(input: Any, p: Any, training: Any, inplace: Any) -> Node | list[Node] | None:
    is_noop = 0 <= p < 1 and (not training or p == 0)
    return [] if is_noop else converters.convert_dropout(input, p, training, inplace)


def _convert_flatten(input: Any, start_dim: Any, end_dim: Any) -> Node | None:
    return Node("flatten", {"x": input}, {}) if (start_dim, end_dim) == (1, -1) else None


def _convert_identity(input: Any) -> list[Node]:
    return []


# By exact class, since a subclass may override it. The key is the class's id, because a class of
# `fastcnn.nn` equals its base class.
LAYER_TYPES: dict[int, LayerType] = {}


def _is_original(method: Any) -> bool:
    """False for a patch from before fastcnn's import, even one that `functools.wraps` disguises."""
    module_name: str = getattr(method, "__globals__", {}).get("__name__", "")
    return module_name.startswith(("torch.nn.", "fastcnn."))


def register_layer(layer_class: type[nn.Module], layer_type: LayerType) -> None:
    forward = layer_class.forward
    conv_forward = getattr(layer_class, torch_private.CONV_FORWARD, None)
    is_original = all(map(_is_original, filter(None, (forward, conv_forward))))
    LAYER_TYPES[id(layer_class)] = layer_type._replace(
        forward=forward if is_original else None, conv_forward=conv_forward
    )


def register_subclass(layer_class: type[nn.Module], **changes: Any) -> None:
    """Registers a class that reads the same fields as its base class."""
    register_layer(layer_class, LAYER_TYPES[id(layer_class.__bases__[0])]._replace(**changes))


def is_known_layer(layer: object) -> bool:
    return id(type(layer)) in LAYER_TYPES


_CONV_ATTRIBUTES = "stride", "padding", "dilation", "groups", "padding_mode"
_PARAMETER_NAMES = "weight", "bias"
POOL_WINDOW = "kernel_size", "stride", "padding", "ceil_mode"

_CONV_TRANSPOSE = LayerType(
    _convert_conv_transpose, (*_CONV_ATTRIBUTES, "output_padding"), _PARAMETER_NAMES
)
_BATCH_NORM = LayerType(
    _convert_batch_norm,
    ("training", "track_running_stats", "momentum", "eps"),
    _PARAMETER_NAMES,
    ("running_mean", "running_var", "num_batches_tracked"),
)
_INSTANCE_NORM = LayerType(
    _convert_instance_norm,
    ("track_running_stats", "eps"),
    _PARAMETER_NAMES,
    ("running_mean", "running_var"),
)
_MAX_POOL = LayerType(converters.convert_max_pool2d, (*POOL_WINDOW, "dilation", "return_indices"))
_AVG_POOL = LayerType(converters.convert_avg_pool2d, (*POOL_WINDOW, "count_include_pad"))
_ADAPTIVE_AVG_POOL = LayerType(converters.convert_adaptive_avg_pool2d, ("output_size",))


def _make_1d(layer_type: LayerType) -> LayerType:
    convert: Any = layer_type.convert
    return layer_type._replace(convert=functools.partial(converters.convert_1d, convert))


for _class, _type in {
    nn.Sequential: LayerType(None),
    nn.Conv1d: _make_1d(LayerType(_convert_conv1d, _CONV_ATTRIBUTES, _PARAMETER_NAMES)),
    nn.Conv2d: LayerType(
        _convert_conv, (*_CONV_ATTRIBUTES, torch_private.PAD_AMOUNTS), _PARAMETER_NAMES
    ),
    nn.ConvTranspose1d: _make_1d(_CONV_TRANSPOSE),
    nn.ConvTranspose2d: _CONV_TRANSPOSE,
    nn.Linear: LayerType(converters.convert_linear, (), _PARAMETER_NAMES),
    nn.BatchNorm1d: _BATCH_NORM._replace(ranks=(2, 3)),
    nn.BatchNorm2d: _BATCH_NORM._replace(ranks=(4,)),
    nn.GroupNorm: LayerType(converters.convert_group_norm, ("num_groups", "eps"), _PARAMETER_NAMES),
    nn.InstanceNorm1d: _INSTANCE_NORM._replace(ranks=(3,)),
    nn.InstanceNorm2d: _INSTANCE_NORM._replace(ranks=(4,)),
    nn.MaxPool1d: _make_1d(_MAX_POOL),
    nn.MaxPool2d: _MAX_POOL,
    nn.AvgPool1d: _make_1d(_AVG_POOL),
    nn.AvgPool2d: _AVG_POOL._replace(attributes=(*_AVG_POOL.attributes, "divisor_override")),
    nn.AdaptiveAvgPool1d: _make_1d(_ADAPTIVE_AVG_POOL),
    nn.AdaptiveAvgPool2d: _ADAPTIVE_AVG_POOL,
    nn.Upsample: LayerType(
        converters.convert_interpolate,
        ("size", "scale_factor", "mode", "align_corners", "recompute_scale_factor"),
        ranks=(4,),
    ),
    nn.Dropout: LayerType(_convert_dropout, ("p", "training", "inplace")),
    nn.Flatten: LayerType(_convert_flatten, ("start_dim", "end_dim")),
    nn.Identity: LayerType(_convert_identity),
}.items():
    register_layer(_class, _type)

for _name, _activation in ACTIVATION_TYPES.items():
    _convert = functools.partial(converters.convert_activation, _name)
    register_layer(_activation.module, LayerType(_convert, _activation.module_attributes))
