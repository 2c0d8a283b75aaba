"""Maps the class indices of torchvision's ImageFolder to class names, also through wrappers.

An ImageFolder numbers its directories in alphabetical order. So its indices shift when a class is
absent, and index 2 is the class "10" if the directories are named 0 to 11.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset

from .labels import Label, has_misleading_indices

_VERIFIED_ROW_COUNT = 16


class ClassNames(NamedTuple):
    """The name of label `label` in row `row` is `names[offsets[row] + label]`."""

    names: np.ndarray
    offsets: np.ndarray  # Nonzero only in a concatenation of ImageFolders that differ in classes.
    has_concatenation: bool = False
    has_custom_wrapper: bool = False


class OffsetLabels(Dataset[tuple[Any, Any]]):
    """A dataset whose labels index `ClassNames.names` directly."""

    def __init__(self, dataset: Any, offsets: np.ndarray) -> None:
        self.dataset, self.offsets = dataset, offsets

    def __len__(self) -> int:
        return len(self.offsets)

    def __getitem__(self, row: int) -> tuple[Any, Any]:
        image, label = self.dataset[row]
        return image, label + int(self.offsets[row])


def find_class_names(dataset: Any, classes: Sequence[Label] | None) -> ClassNames | None:
    """Returns the names that replace the dataset's labels, for a model with these `classes`."""
    class_names = _resolve_names(dataset)
    if class_names is None or has_misleading_indices(class_names.names.tolist()):
        return class_names
    # These indices cannot be mistaken for names, so they may serve as labels themselves.
    if classes is None:
        return None if class_names.has_custom_wrapper else class_names
    if not isinstance(classes[0], str) and (
        class_names.has_concatenation or class_names.has_custom_wrapper
    ):
        return None
    return class_names


def apply_class_names(labels: np.ndarray, names: np.ndarray, offsets: Any = 0) -> np.ndarray:
    """Labels that are not indices, such as one-hot rows from a `collate_fn`, are unchanged."""
    are_indices = labels.ndim == 1 and labels.dtype.kind in "iu"
    return names[labels + offsets] if are_indices else labels


def contains_misleading_indices(dataset: Any) -> bool:
    """Whether `dataset` is or wraps an ImageFolder with numeric names that are not its indices."""
    tables = map(_get_name_table, _walk_datasets(dataset, set()))
    return any(table is not None and has_misleading_indices(table) for table in tables)


def has_explicit_labels(dataset: Any) -> bool:
    """Whether the user supplied the labels as values, so that no code has numbered the classes."""
    return all(
        type(part) in (TensorDataset, Subset, ConcatDataset, list, tuple)
        for part in _walk_datasets(dataset, set())
    )


def _get_name_table(dataset: Any) -> list[str] | None:
    indices = getattr(dataset, "class_to_idx", None)
    if not indices or not hasattr(dataset, "samples"):
        return None
    is_contiguous = sorted(indices.values()) == list(range(len(indices)))
    return sorted(indices, key=indices.get) if is_contiguous else None


def _list_wrapped_datasets(dataset: Any) -> list[Any]:
    if isinstance(dataset, ConcatDataset):
        return dataset.datasets
    return [part for part in getattr(dataset, "__dict__", {}).values() if isinstance(part, Dataset)]


def _walk_datasets(dataset: Any, visited_ids: set[int]) -> Iterator[Any]:
    if id(dataset) not in visited_ids:
        visited_ids.add(id(dataset))
        yield dataset
        for part in _list_wrapped_datasets(dataset):
            yield from _walk_datasets(part, visited_ids)


def _resolve_names(dataset: Any, ancestor_ids: tuple[int, ...] = ()) -> ClassNames | None:
    if (table := _get_name_table(dataset)) is not None:
        class_names = ClassNames(np.array(table), np.zeros(len(dataset), np.int64))
        if not getattr(dataset, "target_transform", None):
            return class_names
        return _verify_wrapper(dataset, class_names, lambda row: dataset.samples[row][1])
    if id(dataset) in ancestor_ids:
        return None
    wrapped = _list_wrapped_datasets(dataset)
    parts = [_resolve_names(part, (*ancestor_ids, id(dataset))) for part in wrapped]
    resolved = [part for part in parts if part is not None]
    if not resolved or len(resolved) < len(parts):
        return None
    if isinstance(dataset, ConcatDataset):
        return _concatenate(resolved)
    if isinstance(dataset, Subset):
        return resolved[0]._replace(offsets=resolved[0].offsets[list(map(int, dataset.indices))])
    return _verify_wrapper(dataset, resolved[0], lambda row: wrapped[0][row][-1])


def _concatenate(parts: list[ClassNames]) -> ClassNames:
    starts: dict[tuple[str, ...], int] = {}
    offsets = []
    for part in parts:
        start = starts.setdefault(tuple(part.names.tolist()), sum(map(len, starts)))
        offsets.append(part.offsets + start)
    return ClassNames(
        np.array([name for table in starts for name in table]),
        np.concatenate(offsets),
        has_concatenation=True,
        has_custom_wrapper=any(part.has_custom_wrapper for part in parts),
    )


def _verify_wrapper(
    dataset: Any, inner: ClassNames, get_inner_label: Callable[[int], Any]
) -> ClassNames | None:
    """Returns the inner names if a sample of rows shows that `dataset` passes labels through."""
    row_count = len(inner.offsets)
    if type(dataset).__getitem__ is Dataset.__getitem__ or not hasattr(dataset, "__len__"):
        return None
    if len(dataset) != row_count:
        return None
    for row in np.linspace(0, row_count - 1, min(row_count, _VERIFIED_ROW_COUNT), dtype=int):
        item = dataset[int(row)]
        label = np.asarray(item[-1] if isinstance(item, tuple | list) else None)
        if label.dtype.kind not in "iu" or not np.array_equal(label, get_inner_label(int(row))):
            return None
    return inner._replace(has_custom_wrapper=True)
