"""Dropout on a flat tensor."""

from dataclasses import dataclass

import torch

from .base import Item, Items, Problem
from .spec import TensorSpec


@dataclass(frozen=True, kw_only=True)
class DropoutProblem(Problem):
    """Kernels: `forward(x, seed) -> (y, None)` and `backward(grad, seed) -> (dx, None)`.

    Each element is multiplied by 0 or by 1 / (1 - p). The factor depends only on the seed and the
    element's row-major index, so the backward pass regenerates the mask instead of saving it.
    """

    op_name = "dropout"

    shape: tuple[int, ...]
    p: float  # Strictly between 0 and 1.
    channels_last: bool = False

    @property
    def threshold(self) -> int:
        """An element is dropped if its 32 random bits are less than this."""
        return int(self.p * 2**32)

    @property
    def scale(self) -> float:
        return 1 / (1 - self.p)

    @property
    def output(self) -> TensorSpec:
        return self.make_spec(*self.shape, channels_last=self.channels_last)

    @property
    def operands(self) -> tuple[TensorSpec | None, ...]:
        return self.output, self.make_spec(dtype=torch.int64)

    def select_saved_tensors(
        self, operands: Items[Item], output: Item, saved: Item | None
    ) -> Items[Item]:
        _, seed = operands
        return (seed,)
