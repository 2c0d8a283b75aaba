"""2-D max or average pooling. A sum is an average with divisor 1, a global pool one window."""

from dataclasses import dataclass
from typing import Literal

import torch

from .base import Pair, Problem
from .spec import TensorSpec


@dataclass(frozen=True, kw_only=True)
class PoolProblem(Problem):
    """Kernels: `forward(x) -> (y, mask)` and `backward(grad, mask) -> (dx,)`.

    Only "max" has a mask: one byte per element of `y`, in its layout, holding the argmax index
    `row * kernel_width + column` within the window, padding included. It is BLOCKED if the window
    contains only padding or, with `relu`, if the maximum is <= 0. So a max window has at most 255
    positions.
    """

    op_name = "pool"

    kind: Literal["max", "avg"]
    channels: int
    input_size: Pair
    kernel_size: Pair
    stride: Pair
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)  # "max" only.
    ceil_mode: bool = False
    relu: bool = False  # "max" only: a ReLU is applied to the result.
    count_include_pad: bool = True  # "avg" only.
    divisor: int | None = None  # "avg" only: replaces the window's size. Never 0.
    channels_last: bool = False

    @property
    def output_size(self) -> Pair:
        return self._count_windows(0), self._count_windows(1)

    def _count_windows(self, axis: int) -> int:
        size, stride, padding = self.input_size[axis], self.stride[axis], self.padding[axis]
        last_start = size + 2 * padding - self.dilation[axis] * (self.kernel_size[axis] - 1) - 1
        if not self.ceil_mode:
            return last_start // stride + 1
        count = (last_start + stride - 1) // stride + 1
        starts_outside_input = (count - 1) * stride >= size + padding
        return count - 1 if starts_outside_input else count

    @property
    def is_global(self) -> bool:
        return (
            self.kernel_size == self.input_size
            and self.padding == (0, 0)
            and self.output_size == (1, 1)
        )

    @property
    def input(self) -> TensorSpec:
        return self.make_spec(
            self.batch_size, self.channels, *self.input_size, channels_last=self.channels_last
        )

    @property
    def operands(self) -> tuple[TensorSpec | None, ...]:
        return (self.input,)

    @property
    def output(self) -> TensorSpec:
        shape = (self.batch_size, self.channels, *self.output_size)
        return self.make_spec(*shape, channels_last=self.channels_last)

    @property
    def saved(self) -> TensorSpec | None:
        has_mask = self.kind == "max" and self.training
        return self.output._replace(dtype=torch.uint8) if has_mask else None
