"""Converts a batch to a net's input, and detects pixels on the wrong scale."""

import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from . import pixel_range as ranges
from .errors import DataError
from .pixel_range import PixelRange, PixelStatistics
from .pixel_scale import (
    MAX_SCALED_FLOAT,
    RANGE_BY_SCALE,
    SCALE_DESCRIPTIONS,
    infer_scale,
    is_scale_compatible,
    is_scale_wrong,
    to_unit_scale,
)

Statistic = float | Sequence[float]  # One value for all channels, or one per channel.

_RANGE_BATCH_COUNT = 64


@dataclass
class Preprocessing:
    """Scales pixels to [0, 1], and then applies (x - mean) / std if those are set.

    Deep pixels are scaled by `pixel_range` when they are read. `__call__` divides bytes by 255.
    Signals, whose batches have three axes, are not scaled.
    """

    mean: list[float] | None = None
    std: list[float] | None = None
    scale: str | None = None  # Of the training images.
    pixel_range: PixelRange | None = None  # Of the training images, if they were deep.
    quantize_deep_files: bool = False  # True for nets saved in format 1, which were trained so.
    input_dtype: str | None = None  # Of the training images, as a name in `torch`.
    allow_dark_files: bool = False  # The user declares that all deep files have one bit depth.
    _factors: dict[object, tuple[Tensor, Tensor]] = field(default_factory=dict, compare=False)

    def to_dict(self) -> dict[str, Any]:
        """Returns the `preprocessing` entry of a model file."""
        return {
            "mean": self.mean,
            "std": self.std,
            "scale": self.scale,
            "pixel_range": self.pixel_range and self.pixel_range._asdict(),
            "quantize_deep_files": self.quantize_deep_files,
            "input_dtype": self.input_dtype,
            "allow_dark_files": self.allow_dark_files,
        }

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> Self:
        saved = {"allow_dark_files": False} | saved  # The key is optional.
        values = {name: saved[name] for name in cls().to_dict()}
        values["pixel_range"] = ranges.parse_pixel_range(saved["pixel_range"])
        return cls(**values)

    def set_normalization(self, mean: Statistic, std: Statistic) -> None:
        self.mean, self.std = (
            torch.as_tensor(value, dtype=torch.float64).ravel().tolist() for value in (mean, std)
        )
        if not all(value > 0 for value in self.std):
            raise ValueError(f"normalize= needs a std above 0, not {std}")
        if not all(map(math.isfinite, self.mean + self.std)):
            raise ValueError(f"normalize= needs finite numbers, not {mean} and {std}")
        self._factors.clear()

    def measure_normalization(self, batches: Iterable[Tensor]) -> None:
        """Sets `mean` and `std` to the per-channel statistics of `batches`."""
        pixel_count, sums, square_sums = 0, torch.tensor(0.0), torch.tensor(0.0)
        for batch in batches:
            values = to_unit_scale(batch.cpu()).double()
            if not values.isfinite().all():
                raise DataError("normalize=True cannot measure pixels that are NaN or infinite")
            pixel_count += values[:, 0].numel()
            axes = [0, *range(2, values.dim())]
            sums, square_sums = sums + values.sum(axes), square_sums + values.square().sum(axes)
        mean = sums / pixel_count
        std = (square_sums / pixel_count - mean.square()).clamp_min(0).sqrt()
        self.set_normalization(mean.tolist(), torch.where(std > 1e-6 * mean.abs(), std, 1).tolist())

    def learn_pixel_range(
        self, measure_pixels: Callable[[], Iterable[PixelStatistics]], is_trained: bool
    ) -> None:
        """Measures the range of the training images, unless earlier training has fixed it."""
        if not is_trained:
            self.scale, self.pixel_range, self.quantize_deep_files = None, None, False
        if self.pixel_range is None and self._expects_unit_scale and not self.quantize_deep_files:
            statistics = list(measure_pixels())
            pixel_range = ranges.select_pixel_range(statistics)
            self.check_bit_depths(statistics, pixel_range)
            self.pixel_range = pixel_range

    def check_bit_depths(
        self, statistics: Sequence[PixelStatistics], pixel_range: PixelRange | None = None
    ) -> None:
        """Raises DataError for files that may be either dark or of a lower bit depth."""
        if self.allow_dark_files or self.quantize_deep_files:
            return
        ranges.check_unambiguous_set(statistics)
        if pixel_range is not None:
            for image in statistics:
                ranges.check_unambiguous_file(image, pixel_range)

    @property
    def _expects_unit_scale(self) -> bool:
        return self.scale in (None, "unit")

    def resolve_pixel_range(
        self, statistics: PixelStatistics, has_16_bit_sibling: Callable[[], bool] = lambda: False
    ) -> PixelRange:
        if self._expects_unit_scale:
            result = ranges.resolve_pixel_range(statistics, self.pixel_range, has_16_bit_sibling)
            self.check_bit_depths([statistics], result)
            return result
        if statistics.extremes.sample_type == "float":  # The net was trained on unscaled floats.
            return ranges.UNIT_RANGE
        raise DataError(
            f"{statistics}, but the net expects pixels that {SCALE_DESCRIPTIONS[str(self.scale)]}: "
            "scale them as the training images were"
        )

    def scale_array(self, batch: Tensor) -> Tensor:
        """Returns an array's pixels as bytes or floats, with `pixel_range` applied."""
        if batch.dim() == 3:
            return batch if batch.is_floating_point() else batch.float()
        if batch.dtype == torch.uint8 or (batch.is_floating_point() and self.pixel_range is None):
            return batch
        values = batch if batch.dtype == torch.float64 else batch.float()
        if batch.dtype == torch.bool:
            return values
        minimum, maximum = map(float, values.aminmax())
        extremes = PixelRange(minimum, maximum, "float" if batch.is_floating_point() else "integer")
        try:
            pixel_range = self.resolve_pixel_range(
                PixelStatistics(None, None, extremes, extremes, extremes)
            )
        except DataError:  # The extremes may be outliers. Excluding those needs a sort.
            pixels = (values if batch.is_floating_point() else batch).cpu().numpy()
            pixel_range = self.resolve_pixel_range(ranges.measure_pixels(pixels))
        if pixel_range == ranges.BYTE_RANGE and minimum >= 0 and maximum <= 255:
            return values.to(torch.uint8)
        return (values - pixel_range.minimum).div_(pixel_range.span)

    def learn_input_dtype(self, dtype: torch.dtype | None, sample: Tensor) -> None:
        """`dtype` is None for files. An export takes their pixels in a dtype that holds them."""
        if dtype is None and self.pixel_range is None:
            dtype = sample.dtype
        self.input_dtype = None if dtype is None else str(dtype).removeprefix("torch.")

    def get_input_dtype(self, is_signal: bool = False) -> torch.dtype:
        if self.input_dtype is not None:
            return getattr(torch, self.input_dtype)
        if self.pixel_range is None:
            return torch.uint8 if self._expects_unit_scale and not is_signal else torch.float32
        if self.pixel_range.sample_type == "float":
            return torch.float32
        minimum, maximum, _ = self.pixel_range
        dtypes = torch.uint16, torch.int16, torch.int32, torch.int64
        return next(
            d for d in dtypes if torch.iinfo(d).min <= minimum < maximum <= torch.iinfo(d).max
        )

    def scale_by_dtype(self, batch: Tensor) -> Tensor:
        """As `scale_array` for the training images, but without reading values, so it exports."""
        pixel_range, is_float = self.pixel_range, batch.is_floating_point()
        values = batch if batch.dtype == torch.float64 else batch.float()
        if batch.dim() == 3 or batch.dtype == torch.bool:
            return values
        if batch.dtype == torch.uint8:
            return batch
        if pixel_range is None or is_float != (pixel_range.sample_type == "float"):
            return values if is_float else values / 255
        return (values - pixel_range.minimum) / pixel_range.span

    def learn_float_range(self, sample_batches: Callable[[int], Iterable[Tensor]]) -> None:
        """Scales floats that were never divided by 255, or divided twice, to [0, 1] from now on."""
        if self.pixel_range is not None or self.mean is not None:
            return
        (first,) = sample_batches(1)
        candidate = RANGE_BY_SCALE.get(infer_scale(first)) if first.is_floating_point() else None
        # A DataLoader's first batch may be darker than the others.
        if candidate and all(
            batch.max() < 1.01 * candidate.maximum for batch in sample_batches(_RANGE_BATCH_COUNT)
        ):
            self.pixel_range = candidate

    def learn_scale(self, sample: Tensor, will_normalize: bool) -> None:
        """Records the scale of the training images, against which later input is checked."""
        if self.scale is not None:
            return self.check_scale(sample)
        is_scaled = self.pixel_range is not None or sample.dtype == torch.uint8
        scale = "unit" if is_scaled else infer_scale(sample)
        if scale == "unit":
            self._require_unit_mean()
        self.scale = scale
        if scale in RANGE_BY_SCALE and self.mean is None and not will_normalize:
            # The weights came from the user, and may have been trained on this scale.
            warnings.warn(
                f"the pixels {SCALE_DESCRIPTIONS[scale]}, and are used as they are: unless the "
                "weights expect that, pass uint8 images or normalize=True",
                stacklevel=2,
            )

    def check_scale(self, sample: Tensor) -> None:
        """Raises DataError if `sample` is on another scale than the training images.

        Warns if it could also be unusual images on that scale, or if the net has not been trained.
        """
        if self.pixel_range is not None:
            return self._check_scaled_sample(sample, self.pixel_range)
        actual, expected = infer_scale(sample), self.scale or "unit"
        if self.scale is None:
            if actual == "unit":
                self._require_unit_mean()
            if actual not in RANGE_BY_SCALE or self.mean is not None:
                return
        if is_scale_compatible(sample, actual, expected):
            return
        is_uint8 = sample.dtype == torch.uint8
        description = (
            "are bytes, which are divided by 255" if is_uint8 else SCALE_DESCRIPTIONS[actual]
        )
        message = (
            f"these pixels {description}, "
            f"but the net expects pixels that {SCALE_DESCRIPTIONS[expected]}"
        )
        if self.scale is not None and is_scale_wrong(sample, actual, expected):
            raise DataError(f"{message}: scale them as the training images were")
        warnings.warn(message, stacklevel=2)

    @staticmethod
    def _check_scaled_sample(sample: Tensor, pixel_range: PixelRange) -> None:
        """Detects pixels that are too small. `resolve_pixel_range` has refused too large ones."""
        if sample.dtype == torch.uint8:
            if ranges.could_be_quantized(int(sample.min()), int(sample.max()), pixel_range):
                raise DataError(
                    f"these bytes run from {int(sample.min())} to {int(sample.max())}, as if "
                    f"read_image had scaled {pixel_range} as 16-bit data: pass the paths, or pass "
                    f"pixel_range=({pixel_range.minimum:g}, {pixel_range.maximum:g}) to read_image"
                )
        elif pixel_range.sample_type == "float" and pixel_range.span > MAX_SCALED_FLOAT:
            pixels = sample.cpu().double() * pixel_range.span + pixel_range.minimum
            if is_scale_wrong(pixels, infer_scale(pixels), "bytes"):
                raise DataError(
                    f"these pixels run from 0 to 1, but the net expects {pixel_range}: "
                    "scale them as the training images were"
                )

    def _require_unit_mean(self) -> None:
        if max(self.mean or [0]) > ranges.UNIT_MAXIMUM:
            raise DataError(
                f"normalize= has a mean of {self.mean}, but the pixels run from 0 to 1, as bytes "
                "are divided by 255 first: divide the mean and the std by 255 too"
            )

    def __call__(self, batch: Tensor, dtype: torch.dtype) -> Tensor:
        is_uint8 = batch.dtype == torch.uint8
        x = batch.to(dtype, memory_format=torch.contiguous_format).contiguous()
        if self.mean is None:
            return x.div_(255) if is_uint8 else x
        key = (is_uint8, dtype, x.device)
        if key not in self._factors:
            self._factors[key] = self._make_factors(x, 255 if is_uint8 else 1)
        factor, offset = self._factors[key]
        return (x.mul_(factor) if is_uint8 else x * factor).add_(offset)

    def _make_factors(self, x: Tensor, max_value: int) -> tuple[Tensor, Tensor]:
        mean, std = (
            torch.tensor(values, dtype=torch.float64).view(-1, *[1] * (x.dim() - 2))
            for values in (self.mean, self.std)
        )
        if not {len(mean), len(std)} <= {1, x.shape[1]}:
            raise DataError(
                f"normalize= has {len(mean)} means and {len(std)} stds, "
                f"but the images have {x.shape[1]} channels"
            )
        return (1 / (max_value * std)).to(x), (-mean / std).to(x)
