"""2-D transposed convolution."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ..backends.torch.conv import avoid_onednn_crash
from ..problems import ConvTransposeProblem, Pair, TensorSpec
from ..runtime.dispatcher import check_fallback, dispatch_op
from ..runtime.layout import is_channels_last, to_layout
from ..runtime.library import register_op
from ..runtime.op import Op, Options
from .arguments import is_convolvable, parse_pair
from .conv import get_conv_gradient_specs, is_strided_pointwise


class ConvTranspose(Op):
    name = "conv_transpose"
    operand_names = "x", "weight", "bias"
    tensor_schema = "Tensor x, Tensor weight, Tensor? bias"
    option_schema = "int[] stride, int[] padding, int[] output_padding, int groups, int[] dilation"
    problem_type = ConvTransposeProblem
    autocast = "low"
    tf32_setting = "conv"

    def parse_options(
        self, stride: Any, padding: Any, output_padding: Any, groups: Any, dilation: Any
    ) -> Options | None:
        pairs = [parse_pair(value) for value in (stride, padding, output_padding, dilation)]
        if None in pairs or type(groups) is not int:
            return None
        stride, padding, output_padding, dilation = pairs
        return stride, padding, output_padding, groups, dilation

    def describe(
        self,
        x: TensorSpec,
        weight: TensorSpec | None,
        bias: TensorSpec | None,
        stride: Pair,
        padding: Pair,
        output_padding: Pair,
        groups: int,
        dilation: Pair,
        *,
        training: bool,
    ) -> ConvTransposeProblem | None:
        if weight is None or not is_convolvable(x, weight, bias, stride, padding, dilation):
            return None
        batch_size, in_channels, height, width = x.shape
        weight_channels, out_channels_per_group, kernel_height, kernel_width = weight.shape
        if not (
            # Dilation allows more, but then no convolution maps the output's size to the input's.
            0 <= output_padding[0] < stride[0]
            and 0 <= output_padding[1] < stride[1]
            and groups >= 1
            and in_channels == weight_channels
            and in_channels % groups == 0
            and (bias is None or bias.shape == (out_channels_per_group * groups,))
        ):
            return None
        problem = ConvTransposeProblem(
            device=x.device,
            dtype=x.dtype,
            batch_size=batch_size,
            training=training,
            in_channels=in_channels,
            input_size=(height, width),
            out_channels=out_channels_per_group * groups,
            kernel_size=(kernel_height, kernel_width),
            stride=stride,
            padding=padding,
            output_padding=output_padding,
            dilation=dilation,
            groups=groups,
            has_bias=bias is not None,
            input_channels_last=x.is_channels_last,
            weight_channels_last=weight.is_channels_last,
        )
        return problem if problem.output_size[0] >= 1 and problem.output_size[1] >= 1 else None

    def get_gradient_specs(self, problem: Any, grad: TensorSpec) -> tuple[TensorSpec | None, ...]:
        return get_conv_gradient_specs(problem)

    def run_fallback(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        stride: Any,
        padding: Any,
        *others: Any,
    ) -> Tensor:
        options = stride, padding, *others
        if not is_strided_pointwise(x, weight, stride, padding):
            return F.conv_transpose2d(x, weight, bias, *options)
        y = F.conv_transpose2d(*avoid_onednn_crash(x, weight, stride, padding), bias, *options)
        return to_layout(y, is_channels_last(x) or is_channels_last(weight))


CONV_TRANSPOSE = register_op(ConvTranspose())


def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    output_padding: Any,
    groups: int,
    dilation: Any,
) -> Tensor:
    arguments = stride, padding, output_padding, groups, dilation
    options = CONV_TRANSPOSE.parse_options(*arguments)
    if options is None:
        result = CONV_TRANSPOSE.run_fallback(x, weight, bias, *arguments)
        return check_fallback(result, "a transposed convolution with these options")
    if isinstance(x, Tensor) and x.dim() == 3:
        return dispatch_op(CONV_TRANSPOSE, (x.unsqueeze(0), weight, bias), options).squeeze(0)
    return dispatch_op(CONV_TRANSPOSE, (x, weight, bias), options)
