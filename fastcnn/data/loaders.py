"""The examples of a torch DataLoader."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, get_worker_info

from .arrays import measure_integer_batches, view_channels_first
from .class_names import OffsetLabels, apply_class_names, find_class_names
from .datasets import split_item
from .errors import DataError
from .generators import (
    Generator,
    derive_seed,
    find_generators,
    seed_generator,
    seed_global_generators,
)
from .indexed_examples import Encoder
from .input_spec import InputSpec
from .labels import Label, as_numpy
from .pixel_range import PixelStatistics


class LoaderExamples:
    """A DataLoader's examples, in its own batches and order."""

    def __init__(
        self,
        loader: DataLoader[Any],
        input_spec: InputSpec,
        labelled: bool,
        classes: Sequence[Label] | None = None,
        is_training: bool = False,
    ) -> None:
        self.dataset = loader.dataset
        if isinstance(self.dataset, Iterator):
            raise DataError("the examples can be read only once, but several passes are needed")
        self._class_names = find_class_names(self.dataset, classes) if labelled else None
        if self._class_names is not None and self._class_names.offsets.any():
            loader = _copy_loader(
                loader, dataset=OffsetLabels(self.dataset, self._class_names.offsets)
            )
        self._samplers = _list_samplers(loader)
        if is_training and _can_seed_persistent_workers(loader):
            loader = _copy_loader(loader, batch_sampler=_SeededBatchSampler(loader.batch_sampler))
        self.loader, self._input_spec, self._labelled = loader, input_spec, labelled
        self._encoder: Encoder | None = None
        # Samplers that give this process only its shard, unless `disable_sharding` is called.
        self.distributed_samplers = [s for s in self._samplers if isinstance(s, DistributedSampler)]
        self._disabled_samplers: list[DistributedSampler[Any]] = []
        first = next(self.read_batches(), None)
        if first is None:
            raise DataError("the DataLoader gives 0 images")
        self._first_images, self.label_sample = first
        self.shape, self.dtype = tuple(self._first_images.shape[1:]), self._first_images.dtype

    def read_batches(self) -> Iterator[tuple[Tensor, np.ndarray]]:
        """Yields the images and the unencoded labels of each batch."""
        with contextlib.ExitStack() as stack:
            for sampler in self._disabled_samplers:
                stack.enter_context(_use_single_replica(sampler))
            for batch in self.loader:
                x, y = split_item(batch, self._labelled)
                x = torch.as_tensor(x)
                labels = as_numpy(y if self._labelled else np.zeros(len(x)))
                if self._class_names is not None:
                    labels = apply_class_names(labels, self._class_names.names)
                yield view_channels_first(x, self._input_spec.resolve_layout(x.shape)), labels

    @functools.cached_property
    def _all_labels(self) -> np.ndarray:
        return np.concatenate([labels for _, labels in self.read_batches()])

    def iterate_labels(self) -> Iterator[np.ndarray]:
        """Masks and images are too large to cache."""
        if self.label_sample.ndim > 2:
            return (labels for _, labels in self.read_batches())
        return iter([self._all_labels])

    def disable_sharding(self) -> None:
        """Makes a DistributedSampler yield each example once, without padding, on every rank."""
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            self._disabled_samplers, self.distributed_samplers = self.distributed_samplers, []

    def list_generators(self) -> list[torch.Generator]:
        """Returns the generators that the loader and its samplers use instead of the global one."""
        generators = (getattr(owner, "generator", None) for owner in (self.loader, *self._samplers))
        return [generator for generator in generators if isinstance(generator, torch.Generator)]

    def encode_labels(self, encoder: Encoder) -> None:
        self._encoder = encoder

    def move_to(self, device: torch.device) -> None:
        pass

    def set_epoch(self, epoch: int) -> None:
        is_iterable = isinstance(self.dataset, IterableDataset)
        for source in [self.dataset] if is_iterable else self._samplers:
            if hasattr(source, "set_epoch"):
                source.set_epoch(epoch)

    def count_batches(self, batch_size: int) -> int | None:
        if not isinstance(self.dataset, IterableDataset):
            with contextlib.suppress(TypeError):  # A sampler need not define __len__.
                return len(self.loader)
        return None

    def iterate_batches(
        self, batch_size: int, shuffle_generator: torch.Generator | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        encoder = self._encoder or torch.from_numpy
        return ((x, encoder(labels)) for x, labels in self.read_batches())

    def load_batch(self, keys: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return self._input_spec.preprocessing.scale_array(keys), targets

    def measure_pixels(self) -> Iterator[PixelStatistics]:
        if any(measure_integer_batches(iter([self._first_images]))):
            yield from measure_integer_batches(x for x, _ in self.read_batches())

    def sample_batches(self, batch_count: int = 1) -> Iterator[Tensor]:
        scale = self._input_spec.preprocessing.scale_array
        if batch_count == 1:
            return iter([scale(self._first_images)])
        return (scale(x) for x, _ in itertools.islice(self.read_batches(), batch_count))


def _list_samplers(loader: DataLoader[Any]) -> list[Any]:
    """Returns the loader's batch sampler and sampler, and every sampler that they wrap."""
    samplers: list[Any] = []
    pending: list[Any] = [loader.sampler if loader.batch_sampler is None else loader.batch_sampler]
    while pending:
        sampler = pending.pop()
        if not any(sampler is known for known in samplers):
            samplers.append(sampler)
            pending += (
                value
                for name, value in getattr(sampler, "__dict__", {}).items()
                if name == "sampler" or isinstance(value, torch.utils.data.Sampler)
            )
    return samplers


@contextlib.contextmanager
def _use_single_replica(sampler: DistributedSampler[Any]) -> Iterator[None]:
    size = len(sampler.dataset)  # type: ignore[arg-type]
    overrides = {"num_replicas": 1, "rank": 0, "num_samples": size, "total_size": size}
    original = {name: getattr(sampler, name) for name in overrides}
    vars(sampler).update(overrides)
    try:
        yield
    finally:
        vars(sampler).update(original)


def _copy_loader(loader: DataLoader[Any], **changes: Any) -> DataLoader[Any]:
    names = ["dataset", "num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn"]
    names += ["generator", "multiprocessing_context", "prefetch_factor", "persistent_workers"]
    names += ["sampler", "batch_size"] if loader.batch_sampler is None else ["batch_sampler"]
    return DataLoader(**{name: getattr(loader, name) for name in [*names, "in_order"]} | changes)


def _can_seed_persistent_workers(loader: DataLoader[Any]) -> bool:
    is_indexed = loader.batch_sampler is not None and not isinstance(
        loader.dataset, IterableDataset
    )
    return loader.persistent_workers and is_indexed and type(loader) is DataLoader


class _SeededBatchSampler:
    """Sends a seed with each batch, since no checkpoint can reach a persistent worker's state."""

    def __init__(self, batch_sampler: Any) -> None:
        self._batch_sampler = batch_sampler

    def __len__(self) -> int:
        return len(self._batch_sampler)

    def __iter__(self) -> Iterator["_SeededIndices"]:
        epoch_seed = torch.initial_seed()
        for number, indices in enumerate(self._batch_sampler):
            yield _SeededIndices(indices, derive_seed(epoch_seed, number))


class _SeededIndices:
    """Unpickles in a worker as `indices`, and seeds that worker's generators."""

    def __init__(self, indices: Any, seed: int) -> None:
        self._arguments = indices, seed

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_worker, self._arguments


@functools.cache
def _list_worker_generators() -> list[Generator]:
    worker: Any = get_worker_info()
    return list(find_generators({"dataset": worker.dataset}).values())


def _seed_worker(indices: Any, seed: int) -> Any:
    seed_global_generators(seed)
    for number, generator in enumerate(_list_worker_generators(), 1):
        seed_generator(generator, derive_seed(seed, number))
    return indices
