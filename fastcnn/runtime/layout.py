"""Converts tensors and their gradients between layouts."""

import functools

import torch
from torch import Tensor

from .. import torch_private
from ..problems import Tensors, TensorSpec


def is_channels_last(tensor: Tensor) -> bool:
    return TensorSpec.from_tensor(tensor).is_channels_last


def get_memory_format(channels_last: bool) -> torch.memory_format:
    return torch.channels_last if channels_last else torch.contiguous_format


def to_layout(images: Tensor, channels_last: bool) -> Tensor:
    """Returns the images in that layout, except under function transforms, which cannot convert."""
    if torch_private.is_functorch_active():
        return images
    return images.to(memory_format=get_memory_format(channels_last))


def has_strides(grad: Tensor) -> bool:
    """False for a gradient that is a transform's wrapper, or has no memory of its own."""
    return not torch_private.is_functorch_active() and torch_private.is_materialized(grad)


def _convert_first_gradient(channels_last: bool, gradients: Tensors) -> Tensors:
    """Gives the first gradient, a 4-D one, the layout's canonical strides. It is differentiable."""
    grad, *others = gradients
    if grad is None or not has_strides(grad):
        return gradients
    spec = TensorSpec.from_tensor(grad)
    if spec.is_dense(channels_last) and spec.is_channels_last == channels_last:
        return gradients
    return grad.clone(memory_format=get_memory_format(channels_last)), *others


def set_gradient_layout(images: Tensor, channels_last: bool) -> None:
    """Converts the gradient that a 4-D tensor's `grad_fn` receives. Its hooks see the original."""
    if images.grad_fn is not None:
        images.grad_fn.register_prehook(functools.partial(_convert_first_gradient, channels_last))


def with_gradient_layout(images: Tensor, channels_last: bool) -> Tensor:
    """Returns an alias through which gradients reach the 4-D `images` in that layout."""
    alias: Tensor = torch.ops.aten.alias(images)
    set_gradient_layout(alias, channels_last)
    return alias
