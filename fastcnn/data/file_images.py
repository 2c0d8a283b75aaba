"""Batches of image files and Pillow images."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from . import images
from .arrays import ArrayImages, Images
from .images import ImageSource, ResizedDeepImage
from .pixel_range import (
    BYTE_RANGE,
    PixelStatistics,
    describe_declared_range,
    is_16_bit,
    select_pixel_range,
)
from .preprocessing import Preprocessing

DecodedImage = np.ndarray | ResizedDeepImage

_PRELOAD_CHUNK_VALUES = 1 << 24


def _map_in_parallel[Result](
    function: Callable[[ImageSource], Result], sources: Sequence[ImageSource]
) -> list[Result]:
    # Two threads must not load the same Pillow image.
    unique_sources = {id(source): source for source in sources}
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        results = dict(
            zip(unique_sources, pool.map(function, unique_sources.values()), strict=True)
        )
    return [results[id(source)] for source in sources]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FileImages:
    """Images that are decoded in parallel for each batch, unless `preload` has cached them."""

    sources: Sequence[ImageSource]
    image_shape: tuple[int, ...]  # (C, H, W).
    preprocessing: Preprocessing
    statistics: Sequence[PixelStatistics] | None = None
    cache: Sequence[DecodedImage] | None = None

    dtype = None

    def __post_init__(self) -> None:
        images.make_image_shape(self.image_shape[1:], self.image_shape[0])

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.sources), *self.image_shape)

    def take(self, rows: Tensor) -> Tensor:
        """Returns uint8 if all these images are 8-bit, and otherwise float32 scaled to [0, 1]."""
        decoded = self._decode_rows(rows.tolist())
        arrays = [image for image in decoded if isinstance(image, np.ndarray)]
        if len(arrays) < len(decoded):
            arrays = [self._scale_image(image) for image in decoded]
        return torch.from_numpy(np.stack(arrays))

    def measure_pixels(self) -> Iterator[PixelStatistics]:
        return iter(self.statistics or _map_in_parallel(images.measure_image, self.sources))

    def preload(self, max_cache_bytes: int) -> Images:
        """Decodes every image once, and returns the images with their pixels cached if they fit."""
        statistics: list[PixelStatistics] = []
        cache: list[DecodedImage] = []
        cache_bytes = math.prod(self.shape)
        # 8-bit images share one array, which is faster to index and can be moved to a GPU.
        byte_images = np.empty(self.shape if cache_bytes <= max_cache_bytes else 0, np.uint8)
        chunk_size = max(1, _PRELOAD_CHUNK_VALUES // math.prod(self.image_shape))
        for start in range(0, len(self.sources), chunk_size):
            rows = range(len(self.sources))[start : start + chunk_size]
            for row, image in zip(rows, self._decode_rows(rows), strict=True):
                if isinstance(image, ResizedDeepImage):
                    statistics.append(image.statistics)
                    cache_bytes += image.pixels.nbytes + getattr(image.alpha, "nbytes", 0)
                else:
                    statistics.append(describe_declared_range(str(self.sources[row]), BYTE_RANGE))
                    if byte_images.size:
                        byte_images[row] = image
                        image = byte_images[row]
                cache.append(image)
            if cache_bytes > max_cache_bytes:
                cache.clear()
        if cache and all(isinstance(image, np.ndarray) for image in cache):
            return ArrayImages(torch.from_numpy(byte_images), "NCHW", self.preprocessing)
        preprocessing = Preprocessing(pixel_range=select_pixel_range(statistics))
        return FileImages(self.sources, self.image_shape, preprocessing, statistics, cache or None)

    def _decode_rows(self, rows: Sequence[int]) -> list[DecodedImage]:
        decode: Callable[..., DecodedImage] = images.decode_image
        if self.preprocessing.quantize_deep_files:
            decode = images.decode_as_bytes
        elif self.cache is not None:
            return [self.cache[row] for row in rows]
        sources = [self.sources[row] for row in rows]
        return _map_in_parallel(functools.partial(decode, shape=self.image_shape), sources)

    @functools.cached_property
    def _has_16_bit_image(self) -> bool:
        return any(map(is_16_bit, self.statistics or map(images.measure_image, self.sources)))

    def _scale_image(self, image: DecodedImage) -> np.ndarray:
        if isinstance(image, np.ndarray):
            return image / np.float32(255)
        pixel_range = self.preprocessing.resolve_pixel_range(
            image.statistics, lambda: self._has_16_bit_image
        )
        return image.scale_pixels(pixel_range, self.image_shape[0])
