"""Runs a conv or norm layer's own Python, with torch's functions redirected to fastcnn's.

This is for layers that can be neither captured nor imported: those with hooks, parametrizations,
a subclass's `forward` or a cumulative average.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..nn import functional
from ..torch_private import BatchNorm, Conv

REDIRECTED_LAYERS = Conv, BatchNorm

REPLACEMENTS = {
    getattr(torch.nn.functional, name): function
    for name, function in vars(functional).items()
    if getattr(function, "__module__", None) == functional.__name__
    and name.startswith(("conv", "batch_norm"))
    and hasattr(torch.nn.functional, name)
}


class RedirectionMode(TorchFunctionMode):
    def __init__(self, replacements: dict[Any, Callable[..., Any]]) -> None:
        super().__init__()
        self.replacements = replacements

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return self.replacements.get(func, func)(*args, **(kwargs or {}))
