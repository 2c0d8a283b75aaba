"""Adapts every input type of `fit`, `evaluate` and `predict` to the `Examples` interface."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from . import idx
from .arrays import Images, check_equal_shapes, is_array_list
from .datasets import DatasetExamples, DatasetImages
from .directories import Folder, folder, image_files
from .errors import DataError
from .images import is_image_source
from .indexed_examples import IndexedExamples
from .input_spec import InputSpec
from .labels import Label, as_numpy
from .loaders import LoaderExamples

Examples = IndexedExamples | LoaderExamples


def _to_array_or_list(x: Any) -> Any:
    """Returns pixel data as an array, and other collections, such as paths, as lists."""
    if is_image_source(x):
        return [x]
    if isinstance(x, Iterator):
        return list(x)
    if isinstance(x, Tensor | list | tuple):
        return x
    array = np.asarray(x)
    if array.ndim == 0:
        raise DataError(
            "x must be an array, a tensor, paths, Pillow images, a Dataset or a DataLoader, "
            f"not a {type(x).__name__}"
        )
    return array.tolist() if array.ndim == 1 and array.dtype.kind in "OUT" else array


def _wrap_unlabelled_images(x: Any, input_spec: InputSpec) -> Images:
    if is_array_list(x):  # Stacking would copy the whole dataset.
        check_equal_shapes(x)
        return DatasetImages(x, input_spec)
    if isinstance(x, list | tuple) and x and is_image_source(x[0]):
        x = [source for item in x for source in _expand_directory(item)]
    return input_spec.wrap_images(x)


def _expand_directory(item: Any) -> list[Any]:
    return image_files([item]) if isinstance(item, str | os.PathLike) else [item]


def make_examples(
    x: Any,
    y: Any,
    input_spec: InputSpec,
    labelled: bool = True,
    classes: Sequence[Label] | None = None,
    is_training: bool = False,
) -> Examples:
    """`classes` are those that the model already has."""
    if isinstance(x, idx.Dataset):
        raise DataError("this dataset has two splits: pass its .train or its .test")
    if y is None and (isinstance(x, idx.Split) or (labelled and _is_pair(x))):
        x, y = x
    if labelled and y is None and isinstance(x, str | os.PathLike):
        channels, *size = input_spec.file_shape
        x = folder(x, size, channels=channels)
    if not isinstance(x, Folder | DataLoader | Dataset):
        if not labelled:
            return IndexedExamples(_wrap_unlabelled_images(_to_array_or_list(x), input_spec))
        if y is None:
            raise DataError("the labels are missing: pass y, a directory of classes or a Dataset")
        x = _expand_directory(x) if is_image_source(x) else _to_array_or_list(x)
        return IndexedExamples(input_spec.wrap_images(x), as_numpy(y))
    if y is not None:
        raise DataError(f"a {type(x).__name__} has its own labels: omit y")
    if isinstance(x, Folder):
        return IndexedExamples(x.get_images(input_spec.shape, input_spec.preprocessing), x.labels)
    if isinstance(x, DataLoader):
        return LoaderExamples(x, input_spec, labelled, classes, is_training)
    return (
        DatasetExamples(x, input_spec, classes)
        if labelled
        else IndexedExamples(DatasetImages(x, input_spec))
    )


def _is_pair(x: Any) -> bool:
    return isinstance(x, tuple | list) and len(x) == 2


def wrap_iterable_dataset(x: Any, batch_size: int) -> Any:
    """Wraps an IterableDataset in a DataLoader, and returns any other input unchanged."""
    return DataLoader(x, batch_size) if isinstance(x, IterableDataset) else x
