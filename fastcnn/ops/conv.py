"""2-D convolution with an optional ReLU and 2x2 pool."""

import dataclasses
import typing
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ..backends.torch.conv import triggers_onednn_crash
from ..problems import ConvProblem, ConvTransposeProblem, Epilogue, Pair, TensorSpec
from ..runtime.dispatcher import check_fallback, dispatch_op
from ..runtime.guards import is_plain_tensor
from ..runtime.layout import is_channels_last, to_layout
from ..runtime.library import register_op
from ..runtime.op import Op, Options
from .arguments import is_convolvable, is_in_range, parse_pair

_EPILOGUES = typing.get_args(Epilogue)


class Conv(Op):
    name = "conv"
    operand_names = "x", "weight", "bias"
    tensor_schema = "Tensor x, Tensor weight, Tensor? bias"
    option_schema = (
        "int[] stride, int[] padding, int[] dilation, int groups, str epilogue, "
        "bool? output_last, bool rough"
    )
    problem_type = ConvProblem
    autocast = "low"
    tf32_setting = "conv"

    def parse_options(
        self,
        stride: Any,
        padding: Any,
        dilation: Any,
        groups: Any,
        epilogue: Epilogue = "none",
        output_channels_last: bool | None = None,
        allow_inexact_zeros: bool = False,
    ) -> Options | None:
        geometry = parse_geometry(stride, padding, dilation, groups)
        return geometry and (*geometry, epilogue, output_channels_last, allow_inexact_zeros)

    def describe(
        self,
        x: TensorSpec,
        weight: TensorSpec | None,
        bias: TensorSpec | None,
        stride: Pair,
        padding: Pair,
        dilation: Pair,
        groups: int,
        epilogue: Epilogue,
        output_channels_last: bool | None,
        allow_inexact_zeros: bool = False,
        *,
        training: bool,
    ) -> ConvProblem | None:
        if weight is None or not is_convolvable(x, weight, bias, stride, padding, dilation):
            return None
        batch_size, in_channels, height, width = x.shape
        out_channels, channels_per_group, kernel_height, kernel_width = weight.shape
        if not (
            groups >= 1
            and in_channels == channels_per_group * groups
            and out_channels % groups == 0
            and (bias is None or bias.shape == (out_channels,))
            and epilogue in _EPILOGUES
        ):
            return None
        input_channels_last, weight_channels_last = (
            _is_input_channels_last(x),
            weight.is_channels_last,
        )
        problem = ConvProblem(
            device=x.device,
            dtype=x.dtype,
            batch_size=batch_size,
            training=training,
            in_channels=in_channels,
            input_size=(height, width),
            out_channels=out_channels,
            kernel_size=(kernel_height, kernel_width),
            stride=stride,
            padding=padding,
            dilation=dilation,
            groups=groups,
            has_bias=bias is not None,
            epilogue=epilogue,
            input_channels_last=input_channels_last,
            weight_channels_last=weight_channels_last,
            output_channels_last=(input_channels_last or weight_channels_last)
            if output_channels_last is None
            else output_channels_last,
            allow_inexact_zeros=allow_inexact_zeros,
        )
        if (
            output_channels_last is None
            and epilogue != "none"
            and problem.output_channels_last
            and (out_channels == 1 or problem.conv_size == (1, 1))
        ):
            # Such a tensor is dense in both layouts, and torch's ReLU gives it NCHW strides.
            problem = dataclasses.replace(problem, output_channels_last=False)
        min_size = 2 if problem.has_pool else 1
        conv_height, conv_width = problem.conv_size
        return problem if conv_height >= min_size and conv_width >= min_size else None

    def get_gradient_specs(self, problem: Any, grad: TensorSpec) -> tuple[TensorSpec | None, ...]:
        return get_conv_gradient_specs(problem)

    def run_fallback(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        stride: Any,
        padding: Any,
        dilation: Any,
        groups: int,
        epilogue: Epilogue,
        output_channels_last: bool | None,
        allow_inexact_zeros: bool = False,
    ) -> Tensor:
        if is_strided_pointwise(x, weight, stride, padding):
            if output_channels_last is None:
                output_channels_last = is_channels_last(x) or is_channels_last(weight)
            x, stride = x[:, :, :: stride[0], :: stride[1]], 1
        y = F.conv2d(x, weight, bias, stride, padding, dilation, groups)
        if epilogue != "none":
            y = y.relu()
        if epilogue == "max":
            y = F.max_pool2d(y, 2)
        elif epilogue in ("avg", "sum"):
            y = F.avg_pool2d(y, 2, divisor_override=1 if epilogue == "sum" else None)
        if output_channels_last is not None and is_plain_tensor(y) and y.dim() == 4:
            y = to_layout(y, output_channels_last)
        return y


def _is_input_channels_last(x: TensorSpec) -> bool:
    """torch copies an input that is not dense, and reads a copy of shape (N, 1, 1, 1) as NCHW."""
    return x.is_channels_last and (x.shape[1:] != (1, 1, 1) or x.is_dense(channels_last=True))


def parse_geometry(
    stride: Any, padding: Any, dilation: Any, groups: Any
) -> tuple[Pair, Pair, Pair, int] | None:
    stride, dilation = parse_pair(stride), parse_pair(dilation)
    padding = (0, 0) if type(padding) is str and padding == "valid" else parse_pair(padding)
    if stride is None or padding is None or dilation is None or type(groups) is not int:
        return None
    return stride, padding, dilation, groups


def compute_same_padding(
    weight_shape: tuple[int, ...], stride: Any, dilation: Any
) -> tuple[Pair, Pair] | None:
    """For `padding="same"`, returns the padding of each side and the extra zeros after the data."""
    dilation = parse_pair(dilation)
    if len(weight_shape) != 4 or parse_pair(stride) != (1, 1) or dilation is None:
        return None
    if not is_in_range(dilation, 1) or 0 in weight_shape:
        return None
    rows, columns = dilation[0] * (weight_shape[2] - 1), dilation[1] * (weight_shape[3] - 1)
    return (rows // 2, columns // 2), (rows % 2, columns % 2)


def get_conv_gradient_specs(
    problem: ConvProblem | ConvTransposeProblem,
) -> tuple[TensorSpec | None, ...]:
    """As in torch, a channels-last weight makes the input's gradient channels-last.

    Not at batch size 1, where torch's CPU instance norm would misread such a gradient.
    """
    x, *parameters = problem.operands
    if (
        x is not None
        and problem.weight_channels_last
        and not problem.input_channels_last
        and problem.batch_size > 1
    ):
        x = x.as_dense(channels_last=True)
    return x, *parameters


def is_strided_pointwise(x: Tensor, weight: Tensor, stride: Any, padding: Any) -> bool:
    """Whether this conv or transposed conv could crash oneDNN if passed to ATen unchanged."""
    pair = parse_pair(stride)
    return (
        pair is not None
        and pair == stride
        and is_in_range(pair, 1)
        and padding == (0, 0)
        and is_plain_tensor(x)
        and is_plain_tensor(weight)
        and x.dim() == weight.dim() == 4
        and triggers_onednn_crash(x, weight, pair, padding)
    )


CONV = register_op(Conv())


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
    epilogue: Epilogue = "none",
    output_channels_last: bool | None = None,
    allow_inexact_zeros: bool = False,
) -> Tensor:
    """`output_channels_last` overrides torch's rule for the output's layout. `allow_inexact_zeros`
    is for an output that only feeds a batch norm, so exact zeros and ties may be perturbed."""
    arguments = dilation, groups, epilogue, output_channels_last, allow_inexact_zeros
    if type(padding) is str and padding == "same":
        if not (is_plain_tensor(x) and is_plain_tensor(weight)):
            return CONV.run_fallback(x, weight, bias, stride, padding, *arguments)
        same = compute_same_padding(tuple(weight.shape), stride, dilation)
        if same is not None and x.dim() in (3, 4) and x.numel():
            padding, (extra_rows, extra_columns) = same
            if extra_rows or extra_columns:
                x = F.pad(x, (0, extra_columns, 0, extra_rows))
    options = CONV.parse_options(stride, padding, *arguments)
    if options is None:
        result = CONV.run_fallback(x, weight, bias, stride, padding, *arguments)
        return check_fallback(result, "a convolution with these options")
    if isinstance(x, Tensor) and x.dim() == 3:
        return dispatch_op(CONV, (x.unsqueeze(0), weight, bias), options).squeeze(0)
    return dispatch_op(CONV, (x, weight, bias), options)
