"""The 1-D layers, with torch's arguments, initial weights and `state_dict`."""

import torch
from torch import Tensor

from . import functional as F
from .layer_types import register_subclass
from .layers import BatchNorm2d
from .replacement import Replacement, builtin_layer


@builtin_layer
class Conv1d(torch.nn.Conv1d, metaclass=Replacement):
    """`torch.nn.Conv1d`. In a `Sequential` it fuses with the norm or the ReLU that follows."""

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.weight, self.bias)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.padding_mode != "zeros":
            input = F.pad(input, self._reversed_padding_repeated_twice, self.padding_mode)
            return F.conv1d(input, weight, bias, self.stride, (0,), self.dilation, self.groups)
        return F.conv1d(input, weight, bias, self.stride, self.padding, self.dilation, self.groups)


@builtin_layer
class ConvTranspose1d(torch.nn.ConvTranspose1d, metaclass=Replacement):
    """`torch.nn.ConvTranspose1d`."""

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if self.padding_mode != "zeros":
            raise ValueError(f"padding_mode must be 'zeros', got '{self.padding_mode}'")
        stride, padding, dilation = self.stride, self.padding, self.dilation
        assert isinstance(padding, tuple)
        output_padding = self._output_padding(
            input, output_size, stride, padding, self.kernel_size, 1, dilation  # type: ignore[arg-type]
        )  # fmt: skip
        return F.conv_transpose1d(
            input, self.weight, self.bias, stride, padding, output_padding, self.groups, dilation
        )


@builtin_layer
class MaxPool1d(torch.nn.MaxPool1d, metaclass=Replacement):
    """`torch.nn.MaxPool1d`."""

    # With `return_indices` the result is a pair, and TorchScript would enforce an annotation.
    def forward(self, input: Tensor):  # type: ignore[no-untyped-def]
        return F.max_pool1d(
            input,
            self.kernel_size,
            self.stride,
            self.padding,
            self.dilation,
            ceil_mode=self.ceil_mode,
            return_indices=self.return_indices,
        )


@builtin_layer
class AvgPool1d(torch.nn.AvgPool1d, metaclass=Replacement):
    """`torch.nn.AvgPool1d`."""

    def forward(self, input: Tensor) -> Tensor:
        kernel_size, stride, padding = self.kernel_size, self.stride, self.padding
        return F.avg_pool1d(
            input, kernel_size, stride, padding, self.ceil_mode, self.count_include_pad
        )


@builtin_layer
class AdaptiveAvgPool1d(torch.nn.AdaptiveAvgPool1d, metaclass=Replacement):
    """`torch.nn.AdaptiveAvgPool1d`."""

    def forward(self, input: Tensor) -> Tensor:
        return F.adaptive_avg_pool1d(input, self.output_size)


@builtin_layer
class BatchNorm1d(torch.nn.BatchNorm1d, metaclass=Replacement):
    """`torch.nn.BatchNorm1d`. In a `Sequential` it fuses with the activation that follows."""

    forward = BatchNorm2d.forward


for _layer in Conv1d, ConvTranspose1d, MaxPool1d, AvgPool1d, AdaptiveAvgPool1d, BatchNorm1d:
    register_subclass(_layer)
