"""The examples of a map-style torch Dataset."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from .class_names import apply_class_names, find_class_names
from .errors import DataError
from .indexed_examples import Encoder, IndexedExamples
from .input_spec import InputSpec
from .labels import Label, as_numpy
from .pixel_range import BYTE_RANGE, PixelStatistics

_MAX_CACHED_LABEL_BYTES = 1 << 28
_LABEL_BATCH_SIZE = 64


class DatasetImages:
    """Reads the Dataset for every batch, because it may apply random transforms."""

    def __init__(self, dataset: Any, input_spec: InputSpec) -> None:
        if len(dataset) == 0:
            raise DataError("the Dataset has 0 images")
        self._dataset, self._input_spec = dataset, input_spec
        first = split_item(dataset[0], labelled=False)[0]
        if isinstance(first, Image.Image) and input_spec.shape is None:
            channels = 1 if Image.getmodebase(first.mode) == "L" else 3
            self._input_spec = input_spec._replace(shape=(channels, first.height, first.width))
        self._first = self._input_spec.wrap_images([first])
        self.shape, self.dtype = (len(dataset), *self._first.shape[1:]), self._first.dtype

    def take(self, rows: Tensor) -> Tensor:
        return self.stack_images([self._dataset[row] for row in rows.tolist()])

    def stack_images(self, items: list[Any]) -> Tensor:
        images = [split_item(item, labelled=False)[0] for item in items]
        return self._input_spec.wrap_images(images).take(torch.arange(len(images)))

    def measure_pixels(self) -> Iterator[PixelStatistics]:
        """Makes a pass over the Dataset only if its first image is deep."""
        if all(image.declared_range == BYTE_RANGE for image in self._first.measure_pixels()):
            return
        for row in range(len(self._dataset)):
            image = split_item(self._dataset[row], labelled=False)[0]
            yield from self._input_spec.wrap_images([image]).measure_pixels()


class DatasetExamples(IndexedExamples):
    """Reads each image together with its label, since a random transform may change both."""

    images: DatasetImages

    def __init__(
        self, dataset: Any, input_spec: InputSpec, classes: Sequence[Label] | None
    ) -> None:
        images = DatasetImages(dataset, input_spec)
        self.dataset = dataset
        self._class_names = find_class_names(dataset, classes)
        # Of labels that are too large to cache, such as masks, only an evenly spaced sample is.
        rows = np.arange(len(dataset))
        stride = 1 + self._read_labels(rows[:1]).nbytes * len(rows) // _MAX_CACHED_LABEL_BYTES
        self._label_sample = self._read_labels(rows[::stride])
        super().__init__(images, self._label_sample if stride == 1 else None)

    @property
    def label_sample(self) -> np.ndarray:
        return self._label_sample

    def iterate_labels(self) -> Iterator[np.ndarray]:
        if self._labels is not None:
            return super().iterate_labels()
        return (self._read_labels(rows.numpy()) for rows in self.rows.split(_LABEL_BATCH_SIZE))

    def encode_labels(self, encoder: Encoder) -> None:
        if self._labels is not None:
            super().encode_labels(encoder)
        self._encoder = encoder

    def load_batch(self, keys: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        rows = keys.numpy()
        items = [self.dataset[row] for row in rows.tolist()]
        labels = self._convert_labels([split_item(item, labelled=True)[1] for item in items], rows)
        if self._labels is None or not np.array_equal(labels, self._labels[rows]):
            targets = self._encoder(labels).to(targets.device)
        return self.images.stack_images(items), targets

    def _read_labels(self, rows: np.ndarray) -> np.ndarray:
        labels = [split_item(self.dataset[row], labelled=True)[1] for row in rows.tolist()]
        return self._convert_labels(labels, rows)

    def _convert_labels(self, labels: list[Any], rows: np.ndarray) -> np.ndarray:
        if (class_names := self._class_names) is None:
            return as_numpy(labels)
        return apply_class_names(as_numpy(labels), class_names.names, class_names.offsets[rows])


def split_item(item: Any, labelled: bool) -> tuple[Any, Any]:
    """Returns the image and the label of a Dataset's item or a DataLoader's batch."""
    parts = item if isinstance(item, tuple | list) else (item,)
    if isinstance(item, dict) or (labelled and len(parts) != 2):
        raise DataError("a Dataset or DataLoader must yield (image, label) pairs")
    return parts[0], parts[-1]
