"""All of `torch.nn.functional`, faster where fastcnn has a kernel, and a few fused functions."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import torch.nn.functional as _torch_functional
from torch import Tensor

from .. import ops as _ops
from ..graph import converters as _converters
from ..ops.arguments import parse_pair as _parse_pair
from ..runtime.dispatcher import check_fallback as _check_fallback
from ..torch_private import get_legacy_reduction as _get_legacy_reduction
from .converted_call import run_converted as _run_converted
from .functional_1d import adaptive_avg_pool1d as adaptive_avg_pool1d
from .functional_1d import avg_pool1d as avg_pool1d
from .functional_1d import conv1d as conv1d
from .functional_1d import conv_transpose1d as conv_transpose1d
from .functional_1d import max_pool1d as max_pool1d

_Size = int | Sequence[int]

# FLOP counters such as ptflops temporarily replace these in torch's module. A call must reach the
# replacement to be counted.
_MAX_POOL2D = _torch_functional.max_pool2d
_AVG_POOL2D = _torch_functional.avg_pool2d
_ADAPTIVE_AVG_POOL2D = _torch_functional.adaptive_avg_pool2d


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: _Size = 1,
    padding: _Size | str = 0,
    dilation: _Size = 1,
    groups: int = 1,
) -> Tensor:
    """As `torch.nn.functional.conv2d`."""
    return _ops.conv(input, weight, bias, stride, padding, dilation, groups)


def conv2d_relu(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: _Size = 1,
    padding: _Size | str = 0,
    dilation: _Size = 1,
    groups: int = 1,
) -> Tensor:
    """`relu(conv2d(...))` in one pass."""
    return _ops.conv(input, weight, bias, stride, padding, dilation, groups, "relu")


def conv2d_relu_pool(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: _Size = 1,
    padding: _Size | str = 0,
    dilation: _Size = 1,
    groups: int = 1,
    *,
    pool: Literal["max", "avg", "sum"] = "max",
    pool_size: _Size = 2,
    pool_stride: _Size | None = None,
) -> Tensor:
    """A max, average or sum pool of `relu(conv2d(...))`.

    With a 2x2 pool of stride 2 this is one kernel, and the conv's output is never materialized.
    """
    if pool not in ("max", "avg", "sum"):
        raise ValueError(f"pool must be 'max', 'avg' or 'sum', not {pool!r}")
    arguments = input, weight, bias, stride, padding, dilation, groups
    if _parse_pair(pool_size) == (2, 2) and (
        pool_stride is None or _parse_pair(pool_stride) == (2, 2)
    ):
        return _ops.conv(*arguments, pool)
    if pool == "max":
        return _ops.max_pool(_ops.conv(*arguments), pool_size, pool_stride, 0, 1, False, relu=True)
    divisor = 1 if pool == "sum" else None
    return _ops.avg_pool(
        _ops.conv(*arguments, "relu"), pool_size, pool_stride, 0, False, True, divisor
    )


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: _Size = 1,
    padding: _Size = 0,
    output_padding: _Size = 0,
    groups: int = 1,
    dilation: _Size = 1,
) -> Tensor:
    """As `torch.nn.functional.conv_transpose2d`."""
    return _ops.conv_transpose(
        input, weight, bias, stride, padding, output_padding, groups, dilation
    )


def max_pool2d(
    input: Tensor,
    kernel_size: _Size,
    stride: _Size | None = None,
    padding: _Size = 0,
    dilation: _Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """As `torch.nn.functional.max_pool2d`."""
    window: Any = kernel_size, stride, padding, dilation, ceil_mode
    if _torch_functional.max_pool2d is not _MAX_POOL2D:
        return _torch_functional.max_pool2d(input, *window, return_indices)  # type: ignore[call-overload]
    if return_indices:
        result = _torch_functional.max_pool2d_with_indices(input, *window)
        return _check_fallback(result, "a max pool that returns its indices")
    return _ops.max_pool(input, *window)


def avg_pool2d(
    input: Tensor,
    kernel_size: _Size,
    stride: _Size | None = None,
    padding: _Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """As `torch.nn.functional.avg_pool2d`."""
    options: Any = kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    if _torch_functional.avg_pool2d is not _AVG_POOL2D:
        return _torch_functional.avg_pool2d(input, *options)
    return _ops.avg_pool(input, *options)


def sum_pool2d(
    input: Tensor,
    kernel_size: _Size,
    stride: _Size | None = None,
    padding: _Size = 0,
    ceil_mode: bool = False,
) -> Tensor:
    """The sum of each window: `avg_pool2d` with a divisor of one."""
    return avg_pool2d(input, kernel_size, stride, padding, ceil_mode, True, 1)


def adaptive_avg_pool2d(input: Tensor, output_size: int | Sequence[int | None] | None) -> Tensor:
    """As `torch.nn.functional.adaptive_avg_pool2d`."""
    if _torch_functional.adaptive_avg_pool2d is not _ADAPTIVE_AVG_POOL2D:
        return _torch_functional.adaptive_avg_pool2d(input, output_size)  # type: ignore[arg-type]
    return _ops.adaptive_avg_pool(input, output_size)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """As `torch.nn.functional.batch_norm`."""
    return _ops.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)


def batch_norm_relu(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
) -> Tensor:
    """`relu(batch_norm(...) + residual)` with no more memory passes than `batch_norm`."""
    return _ops.batch_norm(
        input, running_mean, running_var, weight, bias, training, momentum, eps, residual, "relu"
    )


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """As `torch.nn.functional.group_norm`."""
    arguments = input, num_groups, weight, bias, eps
    return _run_converted(_torch_functional.group_norm, _converters.convert_group_norm, arguments)


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """As `torch.nn.functional.instance_norm`. With running statistics it is torch's."""
    arguments = input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps
    stock = _torch_functional.instance_norm
    return _run_converted(stock, _converters.convert_instance_norm, arguments)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `torch.nn.functional.linear`."""
    return _ops.linear(input, weight, bias)


def linear_relu(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`relu(linear(...))` in one pass."""
    return _ops.linear(input, weight, bias, relu=True)


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """As `torch.nn.functional.dropout`, with a different random sequence on the CPU."""
    if training is not True:
        return _torch_functional.dropout(input, p, training, inplace)
    return _ops.dropout(input, p, inplace)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """As `torch.nn.functional.cross_entropy`."""
    if size_average is not None or reduce is not None:
        reduction = _get_legacy_reduction(size_average, reduce)
    return _ops.cross_entropy(input, target, weight, ignore_index, reduction, label_smoothing)


if TYPE_CHECKING:
    from torch.nn.functional import *  # type: ignore[assignment]  # noqa: F403
else:
    globals().update(
        {k: v for k, v in vars(_torch_functional).items() if k[0] != "_" and k not in globals()}
    )
    __all__ = [name for name in globals() if not name.startswith("_")]

    def __getattr__(name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(_torch_functional, name)
