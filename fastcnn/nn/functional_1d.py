"""The 1-D functions of `torch.nn.functional`, as views onto the 2-D kernels."""

import functools
from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ..graph import converters
from .converted_call import run_converted

Size = int | Sequence[int]

_convert_conv = functools.partial(converters.convert_1d, converters.convert_conv2d)
_convert_transposed = functools.partial(converters.convert_1d, converters.convert_conv_transpose2d)
_convert_max_pool = functools.partial(converters.convert_1d, converters.convert_max_pool2d)
_convert_avg_pool = functools.partial(converters.convert_1d, converters.convert_avg_pool2d)
_convert_adaptive = functools.partial(converters.convert_1d, converters.convert_adaptive_avg_pool2d)


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Tensor:
    """As `torch.nn.functional.conv1d`."""
    arguments = input, weight, bias, stride, padding, dilation, groups
    return run_converted(F.conv1d, _convert_conv, arguments)


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
) -> Tensor:
    """As `torch.nn.functional.conv_transpose1d`."""
    arguments = input, weight, bias, stride, padding, output_padding, groups, dilation
    return run_converted(F.conv_transpose1d, _convert_transposed, arguments)


def max_pool1d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """As `torch.nn.functional.max_pool1d`."""
    arguments = input, kernel_size, stride, padding, dilation, ceil_mode, return_indices
    return run_converted(F.max_pool1d, _convert_max_pool, arguments)


def avg_pool1d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """As `torch.nn.functional.avg_pool1d`."""
    window = kernel_size, () if stride is None else stride, padding, ceil_mode
    return run_converted(F.avg_pool1d, _convert_avg_pool, (input, *window, count_include_pad))


def adaptive_avg_pool1d(input: Tensor, output_size: Size) -> Tensor:
    """As `torch.nn.functional.adaptive_avg_pool1d`."""
    return run_converted(F.adaptive_avg_pool1d, _convert_adaptive, (input, output_size))
