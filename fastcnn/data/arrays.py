"""Images in NumPy arrays and tensors."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from .errors import DataError
from .pixel_range import PixelStatistics, measure_pixels
from .preprocessing import Preprocessing

SIGNAL_LAYOUTS = ("NCL", "NLC")
LAYOUTS = ("NCHW", "NHWC", *SIGNAL_LAYOUTS)
_MEASURED_CHUNK_VALUES = 1 << 20
_CHANNEL_COUNTS = (1, 3, 4)
_LAYOUT_ALIASES = {"CHANNELS_FIRST": "NCHW", "CHANNELS_LAST": "NHWC"}


class Images(Protocol):
    @property
    def shape(self) -> tuple[int, ...]:
        """(N, C, H, W), or (N, C, L) for signals."""

    @property
    def dtype(self) -> torch.dtype | None:
        """Of the stored values, before any scaling. None for image files."""

    def take(self, rows: Tensor) -> Tensor:
        """Returns a copy of the images at `rows`, as uint8 or floats."""

    def measure_pixels(self) -> Iterator[PixelStatistics]:
        """Yields the statistics that determine the pixel range. Byte and float arrays have none."""


def parse_layout(name: str | None) -> str | None:
    layout = name and _LAYOUT_ALIASES.get(name.upper(), name.upper())
    if layout not in (None, *LAYOUTS):
        raise ValueError(f"layout= must be one of {', '.join(LAYOUTS)}, not {name!r}")
    return layout


def infer_layout(
    shape: tuple[int, ...], explicit_layout: str | None, default_layout: str | None = None
) -> str:
    """Returns the layout of a batch. `default_layout` applies if `shape` is ambiguous."""
    if (layout := parse_layout(explicit_layout) or default_layout) in SIGNAL_LAYOUTS:
        if len(shape) not in (2, 3):
            raise DataError(f"signals must have the shape (N, L) or {layout}, not {shape}")
        return str(layout)
    if len(shape) not in (3, 4):
        raise DataError(
            f"images must have the shape (N, H, W), (N, C, H, W) or (N, H, W, C), not {shape}: "
            "reshape flat rows to (N, H, W), and give one image as x[None]"
        )
    if explicit_layout or len(shape) == 3:
        return parse_layout(explicit_layout) or "NCHW"
    is_first_possible, is_last_possible = shape[1] in _CHANNEL_COUNTS, shape[3] in _CHANNEL_COUNTS
    if is_first_possible != is_last_possible:
        return "NCHW" if is_first_possible else "NHWC"
    if default_layout is None:
        raise DataError(
            f"cannot tell which axis holds the channels of images of {shape[1:]}: "
            'pass layout="NCHW" or layout="NHWC"'
        )
    return default_layout


def get_channels_first_shape(shape: tuple[int, ...], layout: str) -> tuple[int, ...]:
    """A layout has a letter for each axis. A shape with one axis fewer has a single channel."""
    if len(shape) < len(layout):
        return (shape[0], 1, *shape[1:])
    return (shape[0], shape[-1], *shape[1:-1]) if layout.endswith("C") else shape


def as_array(values: Any) -> Tensor | np.ndarray:
    """Arrays and tensors are not copied."""
    if isinstance(values, Tensor):
        return values.detach()
    if is_array_list(values):
        check_equal_shapes(values)
        if isinstance(values[0], Tensor):
            return torch.stack(values).detach()
    return np.asarray(values)


def is_array_list(values: Any) -> bool:
    is_nonempty_list = isinstance(values, list | tuple) and len(values) > 0
    return is_nonempty_list and isinstance(values[0], Tensor | np.ndarray)


def check_equal_shapes(arrays: Sequence[Tensor | np.ndarray]) -> None:
    if len(shapes := {tuple(item.shape) for item in arrays}) > 1:
        raise DataError(f"the examples differ in shape: {' and '.join(map(str, [*shapes][:2]))}")


def check_single_pixel_scale(images: Sequence[Tensor | np.ndarray]) -> None:
    """Stacking would promote bytes to the other images' dtype, without dividing them by 255."""
    dtype_names = [str(dtype).removeprefix("torch.") for dtype in {image.dtype for image in images}]
    if len(dtype_names) > 1 and "uint8" in dtype_names:
        has_floats = any("float" in name for name in dtype_names)
        if has_floats or any(np.asarray(image).max() > 255 for image in images):
            raise DataError(
                f"the images mix the dtypes {' and '.join(sorted(dtype_names))}, which are scaled "
                "differently: convert them to one dtype and scale"
            )


class ArrayImages:
    """Converts only the requested rows of an array, so it may be a large memory-mapped file."""

    def __init__(
        self, array: Tensor | np.ndarray, layout: str, preprocessing: Preprocessing
    ) -> None:
        if array.is_complex() if isinstance(array, Tensor) else array.dtype.kind not in "buif":
            raise DataError(f"images must be bytes or floats, not {array.dtype}")
        self.array, self.layout, self._preprocessing = array, layout, preprocessing
        self.shape = get_channels_first_shape(tuple(array.shape), layout)

    @property
    def dtype(self) -> torch.dtype:
        return self._take_unscaled(torch.arange(0)).dtype

    def take(self, rows: Tensor) -> Tensor:
        return self._preprocessing.scale_array(self._take_unscaled(rows))

    def measure_pixels(self) -> Iterator[PixelStatistics]:
        chunk_size = max(1, _MEASURED_CHUNK_VALUES // math.prod(self.shape[1:]))
        chunks = torch.arange(self.shape[0]).split(chunk_size)
        return measure_integer_batches(map(self._take_unscaled, chunks))

    def _take_unscaled(self, rows: Tensor) -> Tensor:
        if isinstance(self.array, Tensor):
            batch = self.array.index_select(0, rows.to(self.array.device))
        else:
            selected = self.array[rows.cpu().numpy()]
            batch = torch.from_numpy(selected.astype(selected.dtype.newbyteorder("="), copy=False))
        return view_channels_first(batch, self.layout)

    def to(self, device: torch.device) -> "ArrayImages":
        if device.type != "cuda" or not fits_on_device(self.array.nbytes, device):
            return self
        array = self.array
        if isinstance(array, np.ndarray):
            array = torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
        return ArrayImages(array.to(device), self.layout, self._preprocessing)


def fits_on_device(byte_count: int, device: torch.device) -> bool:
    """Training data may take a quarter of a GPU's free memory."""
    return device.type != "cuda" or byte_count <= torch.cuda.mem_get_info(device)[0] // 4


def measure_integer_batches(batches: Iterator[Tensor]) -> Iterator[PixelStatistics]:
    """Stops at the first batch of bytes, booleans or floats, whose scale is fixed."""
    for batch in batches:
        if batch.is_floating_point() or batch.dtype in (torch.uint8, torch.bool):
            return
        yield measure_pixels(batch.cpu().numpy())


def view_channels_first(batch: Tensor, layout: str) -> Tensor:
    if batch.dim() < len(layout):
        return batch.unsqueeze(1)
    return batch.movedim(-1, 1) if layout.endswith("C") else batch


def has_scrambled_channels(batch: Tensor) -> bool:
    """Whether colour images (N, C, H, W) become much smoother if a `reshape` is undone."""
    if batch.dim() != 4 or batch.shape[1] not in (3, 4) or min(batch.shape[2:]) < 16:
        return False
    x = batch[:4].float()
    batch_size, channels, height, width = x.shape
    restored_from_nhwc = x.reshape(batch_size, height, width, channels).permute(0, 3, 1, 2)
    restored_from_nchw = x.permute(0, 2, 3, 1).reshape(x.shape)
    return min(
        _compute_total_variation(restored_from_nhwc), _compute_total_variation(restored_from_nchw)
    ) < 0.7 * _compute_total_variation(x)


def _compute_total_variation(x: Tensor) -> float:
    return float(x.diff(dim=2).abs().mean() + x.diff(dim=3).abs().mean())
