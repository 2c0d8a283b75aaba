"""Classifies the scale of float pixels, which no dtype or header declares."""

import numpy as np
import torch
from torch import Tensor

from .pixel_range import UNIT_MAXIMUM, UNIT_MINIMUM, PixelRange, measure_pixels

SCALE_DESCRIPTIONS = {
    "unit": "run from 0 to 1",
    "bytes": "are floats that run from 0 to 255, as if never divided by 255",
    "tiny": "are all below 0.004, as if divided by 255 twice",
    "standardized": "are floats around 0, as if normalized with a mean and a std",
    "other": "are floats outside 0 to 1",
}
RANGE_BY_SCALE = {"bytes": PixelRange(0, 255, "float"), "tiny": PixelRange(0, 1 / 255, "float")}
MAX_SCALED_FLOAT = 32  # Float pixels with a larger maximum were not divided by 255.

# Added noise keeps the first and the last decile of unit pixels within this distance of [0, 1].
_MAX_NOISE = 0.75
# Fewer standardized images may all be bright enough to lie within [0, 1].
_MIN_CONCLUSIVE_IMAGE_COUNT = 8


def to_unit_scale(batch: Tensor) -> Tensor:
    return batch / 255 if batch.dtype == torch.uint8 else batch


def infer_scale(sample: Tensor) -> str:
    """Returns a key of `SCALE_DESCRIPTIONS`."""
    minimum, maximum = map(float, to_unit_scale(sample).nan_to_num().aminmax())
    if minimum >= 0 and 0 < maximum < 1.01 / 255:
        return "tiny"
    if minimum >= 0 and MAX_SCALED_FLOAT < maximum <= 255:
        return "bytes"
    if minimum >= UNIT_MINIMUM and maximum <= UNIT_MAXIMUM:
        return "unit"
    is_centered = -MAX_SCALED_FLOAT <= minimum < 0 and maximum <= MAX_SCALED_FLOAT
    return "standardized" if is_centered and _is_far_from_unit_scale(sample) else "other"


def is_scale_compatible(sample: Tensor, actual: str, expected: str) -> bool:
    """Whether `sample`, whose inferred scale is `actual`, needs no message."""
    if sample.dtype == torch.uint8:
        return expected == "unit"
    if (actual, expected) == ("tiny", "unit"):  # Dark 8-bit or 16-bit images, divided once.
        return not is_scale_wrong(sample, actual, expected) and _are_integers(sample, 65535)
    is_unbounded = actual in ("other", "standardized")
    return actual == expected or (is_unbounded and expected in ("other", "standardized", "bytes"))


def is_scale_wrong(sample: Tensor, actual: str, expected: str) -> bool:
    """Whether `sample` cannot be unusual images on the `expected` scale."""
    if sample.dtype == torch.uint8:
        return expected != "unit"
    match expected, actual:
        case "unit", "tiny":
            return _are_integers(sample, 255**2) and not _are_integers(sample, 255)
        case "unit", "other":
            return _is_far_from_unit_scale(sample)
        case "bytes", "unit" | "tiny":  # Dark images are also within [0, 1], but are integers.
            return not _are_integers(sample, 1)
        case "standardized", "unit" | "tiny":
            return len(sample) >= _MIN_CONCLUSIVE_IMAGE_COUNT and bool(sample.min() >= 0)
        case "unit" | "standardized" | "tiny", "bytes" | "standardized":
            return actual != expected
    return False


def _are_integers(sample: Tensor, factor: int) -> bool:
    """Whether each value times `factor` is an integer, up to float32 rounding."""
    products = sample.cpu().double() * factor
    return bool(((products - products.round()).abs() < 1e-3).all())


def _is_far_from_unit_scale(sample: Tensor) -> bool:
    deciles = measure_pixels(np.nan_to_num(sample.float().cpu().numpy())).deciles
    return deciles.minimum < -_MAX_NOISE or deciles.maximum > 1 + _MAX_NOISE
