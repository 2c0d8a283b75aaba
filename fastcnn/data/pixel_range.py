"""The range of deep pixel values that a net maps to [0, 1].

A 16-bit, 32-bit or float image does not declare which value is white: 12-bit sensor data is usually
stored in 16-bit files. The range of such images is therefore measured on the training set.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from .errors import DataError
from .names import escape_unprintable

# "mixed" is the range of the deep integer images in a training set that also has other images.
SampleType = Literal["integer", "float", "mixed"]

# Resampling can take float pixels slightly outside [0, 1].
UNIT_MINIMUM, UNIT_MAXIMUM = -0.25, 1.5

_SENSOR_MAXIMA = tuple(2**bit_depth - 1 for bit_depth in (10, 12, 14))
_MAX_SAMPLED_VALUES = 1 << 16
_OUTLIER_FRACTION = 0.001
_OUTLIER_FACTOR = 4
_BYTE_TO_UINT16_FACTOR = 257


class PixelRange(NamedTuple):
    """Maps `minimum` to 0 and `maximum` to 1, for pixels of one sample type."""

    minimum: float
    maximum: float
    sample_type: SampleType = "integer"

    def __str__(self) -> str:
        sample_type = "float" if self.sample_type == "float" else "integer"
        return f"{sample_type} pixels from {self.minimum:.10g} to {self.maximum:.10g}"

    @property
    def span(self) -> float:
        return self.maximum - self.minimum


BYTE_RANGE = PixelRange(0, 255)
UINT16_RANGE = PixelRange(0, 65535)
UNIT_RANGE = PixelRange(0, 1, "float")


def parse_pixel_range(entry: dict[str, Any] | None) -> PixelRange | None:
    """`entry` is from a model file, and may have keys that this version does not know."""
    return None if entry is None else PixelRange(*(entry[name] for name in PixelRange._fields))


class PixelStatistics(NamedTuple):
    """The distribution of the pixel values in one image, or in one batch of an array."""

    source: str | None  # The image's path or description. None for an array.
    declared_range: PixelRange | None  # Set if the file declares which value is white.
    extremes: PixelRange
    inliers: PixelRange  # Without the lowest and the highest `_OUTLIER_FRACTION` of the values.
    deciles: PixelRange  # The first and the last decile.
    has_widened_bytes: bool = False  # Whether the values are bytes that were scaled to 16 bits.

    def __str__(self) -> str:
        return escape_unprintable(f"{self.source or 'an array'} has {self.extremes}")

    @property
    def is_unit_float(self) -> bool:
        minimum, maximum, sample_type = self.extremes
        return sample_type == "float" and minimum >= UNIT_MINIMUM and maximum <= UNIT_MAXIMUM


def describe_declared_range(source: str, declared_range: PixelRange) -> PixelStatistics:
    """Returns the statistics of an image whose scaling does not depend on its pixel values."""
    return PixelStatistics(source, declared_range, declared_range, declared_range, declared_range)


def measure_pixels(pixels: np.ndarray, source: str | None = None) -> PixelStatistics:
    sample_type: SampleType = "float" if pixels.dtype.kind == "f" else "integer"
    # An odd stride does not lock onto one column of an image whose width is a power of two.
    values = np.sort(pixels.flat[:: pixels.size // _MAX_SAMPLED_VALUES | 1])

    def trim_tails(fraction: float) -> PixelRange:
        count = math.ceil(fraction * (len(values) - 1)) if len(values) > 2 else 0
        return PixelRange(float(values[count]), float(values[-1 - count]), sample_type)

    extremes = PixelRange(float(pixels.min()), float(pixels.max()), sample_type)
    inliers, deciles = trim_tails(_OUTLIER_FRACTION), trim_tails(0.1)
    has_widened_bytes = (
        sample_type == "integer"
        and extremes.maximum >= _BYTE_TO_UINT16_FACTOR
        and not (values.astype(np.int64) % _BYTE_TO_UINT16_FACTOR).any()
    )
    return PixelStatistics(source, None, extremes, inliers, deciles, has_widened_bytes)


def select_pixel_range(statistics: Sequence[PixelStatistics]) -> PixelRange | None:
    """Returns the range for a training set, or None if it has only bytes or floats in [0, 1]."""
    floats = [image for image in statistics if image.extremes.sample_type == "float"]
    integers = [
        image
        for image in statistics
        if image.extremes.sample_type == "integer" and image.declared_range is None
    ]
    if raw_float := next((image for image in floats if not image.is_unit_float), None):
        if other := next((i for i in statistics if i.extremes.sample_type != "float"), None):
            raise _make_mixed_depth_error(raw_float, other)
        return _measure_range(floats)
    if not integers:
        # Integer arrays are then read at the bit depth of the training files.
        declared_ranges = {image.declared_range for image in statistics} - {None, BYTE_RANGE}
        return declared_ranges.pop() if len(declared_ranges) == 1 else None
    minimum, maximum, _ = _merge_ranges([image.extremes for image in integers])
    if minimum >= 0 and maximum <= 255 and all(image.source is None for image in integers):
        return None
    _check_single_bit_depth(integers)
    measured_range = _measure_range(integers)
    if len(integers) == len(statistics):
        return measured_range
    # The other images span their whole bit depth, so these must do so too in order to match them.
    if minimum < 0 or maximum > UINT16_RANGE.maximum:
        deep = max(integers, key=lambda image: image.extremes.span)
        raise _make_mixed_depth_error(deep, next(i for i in statistics if i not in integers))
    is_widened = any(image.has_widened_bytes for image in integers)
    maxima = (65535,) if is_widened else (255, *_SENSOR_MAXIMA, 65535)
    return PixelRange(
        0, next(value for value in maxima if value >= measured_range.maximum), "mixed"
    )


def _merge_ranges(ranges: Sequence[PixelRange]) -> PixelRange:
    minimum, maximum = min(each.minimum for each in ranges), max(each.maximum for each in ranges)
    return PixelRange(minimum, maximum, ranges[0].sample_type)


def _measure_range(statistics: Sequence[PixelStatistics]) -> PixelRange:
    """Returns the extremes, unless a few values such as hot pixels lie far from all the others."""
    extremes = _merge_ranges([image.extremes for image in statistics])
    inliers = _merge_ranges([image.inliers for image in statistics])
    if 0 < _OUTLIER_FACTOR * inliers.span < extremes.span:
        return inliers
    return extremes if extremes.span else extremes._replace(maximum=extremes.maximum + 1)


def _check_single_bit_depth(statistics: Sequence[PixelStatistics]) -> None:
    """Raises DataError if many images saturate at a bit depth that other images exceed."""
    brightest = max(statistics, key=lambda image: image.inliers.maximum)
    for maximum in _SENSOR_MAXIMA:
        saturated = [image for image in statistics if image.extremes.maximum == maximum]
        if len(saturated) >= max(2, len(statistics) / 10) and brightest.inliers.maximum > maximum:
            raise _make_mixed_depth_error(saturated[0], brightest)


def check_unambiguous_set(statistics: Sequence[PixelStatistics]) -> None:
    """Raises DataError if many files nearly fill a bit depth that all other files far exceed."""
    statistics = [image for image in statistics if _fits_16_bits(image)]
    for maximum in _SENSOR_MAXIMA:
        filling = [image for image in statistics if maximum / 2 < image.extremes.maximum <= maximum]
        higher = [
            image.extremes.maximum for image in statistics if image.extremes.maximum > maximum
        ]
        is_common = len(filling) >= max(2, len(statistics) / 10) and filling[0].source is not None
        if is_common and min(higher, default=0) > 2 * maximum:
            raise _make_ambiguous_depth_error(filling[0], PixelRange(0, max(higher)))


def check_unambiguous_file(statistics: PixelStatistics, pixel_range: PixelRange) -> None:
    """Raises DataError if a file fills a sensor's depth at least 4 bits below `pixel_range`."""
    if statistics.source is None or not _fits_16_bits(statistics) or statistics.has_widened_bytes:
        return
    if any(
        maximum / 4 < statistics.extremes.maximum <= maximum < pixel_range.maximum / 8
        for maximum in _SENSOR_MAXIMA
    ):
        raise _make_ambiguous_depth_error(statistics, pixel_range)


def _make_ambiguous_depth_error(statistics: PixelStatistics, pixel_range: PixelRange) -> DataError:
    bit_depth = int(statistics.extremes.maximum).bit_length()
    return DataError(
        f"the images may have different bit depths: {statistics}, which fit in {bit_depth} bits, "
        f"but would be read as a dark image among {pixel_range}. If such files have fewer bits, "
        "convert them to one bit depth. If they are dark, set net.allow_dark_files = True, or "
        "pass --allow-dark-files to the command"
    )


def _make_mixed_depth_error(first: PixelStatistics, second: PixelStatistics) -> DataError:
    return DataError(
        f"the images have different bit depths: {first}, but {second}. "
        "Convert them to one bit depth"
    )


def _fits_16_bits(statistics: PixelStatistics) -> bool:
    minimum, maximum, sample_type = statistics.extremes
    is_in_range = minimum >= 0 and maximum <= UINT16_RANGE.maximum
    return sample_type == "integer" and is_in_range and statistics.declared_range is None


def is_16_bit(statistics: PixelStatistics) -> bool:
    """An image with lower values could be either very dark or of a lower bit depth."""
    exceeds_sensors = statistics.extremes.maximum > max(_SENSOR_MAXIMA)
    return _fits_16_bits(statistics) and (exceeds_sensors or statistics.has_widened_bytes)


def could_be_quantized(minimum: int, maximum: int, training_range: PixelRange) -> bool:
    """Whether these bytes are what `read_image` makes of pixels in a narrow `training_range`."""
    if training_range.sample_type != "integer" or training_range.span > max(_SENSOR_MAXIMA):
        return False
    offset = 0 if training_range.minimum >= 0 else 2**15  # Signed samples.
    low, high = ((value + offset) / _BYTE_TO_UINT16_FACTOR for value in training_range[:2])
    return maximum > 0 and math.floor(low) <= minimum and maximum <= math.ceil(high)


def _has_same_bit_depth(training_range: PixelRange, declared_range: PixelRange) -> bool:
    """Whether the training images had the declared depth, but were stored in 16-bit files."""
    return (
        training_range.sample_type == "integer"
        and declared_range != BYTE_RANGE
        and declared_range.minimum <= training_range.minimum
        # Sensor depths are 2 bits apart.
        and declared_range.maximum / 4 < training_range.maximum <= declared_range.maximum
    )


def resolve_pixel_range(
    statistics: PixelStatistics,
    training_range: PixelRange | None,
    has_16_bit_sibling: Callable[[], bool],
) -> PixelRange:
    """Returns the range that scales these pixels. Raises DataError if it cannot be known.

    `has_16_bit_sibling` tells whether another image of the same input `is_16_bit`.
    """
    if (declared_range := statistics.declared_range) is not None:
        if training_range is not None and _has_same_bit_depth(training_range, declared_range):
            return training_range
        return declared_range
    minimum, maximum, sample_type = statistics.extremes
    training_type = None if training_range is None else training_range.sample_type
    is_float = sample_type == "float"
    is_byte_array = statistics.source is None and not is_float and minimum >= 0 and maximum <= 255
    if is_byte_array and training_type != "integer":
        return BYTE_RANGE
    if training_range is not None and is_float == (training_type == "float"):
        limit = _OUTLIER_FACTOR * max(abs(training_range.minimum), abs(training_range.maximum))
        if -limit <= statistics.deciles.minimum and statistics.deciles.maximum <= limit:
            return training_range
    elif statistics.is_unit_float:
        return UNIT_RANGE
    elif training_range is None and statistics.source is not None and _fits_16_bits(statistics):
        if maximum == 0 or is_16_bit(statistics) or has_16_bit_sibling():
            return UINT16_RANGE
        raise DataError(
            f"{statistics}, which may be dark 16-bit data or have fewer bits, and the net expects "
            "8-bit pixels: read it with data.read_image(path, size, pixel_range=(0, white))"
        )
    expected = training_range or "8-bit pixels, or floats from 0 to 1"
    raise DataError(
        f"{statistics}, but the net expects {expected}: convert the images to that range"
    )
