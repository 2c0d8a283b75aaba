"""Reshapes a 4-D kernel's result for an op that returns a new tensor under stock torch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..runtime.guards import get_mode


class _UntrackedView(torch.autograd.Function):
    """The result shares its base's version counter, but autograd treats it as a new tensor."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, shape: Sequence[int]) -> Tensor:
        ctx.input_shape = x.shape
        return x.view(shape).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.reshape(ctx.input_shape), None


def view_as_result(x: Tensor, shape: Sequence[int]) -> Tensor:
    """As `x.view(shape)`, whose tensor hooks an in-place op would discard."""
    if is_compiling() or get_mode(x) is None:
        return x.view(shape)
    return _UntrackedView.apply(x, shape) if x.requires_grad else x.view(shape).detach()
