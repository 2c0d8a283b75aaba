"""What TorchScript compiles in place of fastcnn's functions: ATen operators only."""

from typing import Optional

import torch.nn.functional as torch_functional
from torch import Tensor
from torch.jit.annotations import BroadcastingList2

from ..torch_private import register_script_replacement
from . import functional


def conv2d_relu(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: BroadcastingList2[int] = 1,
    padding: int | tuple[int, int] | str = 0,
    dilation: BroadcastingList2[int] = 1,
    groups: int = 1,
) -> Tensor:
    # TorchScript picks an overload of conv2d only once the union is narrowed.
    if isinstance(padding, str):
        return torch_functional.conv2d(
            input, weight, bias, stride, padding, dilation, groups
        ).relu()
    padding_2d = (padding, padding) if isinstance(padding, int) else padding
    return torch_functional.conv2d(input, weight, bias, stride, padding_2d, dilation, groups).relu()


def conv2d_relu_pool(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: BroadcastingList2[int] = 1,
    padding: int | tuple[int, int] | str = 0,
    dilation: BroadcastingList2[int] = 1,
    groups: int = 1,
    pool: str = "max",
    pool_size: BroadcastingList2[int] = 2,
    pool_stride: Optional[BroadcastingList2[int]] = None,  # noqa: UP045
) -> Tensor:
    if pool not in ("max", "avg", "sum"):
        raise ValueError(f"pool must be 'max', 'avg' or 'sum', not '{pool}'")
    y = conv2d_relu(input, weight, bias, stride, padding, dilation, groups)
    window_stride = pool_size if pool_stride is None else pool_stride
    if pool == "max":
        return torch_functional.max_pool2d(y, pool_size, window_stride)
    return torch_functional.avg_pool2d(
        y, pool_size, window_stride, divisor_override=1 if pool == "sum" else None
    )


def sum_pool2d(
    input: Tensor,
    kernel_size: BroadcastingList2[int],
    stride: Optional[BroadcastingList2[int]] = None,  # noqa: UP045
    padding: BroadcastingList2[int] = 0,
    ceil_mode: bool = False,
) -> Tensor:
    window_stride = kernel_size if stride is None else stride
    return torch_functional.avg_pool2d(
        input, kernel_size, window_stride, padding, ceil_mode, divisor_override=1
    )


def batch_norm_relu(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    residual: Tensor | None = None,
) -> Tensor:
    z = torch_functional.batch_norm(
        input, running_mean, running_var, weight, bias, training, momentum, eps
    )
    return z.relu() if residual is None else (z + residual).relu()


def linear_relu(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch_functional.linear(input, weight, bias).relu()


for _name, _function in vars(functional).items():
    _module_name = getattr(_function, "__module__", None) or ""
    if not _name.startswith("_") and _module_name.startswith(functional.__name__):
        register_script_replacement(
            _function, globals().get(_name) or getattr(torch_functional, _name)
        )
