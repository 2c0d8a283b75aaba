"""Rejects a list of layers that exceeds a size limit, before allocating its weights."""

import dataclasses
import math
from collections.abc import Sequence

import torch

from .. import layers as layer_types
from .. import nn
from ..data.memory import check_available_memory
from ..layers import Layer, Shape

MAX_LAYERS = 1000
MAX_ELEMENTS = 2**31  # For one image, in any layer's padded input or its output.


def build_on_meta_device(layers: Sequence[Layer], shape: Shape) -> torch.nn.Module:
    """Builds the module without allocating weights. Raises ValueError if it exceeds a limit."""
    if len(layers) > MAX_LAYERS:
        raise ValueError(f"a model may have at most {MAX_LAYERS:,} layers, not {len(layers):,}")
    check_element_count(shape, "the input")
    uninitialized_layers = [*map(_remove_initializer, layers)]
    with torch.device("meta"):
        try:
            module = layer_types.build_sequential(uninitialized_layers, nn, shape)
        except (RuntimeError, TypeError) as error:  # A size overflows int64 or is mistyped.
            cause = str(error).partition("\n")[0]
            raise ValueError(f"torch cannot create layers of these sizes: {cause}") from None
        for position, layer in enumerate(uninitialized_layers, 1):
            modules, output_shape = layer.build(nn, shape)
            name = f"layer {position}, {type(layer).__name__},"
            check_element_count(_get_padded_shape(shape, modules), f"the input of {name}")
            check_element_count(shape := output_shape, f"the output of {name}")
    check_available_memory(
        sum(tensor.nbytes for tensor in module.state_dict().values()), "the model"
    )
    return module


def check_element_count(shape: Shape, description: str) -> None:
    if math.prod(shape) > MAX_ELEMENTS:
        raise ValueError(
            f"{description} has shape {shape} for one image: over {MAX_ELEMENTS:,} elements"
        )


def _remove_initializer(layer: Layer) -> Layer:
    """Some initializers import torch's compiler on the meta device, which is slow."""
    changes = {"init": None} if hasattr(layer, "init") else {}
    return dataclasses.replace(layer, **changes)


def _get_padded_shape(shape: Shape, modules: list[torch.nn.Module]) -> Shape:
    if not (padding := getattr(modules[0], "padding", ())):
        return shape
    channels, height, width = shape
    if len(padding) == 4:
        left, right, top, bottom = padding
        return channels, height + top + bottom, width + left + right
    vertical, horizontal = padding
    return channels, height + 2 * vertical, width + 2 * horizontal
