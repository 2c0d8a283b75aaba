"""Regression targets: their conversion to the module's output format, and back."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ..data import DataError
from ..data.arrays import SIGNAL_LAYOUTS, parse_layout
from ..data.pixel_range import BYTE_RANGE, UNIT_MAXIMUM, UNIT_RANGE, PixelRange, parse_pixel_range
from ..data.pixel_scale import MAX_SCALED_FLOAT
from ..layers import Shape

CLASSIFICATION_HINT = (
    'for classes, use the default loss, or task="classification" with a custom one'
)


@dataclass(frozen=True)
class TargetFormat:
    """The scale and the layout of the training targets, in which `predict` returns its outputs.

    The module's outputs are channels-first, and on the 0-to-1 scale if `pixel_range` is set.
    """

    pixel_range: PixelRange | None = None  # None if the targets are used unscaled.
    layout: str = "NCHW"

    def to_dict(self) -> dict[str, Any]:
        return {
            "pixel_range": self.pixel_range and self.pixel_range._asdict(),
            "layout": self.layout,
        }

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> Self:
        return cls(parse_pixel_range(saved["pixel_range"]), saved["layout"])

    def encode(self, values: np.ndarray, output_shape: Shape, layout: str | None) -> Tensor:
        """Returns float targets, in the shape of the outputs if they have a value for each."""
        _require_finite(values)
        targets = torch.from_numpy(values.astype(np.float64 if values.itemsize > 4 else np.float32))
        if _is_channels_last(values, output_shape, layout or self.layout, len(self.layout)):
            targets = targets.movedim(-1, 1).contiguous()
        if not _matches_output(targets.shape, output_shape):
            return targets
        if (pixel_range := self._select_pixel_range(values)) is not None:
            targets = (targets - pixel_range.minimum).div_(pixel_range.span)
        return targets.reshape(len(values), *output_shape)  # A loss broadcasts (N,) against (N, 1).

    def decode(self, outputs: Tensor) -> Tensor:
        if self.layout.endswith("C") and outputs.dim() == len(self.layout):
            outputs = outputs.movedim(1, -1)
        if self.pixel_range is None:
            return outputs
        return outputs * self.pixel_range.span + self.pixel_range.minimum

    def _select_pixel_range(self, values: np.ndarray) -> PixelRange | None:
        """Returns the range that scales `values`, whose dtype may differ from that in training."""
        if self.pixel_range is None or values.dtype.kind == "b":
            return None
        if values.dtype.kind == "f":
            if self.pixel_range.sample_type == "float":
                return self.pixel_range
            if values.max() > MAX_SCALED_FLOAT:
                raise DataError(
                    f"the targets are floats up to {values.max():g}, but the model was trained on "
                    f"{self.pixel_range}: pass integers, or floats from 0 to 1"
                )
            return None
        if self.pixel_range == UNIT_RANGE:
            return BYTE_RANGE if values.max() > 1 else None
        return BYTE_RANGE if values.dtype == np.uint8 else self.pixel_range


def infer_target_format(
    values: np.ndarray,
    input_shape: Shape,
    output_shape: Shape,
    layout: str | None,
    input_range: PixelRange | None,
    iterate_targets: Callable[[], Iterable[np.ndarray]],
) -> TargetFormat:
    """`values` is a sample of the targets, such as a DataLoader's first batch.

    `layout` is that of the inputs. It decides if the targets' shape fits both layouts.
    """
    _require_finite(values)
    is_channels_last = _is_channels_last(values, output_shape, layout, 1 + len(input_shape))
    if len(input_shape) == 2:
        return TargetFormat(None, SIGNAL_LAYOUTS[is_channels_last])
    is_flat_image = output_shape == (math.prod(input_shape),)
    pixel_range = None
    if (is_image_shape(output_shape) or is_flat_image) and (
        is_channels_last or _matches_output(values.shape, output_shape)
    ):
        # In these cases, other batches cannot change the factor that scales the targets.
        is_sample_sufficient = (values.dtype == np.uint8 and values.max() > MAX_SCALED_FLOAT) or (
            values.dtype.kind == "f" and input_range is None
        )
        batches = [values] if is_sample_sufficient else iterate_targets()
        pixel_range = _infer_pixel_range(batches, values.dtype.kind == "f", input_range)
    return TargetFormat(pixel_range, "NHWC" if is_channels_last else "NCHW")


def _infer_pixel_range(
    batches: Iterable[np.ndarray], is_float: bool, input_range: PixelRange | None
) -> PixelRange | None:
    statistics = [(batch.min(), batch.max(), batch.mean(), batch.size) for batch in batches]
    minima, maxima, means, sizes = np.array(statistics, np.float64).T
    minimum, maximum, mean = minima.min(), maxima.max(), np.average(means, weights=sizes)
    if minimum >= 0 and maximum <= UNIT_MAXIMUM:  # Includes integer masks of 0 and 1.
        return UNIT_RANGE
    if minimum >= 0 and maximum <= MAX_SCALED_FLOAT:
        return None  # Counts and class maps would be too small to learn if scaled like pixels.
    if not is_float and minimum >= 0 and maximum <= 255:
        return BYTE_RANGE
    if input_range is None or is_float != (input_range.sample_type == "float"):
        return None
    return input_range if input_range.minimum <= mean <= input_range.maximum else None


def is_image_shape(output_shape: Shape) -> bool:
    return len(output_shape) in (2, 3) and min(output_shape[-2:]) > 2


def _is_channels_last(
    values: np.ndarray, output_shape: Shape, layout: str | None, axis_count: int
) -> bool:
    if values.ndim != axis_count or values.shape[1:] != (*output_shape[1:], *output_shape[:1]):
        return False
    return values.shape[1:] != output_shape or parse_layout(layout) in ("NHWC", "NLC")


def _matches_output(batch_shape: Shape, output_shape: Shape) -> bool:
    target_sizes = [size for size in batch_shape[1:] if size != 1]
    return target_sizes == [size for size in output_shape if size != 1]


def _require_finite(values: np.ndarray) -> None:
    if values.dtype.kind not in "buif" or not np.isfinite(values).all():
        raise DataError(f"a regression needs finite numbers as its targets: {CLASSIFICATION_HINT}")
