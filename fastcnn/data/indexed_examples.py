"""Images and labels that support random access."""

import copy
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .arrays import ArrayImages, Images, fits_on_device
from .errors import DataError
from .pixel_range import PixelStatistics

Encoder = Callable[[np.ndarray], Tensor]  # Converts labels to the loss function's targets.

_MAX_SAMPLE_BATCH_VALUES = 1 << 20


class IndexedExamples:
    """Examples that can be batched in any order, and split."""

    dataset: Any = None  # The torch Dataset that the examples come from, if there is one.

    def __init__(self, images: Images, labels: np.ndarray | None = None) -> None:
        image_count = images.shape[0]
        if 0 in images.shape:
            raise DataError(
                f"there are {image_count} images of {images.shape[1:]}, so the input is empty"
            )
        if labels is not None and labels.shape[:1] != (image_count,):
            raise DataError(
                f"there are {image_count} images and {labels.size and len(labels)} labels"
            )
        self.images, self.shape, self._labels = images, images.shape[1:], labels
        self.dtype = images.dtype
        self.rows = torch.arange(image_count)
        self.targets = self.rows  # A placeholder until `encode_labels` is called.

    @property
    def label_sample(self) -> np.ndarray:
        """The labels that are available without another pass over the data."""
        assert self._labels is not None
        return self._labels

    def iterate_labels(self) -> Iterator[np.ndarray]:
        """Yields the labels of `rows`, in parts that fit in memory."""
        labels = self.label_sample
        yield labels[self.rows.cpu().numpy()] if len(self.rows) < len(labels) else labels

    def encode_labels(self, encoder: Encoder) -> None:
        self.targets = encoder(self.label_sample)

    def move_to(self, device: torch.device) -> None:
        if fits_on_device(self.targets.nbytes, device):
            self.targets = self.targets.to(device)
        if isinstance(self.images, ArrayImages):
            self.images = self.images.to(device)
            if isinstance(self.images.array, Tensor):
                self.rows = self.rows.to(self.images.array.device)

    def select_rows(self, rows: Tensor) -> "IndexedExamples":
        subset = copy.copy(self)
        subset.rows = rows.to(self.rows.device)
        return subset

    def __len__(self) -> int:
        return len(self.rows)

    def count_batches(self, batch_size: int) -> int | None:
        return math.ceil(len(self) / batch_size)

    def iterate_batches(
        self, batch_size: int, shuffle_generator: torch.Generator | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields each batch's keys (for `load_batch`) and its targets."""
        rows = self.rows
        if shuffle_generator is not None:
            rows = rows[torch.randperm(len(rows), generator=shuffle_generator).to(rows.device)]
        targets = self.targets[rows.to(self.targets.device)]
        return zip(rows.split(batch_size), targets.split(batch_size), strict=True)

    def load_batch(self, keys: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the images and the targets of a batch from `iterate_batches`."""
        return self.images.take(keys), targets

    def measure_pixels(self) -> Iterator[PixelStatistics]:
        return self.images.measure_pixels()

    def sample_batches(self, batch_count: int = 1) -> Iterator[Tensor]:
        """Yields small batches of evenly spaced images."""
        batch_size = max(2, min(64, _MAX_SAMPLE_BATCH_VALUES // math.prod(self.shape)))
        sampled_rows = self.rows[:: math.ceil(len(self) / (batch_size * batch_count))]
        return map(self.images.take, sampled_rows.split(batch_size))
