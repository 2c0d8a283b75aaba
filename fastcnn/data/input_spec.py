"""The settings with which a net reads its input."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .arrays import (
    ArrayImages,
    Images,
    as_array,
    check_single_pixel_scale,
    get_channels_first_shape,
    infer_layout,
    is_array_list,
)
from .errors import DataError
from .file_images import FileImages
from .images import is_image_source
from .preprocessing import Preprocessing


class InputSpec(NamedTuple):
    shape: tuple[int, ...] | None  # (C, H, W), to which files are resized.
    layout: str | None  # The `layout` argument of this call.
    default_layout: str | None  # The net's layout, used if an array's shape is ambiguous.
    preprocessing: Preprocessing
    # Takes a batch's shape. Returns a layout if the net reads that batch as signals.
    detect_signal_layout: Callable[[tuple[int, ...]], str | None]

    def resolve_layout(self, shape: Sequence[int]) -> str:
        shape = tuple(shape)
        return self.detect_signal_layout(shape) or infer_layout(
            shape, self.layout, self.default_layout
        )

    def parse_input_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Returns the `input_shape` argument with the channels first."""
        sizes = np.asarray(shape)
        if sizes.shape not in ((2,), (3,)) or sizes.dtype.kind not in "iuf" or sizes.min() < 1:
            raise ValueError(f"input_shape is (H, W), (C, H, W), (H, W, C) or (C, L), not {shape}")
        batch_shape = (2, *map(int, shape))
        return get_channels_first_shape(batch_shape, self.resolve_layout(batch_shape))[1:]

    @property
    def file_shape(self) -> tuple[int, ...]:
        if self.shape is None:
            raise DataError(
                "the size to read files at is unknown: pass input_shape= to CNN, "
                "or use fastcnn.data.folder(path, size=...)"
            )
        if len(self.shape) != 3:
            raise DataError(f"the net takes signals of shape {self.shape}, not image files")
        return self.shape

    def wrap_images(self, x: Any) -> Images:
        """`x` is an array, or a list of arrays, paths or Pillow images."""
        if isinstance(x, list | tuple):
            if not x:
                raise DataError("there are 0 images")
            if is_image_source(x[0]):
                return FileImages(x, self.file_shape, self.preprocessing)
            if is_array_list(x):
                check_single_pixel_scale(x)
        array = as_array(x)
        return ArrayImages(array, self.resolve_layout(array.shape), self.preprocessing)
