"""The module of the `norm` cases."""

from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import ops

_NEGATIVE_SLOPE = 0.2
# In place wherever torch supports it, as in typical models.
ACTIVATIONS = {
    "none": nn.Identity(),
    "relu": nn.ReLU(inplace=True),
    "relu6": nn.ReLU6(inplace=True),
    "leaky_relu": nn.LeakyReLU(_NEGATIVE_SLOPE, inplace=True),
    "silu": nn.SiLU(inplace=True),
    "gelu": nn.GELU(),
    "hardswish": nn.Hardswish(inplace=True),
}


class NormBlock(nn.BatchNorm2d):
    """activation(batch_norm(x) + residual). The residual is a parameter, so it has a gradient."""

    def __init__(
        self, namespace: ModuleType, shape: tuple[int, ...], act: Any, residual: int, frozen: int
    ) -> None:
        super().__init__(shape[1])
        nn.init.uniform_(self.weight, 0.5, 1.5)
        nn.init.uniform_(self.bias, -0.5, 0.5)
        self.fused, self.frozen = namespace is not nn, bool(frozen)
        self.activation_name, self.activation = act, ACTIVATIONS[act]
        self.residual = nn.Parameter(torch.randn(shape)) if residual else None

    def forward(self, input: Tensor) -> Tensor:
        channel_vectors = self.running_mean, self.running_var, self.weight, self.bias
        arguments = input, *channel_vectors, not self.frozen, 0.1, self.eps
        if self.fused:
            return ops.batch_norm(*arguments, self.residual, self.activation_name, _NEGATIVE_SLOPE)
        z = F.batch_norm(*arguments)
        y: Tensor = self.activation(z if self.residual is None else z.add_(self.residual))
        return y
