"""The container that fuses its children."""

from typing import Any

import torch

from .layer_types import register_subclass
from .replacement import Replacement
from .sequential_importer import run_layers


class Sequential(torch.nn.Sequential, metaclass=Replacement):
    """`torch.nn.Sequential`, with adjacent children fused into one op.

    Children may be fastcnn's layers or torch's, and may be in nested Sequentials. A child that has
    a hook, a patched `forward` or a custom class is called as usual, and receives the same values
    and strides as in torch's Sequential.
    """

    # TorchScript would enforce annotations, and children may take and return anything.
    def forward(self, input):  # type: ignore[no-untyped-def]
        if torch.jit.is_scripting():
            for module in self:
                input = module(input)
            return input
        else:  # TorchScript skips this branch only if it is an `else`.
            return run_layers(self, input)

    def __add__(self, other: Any) -> "Sequential":
        return Sequential(*super().__add__(other))

    def __radd__(self, other: Any) -> "Sequential":
        if not isinstance(other, torch.nn.Sequential):
            return NotImplemented
        return Sequential(*other, *self)

    def __mul__(self, other: int) -> "Sequential":
        return Sequential(*super().__mul__(other))


register_subclass(Sequential)
