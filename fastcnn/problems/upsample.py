"""Nearest-neighbour and bilinear resizing."""

from dataclasses import dataclass
from typing import Literal

from .base import Item, Items, Pair, Problem
from .spec import TensorSpec

UpsampleMode = Literal["nearest", "bilinear"]


@dataclass(frozen=True, kw_only=True)
class UpsampleProblem(Problem):
    """Kernels: `forward(x) -> (y, None)` and `backward(grad) -> (dx,)`.

    Source coordinates are computed in float32, as in ATen. Along an axis, `ratio` is
    1 / scale_factor or, without one, input size / output size. Output index i then reads:

    nearest             min(floor(i * ratio), input size - 1)
    bilinear            max((i + 0.5) * ratio - 0.5, 0)
    with align_corners  i * ((input size - 1) / (output size - 1))
    """

    op_name = "upsample"

    channels: int
    input_size: Pair
    output_size: Pair
    mode: UpsampleMode = "nearest"
    align_corners: bool = False  # "bilinear" only.
    height_scale_factor: float = 0.0  # 0 if the caller gave the output size.
    width_scale_factor: float = 0.0
    channels_last: bool = False

    def _make_image_spec(self, size: Pair) -> TensorSpec:
        shape = self.batch_size, self.channels, *size
        return self.make_spec(*shape, channels_last=self.channels_last)

    @property
    def is_single_aten_call(self) -> bool:
        return True

    @property
    def input(self) -> TensorSpec:
        return self._make_image_spec(self.input_size)

    @property
    def operands(self) -> tuple[TensorSpec | None, ...]:
        return (self.input,)

    @property
    def output(self) -> TensorSpec:
        return self._make_image_spec(self.output_size)

    def select_saved_tensors(
        self, operands: Items[Item], output: Item, saved: Item | None
    ) -> Items[Item]:
        return ()
