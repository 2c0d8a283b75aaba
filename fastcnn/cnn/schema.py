"""Validates the contents of a saved file. A matching checksum does not imply valid values."""

import math
import sys
from typing import Annotated, Any, Literal

import msgspec
import torch
from msgspec import Meta, Struct
from torch import Tensor

from ..data import arrays, pixel_range, pixel_scale
from ..layers import parse_layers
from . import criterion, limits

Shapes = dict[str, tuple[int, ...] | None]  # None for a value that is not a tensor.
_Table = dict[Any, Any]
_Finite = Annotated[float, Meta(ge=-sys.float_info.max, le=sys.float_info.max)]
_Score = tuple[float, float | None]
type _NonEmpty[Item] = Annotated[list[Item], Meta(min_length=1)]


class _PixelRange(Struct):
    minimum: _Finite
    maximum: _Finite
    sample_type: pixel_range.SampleType

    def __post_init__(self) -> None:
        if not 0 < self.maximum - self.minimum < math.inf:
            raise ValueError(
                f"the range from {self.minimum} to {self.maximum} is empty or infinite"
            )


class _Preprocessing(Struct):
    mean: _NonEmpty[_Finite] | None
    std: _NonEmpty[Annotated[float, Meta(gt=0, le=sys.float_info.max)]] | None
    scale: Literal[*pixel_scale.SCALE_DESCRIPTIONS] | None  # type: ignore[valid-type]
    pixel_range: _PixelRange | None
    quantize_deep_files: bool
    input_dtype: str | None
    allow_dark_files: bool = False

    def __post_init__(self) -> None:
        if (self.mean is None) != (self.std is None):
            raise ValueError("the entry has only one of mean and std")
        if not isinstance(vars(torch).get(self.input_dtype or "uint8"), torch.dtype):
            raise ValueError(f"input_dtype {self.input_dtype!r} is not a dtype")


class _Targets(Struct):
    pixel_range: _PixelRange | None
    layout: Literal[*arrays.LAYOUTS]  # type: ignore[valid-type]


class _Training(Struct):
    settings: _Table
    history: _NonEmpty[tuple[_Score, _Score | None, float, float, dict[str, Any]]]
    optimizer: _Table
    scheduler: _Table | None
    initial_groups: _NonEmpty[_Table]
    initial_scheduler: _Table | None
    generators: list[Any]
    user_generators: list[dict[str, Any]]
    scaler: _Table
    best_weights: dict[str, Any] | None


class _ModelFile(Struct):
    layers: _NonEmpty[dict[str, Any]] | None
    module: str
    backbone: str | None
    input_shape: (
        Annotated[list[Annotated[int, Meta(ge=1)]], Meta(min_length=2, max_length=3)] | None
    )
    layout: Literal[*arrays.LAYOUTS] | None  # type: ignore[valid-type]
    classes: _NonEmpty[str | int | float | bool] | None
    has_misleading_indices: bool
    targets: _Targets | None
    loss: Literal[criterion.CUSTOM_LOSS, *criterion.LOSSES]  # type: ignore[valid-type]
    task: Literal[*criterion.TASKS]  # type: ignore[valid-type]
    preprocessing: _Preprocessing
    seed: int
    epochs_trained: Annotated[int, Meta(ge=0)]
    weights: dict[str, Any]
    training: _Training | msgspec.UnsetType = msgspec.UNSET


def validate_contents(contents: Any) -> None:
    """Raises ValueError unless `contents` describe a model whose weights match its layers."""
    file = msgspec.convert(contents, _ModelFile)
    if file.loss != criterion.CUSTOM_LOSS:
        criterion.Criterion(file.loss, file.task, None)
    shapes, input_shape = _get_shapes(file.weights), tuple(file.input_shape or ())
    best_weights = getattr(file.training, "best_weights", None)
    if best_weights is not None and _get_shapes(best_weights) != shapes:
        raise ValueError("the shapes in best_weights differ from those in weights")
    limits.check_element_count(input_shape, "the input")
    if file.backbone is not None and not (file.classes and len(input_shape) == 3):
        raise ValueError("the entry backbone is set, but classes or input_shape is missing")
    if file.layers is not None:
        if not input_shape:
            raise ValueError("the entry layers is set, but input_shape is null")
        module = limits.build_on_meta_device(parse_layers(file.layers), input_shape)
        _validate_weight_shapes(shapes, _get_shapes(module.state_dict()))


def _validate_weight_shapes(actual: Shapes, expected: Shapes) -> None:
    for name in expected | actual:
        if name not in actual or name not in expected or actual[name] != expected[name]:
            raise ValueError(
                f"weights {name}: the layers need {expected.get(name, 'no such tensor')}, "
                f"but the file has {actual.get(name, 'no such tensor')}"
            )


def _get_shapes(weights: dict[str, Any]) -> Shapes:
    return {
        name: tuple(value.shape) if isinstance(value, Tensor) else None
        for name, value in weights.items()
    }
