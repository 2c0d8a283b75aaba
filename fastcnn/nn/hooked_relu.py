"""Lets Captum hook the ReLU inside a `ConvReLU2d`.

DeepLift, GuidedBackprop and Deconvolution override the gradient of each `ReLU` module that
`model.apply` visits. They would treat a fused ReLU as part of a linear layer.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import torch_private


class _UnfusedForwardHook:
    """Recomputes a layer's output with `relu` as a module, for as long as `relu` has hooks."""

    def __init__(self, layer: torch.nn.Conv2d, relu: torch.nn.ReLU) -> None:
        self.relu = relu
        self.handle = layer.register_forward_hook(self, prepend=True, with_kwargs=True)

    def __call__(self, layer: torch.nn.Conv2d, args: Any, kwargs: Any, output: Tensor) -> Tensor:
        if torch_private.is_plain_call(self.relu):
            self.handle.remove()
            return output
        input = args[0] if args else kwargs["input"]
        return self.relu(torch_private.conv2d_forward(layer, input, layer.weight, layer.bias))


def expose_relu_to_captum(layer: torch.nn.Conv2d, visitor: Callable[[Any], None]) -> None:
    """If `visitor`, an argument of `Module.apply`, is Captum's, calls it on a `ReLU` module."""
    if str(getattr(visitor, "__module__", "")).startswith("captum."):
        relu = torch.nn.ReLU()
        visitor(relu)
        if not torch_private.is_plain_call(relu):
            _UnfusedForwardHook(layer, relu)
