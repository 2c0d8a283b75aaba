"""Converts `ConvReLU2d` and `SumPool2d` in torch.ao's static and quantization-aware workflows."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..import_hooks import call_after_import
from .layers import ConvReLU2d, SumPool2d
from .replacement import copy_as


class _Converter(NamedTuple):
    """A value of torch's module mappings, which calls `from_float(layer)` on it."""

    from_float: Callable[[Any], torch.nn.Module]


def _convert_conv_relu(target_class: Any, layer: ConvReLU2d) -> torch.nn.Module:
    fused = torch.ao.nn.intrinsic.ConvReLU2d(copy_as(layer, torch.nn.Conv2d), torch.nn.ReLU())
    for name in ("qconfig", "activation_post_process"):
        if hasattr(layer, name):
            setattr(fused, name, getattr(layer, name))
    return target_class.from_float(fused)


def _convert_sum_pool(layer: SumPool2d) -> torch.nn.Module:
    """torch's quantized pool keeps its input's scale, at which a sum would saturate."""
    window = layer.kernel_size, layer.stride, layer.padding, layer.ceil_mode
    return torch.nn.Sequential(
        torch.ao.nn.quantized.DeQuantize(),
        torch.nn.AvgPool2d(*window, divisor_override=1),
        torch.ao.nn.quantized.Quantize.from_float(layer),
    )


def _register_converters(mappings: Any) -> None:
    static = mappings.DEFAULT_STATIC_QUANT_MODULE_MAPPINGS
    static[SumPool2d] = _Converter(_convert_sum_pool)
    for mapping in (static, mappings.DEFAULT_QAT_MODULE_MAPPINGS):
        convert = functools.partial(_convert_conv_relu, mapping[torch.ao.nn.intrinsic.ConvReLU2d])
        mapping[ConvReLU2d] = _Converter(convert)


call_after_import("torch.ao.quantization.quantization_mappings", _register_converters)
