"""A 2-D convolution with its fused epilogue."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import torch

from .base import Item, Items, Pair, Problem
from .spec import TensorSpec

# The pooling epilogues are bias, then ReLU, then a 2x2 pool of stride 2 that drops an odd last
# row or column.
Epilogue = Literal["none", "relu", "max", "avg", "sum"]


@dataclass(frozen=True, kw_only=True)
class ConvProblem(Problem):
    """Kernels: `forward(x, weight, bias) -> (y, mask)` and
    `backward(grad, x, weight, relu_mask) -> (dx, dweight, dbias)`.

    `relu_mask` is `mask` for a pooling epilogue, `y` for "relu", and None for "none". `mask` has
    one byte per element of `y`, in the same layout. Window positions are numbered
    `2 * row + column`. For "max", the byte is the argmax position, or BLOCKED if the maximum is
    <= 0. For "avg" and "sum", bit i is set unless the value at position i is <= 0. Values are
    rounded to `dtype` before they are compared.
    """

    op_name = "conv"
    weight_indices: ClassVar[tuple[int, ...]] = 1, 2

    in_channels: int
    input_size: Pair
    out_channels: int
    kernel_size: Pair
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)
    groups: int = 1
    has_bias: bool = True
    epilogue: Epilogue = "none"
    input_channels_last: bool = False  # The three layouts are independent.
    weight_channels_last: bool = False
    output_channels_last: bool = False
    # Rounding may perturb exact zeros and ties, because only a batch norm reads the output.
    allow_inexact_zeros: bool = False
    tf32: bool = False  # torch's settings allow rounding float32 operands to TF32.

    @property
    def has_pool(self) -> bool:
        return self.epilogue not in ("none", "relu")

    @property
    def conv_size(self) -> Pair:
        """Height and width before pooling."""
        height, width = (
            (
                self.input_size[i]
                + 2 * self.padding[i]
                - self.dilation[i] * (self.kernel_size[i] - 1)
                - 1
            )
            // self.stride[i]
            + 1
            for i in (0, 1)
        )
        return height, width

    @property
    def input(self) -> TensorSpec:
        return self.make_spec(
            self.batch_size,
            self.in_channels,
            *self.input_size,
            channels_last=self.input_channels_last,
        )

    @property
    def weight(self) -> TensorSpec:
        shape = (self.out_channels, self.in_channels // self.groups, *self.kernel_size)
        return self.make_spec(*shape, channels_last=self.weight_channels_last)

    @property
    def bias(self) -> TensorSpec:
        return self.make_spec(self.out_channels)

    @property
    def operands(self) -> tuple[TensorSpec | None, ...]:
        return self.input, self.weight, self.bias if self.has_bias else None

    @property
    def output(self) -> TensorSpec:
        height, width = self.conv_size
        if self.has_pool:
            height, width = height // 2, width // 2
        return self.make_spec(
            self.batch_size,
            self.out_channels,
            height,
            width,
            channels_last=self.output_channels_last,
        )

    @property
    def saved(self) -> TensorSpec | None:
        return self.output._replace(dtype=torch.uint8) if self.has_pool and self.training else None

    @property
    def bytes_saved_by_fusion(self) -> int:
        return 4 * self.output.numel * self.dtype.itemsize if self.has_pool else 0

    def select_saved_tensors(
        self, operands: Items[Item], output: Item, saved: Item | None
    ) -> Items[Item]:
        x, weight, *_ = operands
        return x, weight, output if self.epilogue == "relu" else saved
