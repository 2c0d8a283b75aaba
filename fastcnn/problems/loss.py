"""Softmax cross-entropy."""

from dataclasses import dataclass
from typing import Literal

import torch

from .base import Problem
from .spec import TensorSpec


@dataclass(frozen=True, kw_only=True)
class LossProblem(Problem):
    """Kernels: `forward(logits, target, weight) -> (loss, grad_logits)` and
    `backward(grad, grad_logits) -> (dlogits, None, None)`.

    `grad_logits` is the logits' gradient for `grad` = 1, including the mean's divisor. The forward
    kernel writes it while the row is in cache, and the backward kernel only scales it by `grad`.
    With `frees_saved` it is scaled in place, and not at all if `grad` is 1. So forward plus
    `loss.backward()` read the logits once and write their gradient once.

    Logits are (batch, classes), or (batch, classes, positions) with more than one position.
    Channels-last images are passed as (batch, classes), with one row per pixel.
    """

    op_name = "loss"

    classes: int
    positions: int = 1
    soft_target: bool = False  # Probabilities shaped and typed as the logits, not int64 classes.
    has_weight: bool = False
    ignore_index: int = -100
    smoothing: float = 0.0
    reduction: Literal["none", "mean", "sum"] = "mean"

    @property
    def _position_shape(self) -> tuple[int, ...]:
        return () if self.positions == 1 else (self.positions,)

    @property
    def input(self) -> TensorSpec:
        return self.make_spec(self.batch_size, self.classes, *self._position_shape)

    @property
    def target(self) -> TensorSpec:
        if self.soft_target:
            return self.input
        return self.make_spec(self.batch_size, *self._position_shape, dtype=torch.int64)

    @property
    def operands(self) -> tuple[TensorSpec | None, ...]:
        return self.input, self.target, self.make_spec(self.classes) if self.has_weight else None

    @property
    def output(self) -> TensorSpec:
        return (
            self.make_spec(self.batch_size, *self._position_shape)
            if self.reduction == "none"
            else self.make_spec()
        )

    @property
    def saved(self) -> TensorSpec | None:
        if not self.training:
            return None
        # In float16 grad_logits would underflow before it is multiplied by GradScaler's scale.
        needs_float32 = self.dtype == torch.float16
        return self.input._replace(dtype=torch.float32) if needs_float32 else self.input
