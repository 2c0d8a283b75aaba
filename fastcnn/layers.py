"""Layers for `fastcnn.CNN`, which infer their input sizes from the previous layer."""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, asdict, dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import torch

from . import keras_names
from .activations import ACTIVATION_TYPES

__all__ = [
    "AvgPool",
    "BatchNorm",
    "Conv",
    "Dense",
    "Dropout",
    "Flatten",
    "GlobalAvgPool",
    "Layer",
    "MaxPool",
    "SumPool",
]

Shape = tuple[int, ...]  # Of one example.
Size = int | Sequence[int]
BuildResult = tuple[list[torch.nn.Module], Shape]  # The modules and their output shape.

ACTIVATIONS: dict[str, Callable[[], torch.nn.Module]] = {
    **{name: activation.module for name, activation in ACTIVATION_TYPES.items()},
    "elu": torch.nn.ELU,
    "tanh": torch.nn.Tanh,
    "sigmoid": torch.nn.Sigmoid,
    "softmax": lambda: torch.nn.Softmax(1),
    "log_softmax": lambda: torch.nn.LogSoftmax(1),
}
INITIALIZERS: dict[str, Callable[[torch.Tensor], object]] = {
    "xavier": torch.nn.init.xavier_uniform_,
    "xavier_normal": torch.nn.init.xavier_normal_,
    "kaiming": torch.nn.init.kaiming_uniform_,
    "kaiming_normal": torch.nn.init.kaiming_normal_,
}


@dataclass(frozen=True)
class Layer:
    """A description of a layer. It holds no weights, so models may share one."""

    def __new__(cls, *_: Any, **arguments: Any) -> Self:
        if cls.__module__ == __name__:
            keras_names.check_arguments(cls.__name__, arguments, keras_names.LAYER_ARGUMENTS)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for field, choices in (("activation", ACTIVATIONS), ("init", INITIALIZERS)):
            value = getattr(self, field, None)
            if value is not None and value not in choices:
                raise ValueError(f"unknown {field} {value!r}: choose from {', '.join(choices)}")
        for field in ("filters", "units", "kernel", "size", "stride", "dilation", "groups"):
            value = getattr(self, field, None)
            if value is not None and not all(1 <= size < 2**31 for size in _to_pair(value)):
                raise ValueError(f"{field} must be at least 1 and below 2**31, not {value}")

    def build(self, nn: ModuleType, shape: Shape) -> BuildResult:
        """Creates this layer's modules from the namespace `nn`, for an input of `shape`."""
        raise NotImplementedError


@dataclass(frozen=True)
class Conv(Layer):
    """A 2-D convolution. `padding` is a size, "valid" for none, or "same"."""

    filters: int
    kernel: Size
    stride: Size = 1
    padding: Size | str = 0
    _: KW_ONLY
    activation: str | None = None
    init: str | None = None
    bias: bool = True
    dilation: Size = 1
    groups: int = 1

    def build(self, nn: ModuleType, shape: Shape) -> BuildResult:
        kernel, stride, dilation = map(_to_pair, (self.kernel, self.stride, self.dilation))
        extent = tuple((size - 1) * step + 1 for size, step in zip(kernel, dilation, strict=True))
        geometry = _compute_window_geometry(shape, extent, stride, self.padding)
        modules, padding = [], geometry.leading_padding
        if padding != geometry.trailing_padding:  # Conv2d pads both sides of an axis equally.
            (top, left), (bottom, right) = padding, geometry.trailing_padding
            modules.append(nn.ZeroPad2d((left, right, top, bottom)))
            padding = (0, 0)
        in_channels, groups = shape[0], int(self.groups)
        conv = nn.Conv2d(
            in_channels, self.filters, kernel, stride, padding, dilation, groups, self.bias
        )
        modules += [_initialize_weights(conv, self.init), *_make_activation(self.activation)]
        return modules, (self.filters, *geometry.output_size)


@dataclass(frozen=True)
class _Pool(Layer):
    size: Size = 2
    stride: Size | None = None  # Defaults to `size`.
    padding: Size | str = 0

    _MODULE_NAME: ClassVar[str]
    _PADDED_OPTIONS: ClassVar[dict[str, Any]] = {}

    def build(self, nn: ModuleType, shape: Shape) -> BuildResult:
        size, stride = _to_pair(self.size), _to_pair(self.stride or self.size)
        leading, trailing, output_size = _compute_window_geometry(shape, size, stride, self.padding)
        for axis in range(2):
            if leading[axis] != trailing[axis] and stride[axis] == 1:
                raise ValueError(f'padding="same" with a stride of 1 needs an odd size, not {size}')
            if 2 * leading[axis] > size[axis]:
                raise ValueError(f"padding {leading} exceeds half of the pool size {size}")
        pool_class = getattr(nn, self._MODULE_NAME)
        options = self._PADDED_OPTIONS if any(trailing) else {}
        module = pool_class(size, stride, leading, ceil_mode=leading != trailing, **options)
        return [module], (shape[0], *output_size)


class MaxPool(_Pool):
    """The largest value of each window."""

    _MODULE_NAME = "MaxPool2d"


class AvgPool(_Pool):
    """The mean of each window. Padding does not count."""

    _MODULE_NAME = "AvgPool2d"
    _PADDED_OPTIONS: ClassVar[dict[str, Any]] = {"count_include_pad": False}


class SumPool(_Pool):
    """The sum of each window."""

    _MODULE_NAME = "SumPool2d"


class GlobalAvgPool(Layer):
    """The mean of each channel, as a vector."""

    def build(self, nn: ModuleType, shape: Shape) -> BuildResult:
        _require_image(shape)
        return [nn.AdaptiveAvgPool2d(1), nn.Flatten()], shape[:1]


@dataclass(frozen=True, kw_only=True)
class BatchNorm(Layer):
    """Batch normalization. As in torch, `momentum` is the weight of the newest batch."""

    activation: str | None = None
    momentum: float = 0.1
    eps: float = 1e-5

    def build(self, nn: ModuleType, shape: Shape) -> BuildResult:
        if not (self.eps >= 0 and 0 <= (self.momentum or 0) <= 1):
            raise ValueError(
                f"expected eps of at least 0 and momentum from 0 to 1, not eps={self.eps} and "
                f"momentum={self.momentum}"
            )
        norm = nn.BatchNorm1d if len(shape) == 1 else nn.BatchNorm2d
        return [norm(shape[0], self.eps, self.momentum), *_make_activation(self.activation)], shape


@dataclass(frozen=True)
class Dropout(Layer):
    """Zeroes each element with probability `p` during training."""

    p: float = 0.5

    def build(self, nn: ModuleType, shape: Shape) -> BuildResult:
        if not 0 <= self.p <= 1:  # torch's own check accepts NaN.
            raise ValueError(f"p must be from 0 to 1, not {self.p}")
        return [nn.Dropout(self.p)], shape


class Flatten(Layer):
    """Flattens each image to a vector."""

    def build(self, nn: ModuleType, shape: Shape) -> BuildResult:
        return [nn.Flatten()], (math.prod(shape),)


@dataclass(frozen=True)
class Dense(Layer):
    """A fully connected layer. It flattens images first."""

    units: int
    activation: str | None = None
    _: KW_ONLY
    init: str | None = None
    bias: bool = True

    def build(self, nn: ModuleType, shape: Shape) -> BuildResult:
        modules = [nn.Flatten()] if len(shape) > 1 else []
        modules.append(
            _initialize_weights(nn.Linear(math.prod(shape), self.units, self.bias), self.init)
        )
        return modules + _make_activation(self.activation), (self.units,)


LAYER_TYPES: dict[str, type[Layer]] = {
    layer.__name__: layer
    for layer in (
        *(Conv, Dense, BatchNorm, Dropout, Flatten),
        *(MaxPool, AvgPool, SumPool, GlobalAvgPool),
    )
}


def build_sequential(layers: Sequence[Layer], nn: ModuleType, shape: Shape) -> torch.nn.Sequential:
    """Returns the layers as a Sequential of `fastcnn.nn` or of `torch.nn`."""
    modules: list[torch.nn.Module] = []
    for position, layer in enumerate(layers, 1):
        try:
            layer_modules, shape = layer.build(nn, shape)
        except ValueError as error:
            raise ValueError(f"layer {position}, {type(layer).__name__}: {error}") from None
        modules += layer_modules
    return nn.Sequential(*modules)


def validate_layers(model: Any) -> tuple[Layer, ...]:
    if not isinstance(model, Sequence) or not model or not all(isinstance(m, Layer) for m in model):
        raise TypeError(
            "CNN takes a list of fastcnn.layers, such as [Conv(8, 3), Dense(10)], or one "
            f"torch.nn.Module, not {model!r}"
        )
    return tuple(model)


def to_dict(layer: Layer) -> dict[str, Any]:
    name = type(layer).__name__
    if LAYER_TYPES.get(name) is not type(layer):
        raise TypeError(
            f"cannot save the custom layer {name}: save fastcnn.CNN(net.module) instead"
        )
    return {"type": name, **asdict(layer)}


def parse_layers(descriptions: list[dict[str, Any]]) -> tuple[Layer, ...]:
    """Inverts `to_dict` for each description."""
    try:
        return tuple(LAYER_TYPES[each.pop("type")](**each) for each in map(dict, descriptions))
    except (KeyError, TypeError) as error:
        raise ValueError(f"unknown layer type or argument: {error}") from None


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        raise keras_names.make_attribute_error(__name__, name, keras_names.LAYERS)


def _to_pair(size: Any) -> Shape:
    sizes = tuple(size) if isinstance(size, Sequence) else (size, size)
    if len(sizes) != 2 or not all(hasattr(item, "__index__") for item in sizes):
        raise TypeError(f"a size must be an integer or a pair of integers, not {size!r}")
    return tuple(map(int, sizes))


def _require_image(shape: Shape) -> None:
    if len(shape) != 3:
        raise ValueError(f"expected an input of shape (C, H, W), not {shape}")


class _WindowGeometry(NamedTuple):
    """Each field is a (height, width) pair."""

    leading_padding: Shape
    trailing_padding: Shape
    output_size: Shape


def _compute_window_geometry(
    shape: Shape, window: Shape, stride: Shape, padding: Size | str
) -> _WindowGeometry:
    _require_image(shape)
    axes = list(zip(shape[1:], window, stride, strict=True))
    if padding == "same":
        total_paddings = [
            max(0, (size - 1) // axis_stride * axis_stride + extent - size)
            for size, extent, axis_stride in axes
        ]
    elif isinstance(padding, str) and padding != "valid":
        raise ValueError(f'padding must be a size, "same" or "valid", not {padding!r}')
    else:
        total_paddings = [2 * size for size in _to_pair(0 if padding == "valid" else padding)]
    if min(total_paddings) < 0:
        raise ValueError(f"padding must be at least 0, not {padding}")
    output_size = tuple(
        (size + total_padding - extent) // axis_stride + 1
        for (size, extent, axis_stride), total_padding in zip(axes, total_paddings, strict=True)
    )
    if min(output_size) < 1:
        _, height, width = shape
        raise ValueError(
            f"the images are too small for this network: a window of size {window} does not fit "
            f"in a feature map of size {(height, width)}"
        )
    leading_padding = tuple(total // 2 for total in total_paddings)
    trailing_padding = tuple(total - total // 2 for total in total_paddings)
    return _WindowGeometry(leading_padding, trailing_padding, output_size)


def _make_activation(name: str | None) -> list[torch.nn.Module]:
    return [] if name is None else [ACTIVATIONS[name]()]


def _initialize_weights(
    module: torch.nn.Conv2d | torch.nn.Linear, init: str | None
) -> torch.nn.Module:
    if init is not None:
        INITIALIZERS[init](module.weight)
        if module.bias is not None:
            torch.nn.init.zeros_(module.bias)
    return module
