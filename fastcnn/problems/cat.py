"""Concatenation of images along the channels."""

from dataclasses import dataclass

from .base import Pair, Problem
from .spec import TensorSpec


@dataclass(frozen=True, kw_only=True)
class CatProblem(Problem):
    """Kernels: `forward(*inputs) -> (y, None)`. The gradients are views, and need no kernel."""

    op_name = "cat"

    channel_counts: tuple[int, ...]
    input_size: Pair
    channels_last: bool

    @property
    def is_single_aten_call(self) -> bool:
        return True

    def _make_images(self, channels: int) -> TensorSpec:
        shape = self.batch_size, channels, *self.input_size
        return self.make_spec(*shape, channels_last=self.channels_last)

    @property
    def operands(self) -> tuple[TensorSpec | None, ...]:
        return tuple(map(self._make_images, self.channel_counts))

    @property
    def output(self) -> TensorSpec:
        return self._make_images(sum(self.channel_counts))
