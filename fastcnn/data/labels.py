"""Converts labels in any accepted form to class indices."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .arrays import as_array
from .errors import DataError
from .names import format_first_items, normalize_name

Label = int | str | bool


def as_numpy(labels: Any) -> np.ndarray:
    array = as_array(labels)
    if isinstance(array, Tensor):
        return (array.float() if array.dtype == torch.bfloat16 else array).cpu().numpy()
    if array.dtype.kind in "OT":  # pandas stores strings with these dtypes.
        items = array.ravel().tolist()
        if any(item is None or item != item for item in items):
            raise DataError("some labels are missing: they are None or NaN")
        return np.array(items).reshape(array.shape)
    return np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array


def _is_one_hot(labels: np.ndarray) -> bool:
    return labels.ndim == 2 and labels.shape[1] > 1


def _flatten_labels(labels: np.ndarray) -> np.ndarray:
    """Returns one integer, boolean or string per image."""
    if _is_one_hot(labels):
        if not (np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all()):
            raise DataError(
                f"labels of the shape {labels.shape} must be one-hot, with a single 1 in each "
                'row; for several labels per image pass loss="binary_cross_entropy", and for '
                'regression loss="mse"'
            )
        return labels.argmax(1)
    if labels.ndim not in (1, 2):
        raise DataError(
            f"labels must have the shape (N,), (N, 1) or (N, classes), not {labels.shape}. Masks "
            "need a net with an output for each pixel"
        )
    labels = labels.ravel()
    if labels.dtype.kind == "f":
        if not (is_integer := np.isfinite(labels) & (labels == np.rint(labels))).all():
            row = is_integer.argmin()
            raise DataError(
                f"label {row} is {labels[row]}, which is not a class; "
                'for regression pass loss="mse"'
            )
        return labels.astype(np.int64)
    return labels


def parse_classes(classes: Any) -> list[Label]:
    """Converts the `classes` argument to the types that `_flatten_labels` returns."""
    names = as_numpy(classes)
    if names.ndim != 1:
        raise ValueError(f"classes= must be a list of each output's label, not {classes!r}")
    parsed_classes: list[Label] = _flatten_labels(names).tolist()
    if len(set(map(_make_label_key, parsed_classes))) != len(parsed_classes):
        raise ValueError("classes= names a class twice")
    return parsed_classes


def find_classes(labels: np.ndarray, class_count: int, is_binary: bool = False) -> list[Label]:
    """Returns the label of each class. Only integer classes may be absent from `labels`."""
    unique_labels = np.unique(_flatten_labels(labels)).tolist()
    if isinstance(unique_labels[0], str):
        unique_labels = sorted(set(map(normalize_name, unique_labels)))
    if _is_one_hot(labels):
        unique_labels = list(range(labels.shape[1]))
    elif type(unique_labels[0]) is int and len(unique_labels) < class_count:
        for base in (0, 1, unique_labels[0]):
            if base <= unique_labels[0] and unique_labels[-1] < base + class_count:
                return list(range(base, base + class_count))
    if len(unique_labels) != class_count and is_binary:
        raise DataError(
            f"one sigmoid output has two classes, but there are {len(unique_labels)} "
            f"({format_first_items(unique_labels)}): for more, use the default loss and "
            "Dense(number of classes); if one is absent, list both in classes="
        )
    if len(unique_labels) != class_count:
        raise DataError(
            f"the net has {class_count} outputs, but there are {len(unique_labels)} classes "
            f"({format_first_items(unique_labels)}): end it with Dense({len(unique_labels)}), "
            "or list a class for each output in classes="
        )
    return unique_labels


def encode_labels(labels: np.ndarray, classes: Sequence[Label]) -> Tensor:
    """Returns each label's index in `classes`. Matching is by name, so a class may be absent."""
    flat_labels = _flatten_labels(labels)
    if _is_one_hot(labels):
        if labels.shape[1] != len(classes):
            raise DataError(f"one-hot labels need {len(classes)} columns, not {labels.shape[1]}")
        return torch.from_numpy(flat_labels)
    index_by_key = {_make_label_key(label): number for number, label in enumerate(classes)}
    unique_labels, inverse_indices = np.unique(flat_labels, return_inverse=True)
    if unknown := [
        label for label in unique_labels.tolist() if _make_label_key(label) not in index_by_key
    ]:
        are_indices = isinstance(classes[0], str) and flat_labels.dtype.kind in "iu"
        hint = "; give the labels as names, as in np.array(net.classes)[y]" if are_indices else ""
        raise DataError(
            f"the net has no class {format_first_items(unknown)}: "
            f"its classes are {format_first_items(classes)}{hint}"
        )
    class_indices = [index_by_key[_make_label_key(label)] for label in unique_labels.tolist()]
    return torch.tensor(class_indices)[torch.from_numpy(inverse_indices)]


def has_misleading_indices(classes: Sequence[Label]) -> bool:
    """Whether some class has a numeric name that is the index of another class."""
    return any(
        isinstance(name, str) and name.isdecimal() and index != int(name) < len(classes)
        for index, name in enumerate(classes)
    )


def are_numbers(labels: np.ndarray) -> bool:
    """Whether each label is one number, as opposed to a string or a one-hot row."""
    return labels.dtype.kind in "iuf" and not _is_one_hot(labels)


def require_unambiguous_numbers(labels: np.ndarray, classes: Sequence[Label]) -> None:
    """Raises DataError if the numbers are valid as indices and as names, with different results."""
    numbers = np.unique(_flatten_labels(labels)).tolist()
    names = set(map(_make_label_key, classes))
    if not all(
        0 <= number < len(classes) and _make_label_key(number) in names for number in numbers
    ):
        return
    for number in numbers:
        if _make_label_key(classes[number]) != _make_label_key(number):
            raise DataError(
                f"label {number} is ambiguous: it may be the class named '{number}', or the index "
                f"of the class {classes[number]!r}. Pass the labels as strings: str(label) if "
                "they are names, or net.classes[label] if they are indices"
            )


def _make_label_key(label: Label) -> str:
    return normalize_name(int(label) if isinstance(label, bool) else label)


def split_stratified(
    strata: Tensor, fraction: float, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Returns the training rows and the validation rows, with `fraction` of each class held out."""
    if not 0 < fraction < 1:
        raise ValueError(f"a validation fraction must be above 0 and below 1, not {fraction}")
    order = torch.randperm(len(strata), generator=generator)
    held_out = torch.zeros(len(strata), dtype=torch.bool)
    # The rounding error carries over, so that many small classes still yield `fraction` in total.
    pending_count = 0.0
    for class_rows in order[strata[order].argsort(stable=True)].split(strata.bincount().tolist()):
        pending_count += fraction * len(class_rows)
        count = max(0, min(round(pending_count), len(class_rows) - 1))
        held_out[class_rows[:count]] = True
        pending_count = min(pending_count - count, 0.5)
    if not held_out.any():
        raise DataError(f"validation={fraction} holds out none of {len(strata)} images")
    return (~held_out).nonzero().ravel(), held_out.nonzero().ravel()
