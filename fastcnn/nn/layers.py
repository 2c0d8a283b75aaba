"""Layers with torch's arguments, initial weights and `state_dict`, on fastcnn's functions."""

import functools
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from ..graph.converters import convert_avg_pool2d
from . import functional as F
from .hooked_relu import expose_relu_to_captum
from .layer_types import (
    POOL_WINDOW,
    LayerType,
    convert_conv_relu,
    register_layer,
    register_subclass,
)
from .replacement import Replacement, builtin_layer, is_called_from

Size = int | tuple[int, int]


@builtin_layer
class Conv2d(torch.nn.Conv2d, metaclass=Replacement):
    """`torch.nn.Conv2d`. In a `Sequential` it fuses with the ReLU and the pool that follow."""

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.weight, self.bias)

    # Subclasses call and override this, as they do torch's.
    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.padding_mode != "zeros":
            input = F.pad(input, self._reversed_padding_repeated_twice, self.padding_mode)
            return F.conv2d(input, weight, bias, self.stride, (0, 0), self.dilation, self.groups)
        return F.conv2d(input, weight, bias, self.stride, self.padding, self.dilation, self.groups)


@builtin_layer
class ConvReLU2d(Conv2d):
    """A `Conv2d` and a ReLU in one op, with `Conv2d`'s arguments and `state_dict`."""

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        stride, dilation, groups = self.stride, self.dilation, self.groups
        if self.padding_mode != "zeros":
            input = F.pad(input, self._reversed_padding_repeated_twice, self.padding_mode)
            return F.conv2d_relu(input, weight, bias, stride, (0, 0), dilation, groups)
        return F.conv2d_relu(input, weight, bias, stride, self.padding, dilation, groups)

    def __setattr__(self, name: str, value: Any) -> None:
        # The function cannot be patched, since it is often imported by name before fastcnn.
        if isinstance(value, torch.nn.Parameter) and is_called_from(
            torch.nn.utils.fuse_conv_bn_eval
        ):
            raise TypeError(
                "fuse_conv_bn_eval cannot fold a batch norm into a ConvReLU2d, because the ReLU "
                "comes between the two. Fold only norms that follow a Conv2d"
            )
        super().__setattr__(name, value)

    def apply(self, fn: Callable[[torch.nn.Module], None]) -> Self:
        expose_relu_to_captum(self, fn)
        return super().apply(fn)


@builtin_layer
class ConvTranspose2d(torch.nn.ConvTranspose2d, metaclass=Replacement):
    """`torch.nn.ConvTranspose2d`."""

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if self.padding_mode != "zeros":
            raise ValueError(f"padding_mode must be 'zeros', got '{self.padding_mode}'")
        stride, dilation, kernel_size = self.stride, self.dilation, self.kernel_size
        padding = self.padding
        assert isinstance(padding, tuple)
        output_padding = self._output_padding(
            input, output_size, stride, padding, kernel_size, 2, dilation  # type: ignore[arg-type]
        )  # fmt: skip
        return F.conv_transpose2d(
            input, self.weight, self.bias, stride, padding, output_padding, self.groups, dilation
        )


@builtin_layer
class MaxPool2d(torch.nn.MaxPool2d, metaclass=Replacement):
    """`torch.nn.MaxPool2d`. It saves one byte per output for backward, and not its input."""

    # With `return_indices` the result is a pair, and TorchScript would enforce an annotation.
    def forward(self, input: Tensor):  # type: ignore[no-untyped-def]
        return F.max_pool2d(
            input,
            self.kernel_size,
            self.stride,
            self.padding,
            self.dilation,
            ceil_mode=self.ceil_mode,
            return_indices=self.return_indices,
        )


@builtin_layer
class AvgPool2d(torch.nn.AvgPool2d, metaclass=Replacement):
    """`torch.nn.AvgPool2d`."""

    def forward(self, input: Tensor) -> Tensor:
        return F.avg_pool2d(
            input,
            self.kernel_size,
            self.stride,
            self.padding,
            self.ceil_mode,
            self.count_include_pad,
            self.divisor_override,
        )


@builtin_layer
class SumPool2d(torch.nn.Module):
    """The sum of each window. The arguments are `AvgPool2d`'s, and padding is zero."""

    __constants__ = ("kernel_size", "stride", "padding", "ceil_mode")

    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__()
        self.kernel_size = kernel_size
        self.stride = kernel_size if stride is None else stride
        self.padding = padding
        self.ceil_mode = ceil_mode

    def forward(self, input: Tensor) -> Tensor:
        return F.sum_pool2d(input, self.kernel_size, self.stride, self.padding, self.ceil_mode)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)}" for name in self.__constants__)


@builtin_layer
class AdaptiveAvgPool2d(torch.nn.AdaptiveAvgPool2d, metaclass=Replacement):
    """`torch.nn.AdaptiveAvgPool2d`."""

    def forward(self, input: Tensor) -> Tensor:
        return F.adaptive_avg_pool2d(input, self.output_size)


@builtin_layer
class BatchNorm2d(torch.nn.BatchNorm2d, metaclass=Replacement):
    """`torch.nn.BatchNorm2d`. In a `Sequential` it fuses with the activation that follows."""

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        mean, variance, counter = self.running_mean, self.running_var, self.num_batches_tracked
        weight, bias = self.weight, self.bias
        momentum = 0.0 if self.momentum is None else self.momentum
        if not self.training:
            untracked = mean is None and variance is None
            return F.batch_norm(input, mean, variance, weight, bias, untracked, momentum, self.eps)
        if not self.track_running_stats:
            return F.batch_norm(input, None, None, weight, bias, True, momentum, self.eps)
        if counter is not None:
            counter.add_(1)
            if self.momentum is None:  # Cumulative moving average.
                momentum = 1.0 / float(counter)
        return F.batch_norm(input, mean, variance, weight, bias, True, momentum, self.eps)


@builtin_layer
class GroupNorm(torch.nn.GroupNorm, metaclass=Replacement):
    """`torch.nn.GroupNorm`. In a `Sequential` it fuses with the activation that follows."""

    def forward(self, input: Tensor) -> Tensor:
        return F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


@builtin_layer
class InstanceNorm2d(torch.nn.InstanceNorm2d, metaclass=Replacement):
    """`torch.nn.InstanceNorm2d`. In a `Sequential` it fuses with the activation that follows."""

    def _apply_instance_norm(self, input: Tensor) -> Tensor:
        momentum = 0.0 if self.momentum is None else self.momentum
        return F.instance_norm(
            input,
            self.running_mean,
            self.running_var,
            self.weight,
            self.bias,
            self.training or not self.track_running_stats,
            momentum,
            self.eps,
        )


@builtin_layer
class Linear(torch.nn.Linear, metaclass=Replacement):
    """`torch.nn.Linear`. In a `Sequential` it fuses with the ReLU that follows."""

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight, self.bias)


@builtin_layer
class Dropout(torch.nn.Dropout, metaclass=Replacement):
    """`torch.nn.Dropout`. Its mask differs from torch's, but uses the same generator."""

    def forward(self, input: Tensor) -> Tensor:
        return F.dropout(input, self.p, self.training, self.inplace)


@builtin_layer
class CrossEntropyLoss(torch.nn.CrossEntropyLoss, metaclass=Replacement):
    """`torch.nn.CrossEntropyLoss`, with the softmax and the loss in one op."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(
            input,
            target,
            weight=self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )


_POOLS = MaxPool2d, AvgPool2d, AdaptiveAvgPool2d
_NORMS = BatchNorm2d, GroupNorm, InstanceNorm2d
for _layer in (Conv2d, ConvTranspose2d, *_POOLS, *_NORMS, Linear, Dropout):
    register_subclass(_layer)
register_subclass(ConvReLU2d, convert=convert_conv_relu)
register_layer(
    SumPool2d, LayerType(functools.partial(convert_avg_pool2d, divisor_override=1), POOL_WINDOW)
)
