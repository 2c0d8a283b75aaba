"""Detects whether the ranks hold the same examples, or each its own shard.

`fit` splits the batches of replicated data between the ranks. Splitting a shard again would
discard most of it, so data counts as replicated only if the ranks' checksums agree.
"""

import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset, Subset

from ..data.adapters import Examples
from ..data.loaders import LoaderExamples
from .contexts import use_seed
from .distributed import DistributedContext


class _Fingerprint(NamedTuple):
    content_checksum: int  # Of the images and labels. For a DataLoader, independent of their order.
    label_checksum: int  # Of the labels in order, and of the indices of any Subset.
    has_unseeded_transform: bool


def detect_sharding(examples: Examples, distributed: DistributedContext, seed: int) -> bool:
    """A collective call. `seed` must be equal on all ranks."""
    if distributed.world_size == 1:
        return False
    if isinstance(examples, LoaderExamples) and examples.distributed_samplers:
        return True
    fingerprints = distributed.all_gather(_compute_fingerprint(examples, seed))
    if any(fingerprint.has_unseeded_transform for fingerprint in fingerprints):
        # The pixels differ between reads even if the dataset is the same.
        checksums = {fingerprint.label_checksum for fingerprint in fingerprints}
        if len(checksums) == 1:
            return False
    return len({fingerprint.content_checksum for fingerprint in fingerprints}) > 1


def _compute_fingerprint(examples: Examples, seed: int) -> _Fingerprint:
    content_checksum = label_checksum = 0
    for images, labels in _read_seeded(examples, seed):
        label_checksum = _compute_checksum(labels, label_checksum)
        if isinstance(examples, LoaderExamples):
            for image, label in zip(images, labels, strict=True):
                # A batch pads its strings to the longest.
                label_bytes = np.asarray(label.tolist() if label.dtype.kind == "U" else label)
                content_checksum += _compute_checksum(image, _compute_checksum(label_bytes))
        else:
            content_checksum = _compute_checksum(images, label_checksum)
    dataset: Any = examples.dataset
    while isinstance(dataset, Subset):
        label_checksum = _compute_checksum(np.asarray(dataset.indices), label_checksum)
        dataset = dataset.dataset
    return _Fingerprint(content_checksum, label_checksum, _has_unseeded_transform(examples, seed))


def _has_unseeded_transform(examples: Examples, seed: int) -> bool:
    """Whether two reads with the same seed give the same labels but different pixels."""
    if isinstance(examples.dataset, IterableDataset):  # The reads may be of different examples.
        return False
    images, labels = next(_read_seeded(examples, seed))
    other_images, other_labels = next(_read_seeded(examples, seed))
    are_images_equal = _compute_checksum(images) == _compute_checksum(other_images)
    return np.array_equal(labels, other_labels) and not are_images_equal


def _read_seeded(examples: Examples, seed: int) -> Iterator[tuple[Tensor, np.ndarray]]:
    """Yields all batches of a DataLoader; for other data, a sample of images with all labels."""
    if isinstance(examples, LoaderExamples):
        with use_seed(seed, torch.device("cpu"), preserved=examples.list_generators()):
            yield from examples.read_batches()
    else:
        with use_seed(seed, torch.device("cpu")):
            yield next(examples.sample_batches()), examples.label_sample


def _compute_checksum(values: Tensor | np.ndarray, initial: int = 0) -> int:
    if isinstance(values, Tensor):
        values = values.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    return zlib.crc32(values.tobytes(), initial)
