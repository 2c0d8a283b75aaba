"""A 2-D transposed convolution."""

from dataclasses import dataclass

from .base import Item, Items, Pair, Problem
from .conv import ConvProblem
from .spec import TensorSpec


@dataclass(frozen=True, kw_only=True)
class ConvTransposeProblem(Problem):
    """Kernels: `forward(x, weight, bias) -> (y, None)` and
    `backward(grad, x, weight) -> (dx, dweight, dbias)`.
    """

    op_name = "conv_transpose"

    in_channels: int
    input_size: Pair
    out_channels: int
    kernel_size: Pair
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    output_padding: Pair = (0, 0)  # Less than the stride.
    dilation: Pair = (1, 1)
    groups: int = 1
    has_bias: bool = True
    input_channels_last: bool = False
    weight_channels_last: bool = False
    tf32: bool = False

    @property
    def output_size(self) -> Pair:
        height, width = (
            (self.input_size[i] - 1) * self.stride[i]
            - 2 * self.padding[i]
            + self.dilation[i] * (self.kernel_size[i] - 1)
            + self.output_padding[i]
            + 1
            for i in (0, 1)
        )
        return height, width

    def make_adjoint_conv(self, training: bool = True) -> ConvProblem:
        """The convolution that maps this one's output to its input, with the same weight."""
        return ConvProblem(
            device=self.device,
            dtype=self.dtype,
            batch_size=self.batch_size,
            training=training,
            in_channels=self.out_channels,
            input_size=self.output_size,
            out_channels=self.in_channels,
            kernel_size=self.kernel_size,
            stride=self.stride,
            padding=self.padding,
            dilation=self.dilation,
            groups=self.groups,
            has_bias=False,
            input_channels_last=self.input_channels_last or self.weight_channels_last,
            weight_channels_last=self.weight_channels_last,
            output_channels_last=self.input_channels_last,
            tf32=self.tf32,
        )

    @property
    def operands(self) -> tuple[TensorSpec | None, ...]:
        adjoint = self.make_adjoint_conv()
        return (
            adjoint.output,
            adjoint.weight,
            self.make_spec(self.out_channels) if self.has_bias else None,
        )

    @property
    def output(self) -> TensorSpec:
        return self.make_adjoint_conv().input

    def select_saved_tensors(
        self, operands: Items[Item], output: Item, saved: Item | None
    ) -> Items[Item]:
        x, weight, _ = operands
        return x, weight
