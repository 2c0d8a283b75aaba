"""Converts `fit`'s `class_weight` argument to a weight for each class."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..data import DataError, labels
from .criterion import CUSTOM_LOSS, Criterion

ClassWeight = Mapping[Any, float] | str | None


def check_class_weight(class_weight: ClassWeight, criterion: Criterion) -> None:
    if class_weight is None:
        return
    if isinstance(class_weight, Mapping):
        if not all(0 <= float(weight) < math.inf for weight in class_weight.values()):
            raise ValueError(f"class_weight= needs finite weights of at least 0: {class_weight}")
    elif not (isinstance(class_weight, str) and class_weight == "balanced"):
        raise ValueError(
            f'class_weight= must be a dict by label or "balanced", not {class_weight!r}'
        )
    if not criterion.classifies:
        raise ValueError("class_weight= needs classes, but this net is a regression")
    loss = criterion.loss
    is_plain_mean = (
        getattr(loss, "weight", None) is None and getattr(loss, "reduction", "") != "sum"
    )
    is_from_library = type(loss).__module__.startswith(("builtins", "torch.", "fastcnn."))
    if criterion.name == CUSTOM_LOSS and not (
        criterion.is_cross_entropy and is_plain_mean and is_from_library
    ):
        raise ValueError("class_weight= cannot reweight this loss=: apply the weights in the loss")


def count_classes(target_batches: Iterable[Tensor], criterion: Criterion) -> Tensor:
    """Returns each class's number of targets, followed by the total."""
    counts = torch.zeros(criterion.class_count + 1, dtype=torch.int64)
    for targets in target_batches:
        if criterion.is_multi_label:
            counts[:-1] += targets.transpose(0, 1).flatten(1).sum(1)
            counts[-1] += targets[:, 0].numel()
        else:
            indices = targets[targets != criterion.ignore_index]
            counts[:-1] += indices.bincount(minlength=criterion.class_count)
            counts[-1] += len(indices)
    return counts


def resolve_class_weights(
    class_weight: Mapping[Any, float] | str, criterion: Criterion, get_counts: Callable[[], Tensor]
) -> Tensor:
    """In a multi-label task, a weight applies to its label's positive targets."""
    weights = torch.ones(criterion.class_count, dtype=torch.float64)
    if isinstance(class_weight, str):
        counts, total = get_counts().double().split([criterion.class_count, 1])
        if criterion.is_multi_label:
            return torch.where((counts > 0) & (counts < total), (total - counts) / counts, weights)
        return torch.where(counts > 0, total / (counts.count_nonzero() * counts), weights)
    for label, weight in class_weight.items():
        try:
            index = labels.encode_labels(labels.as_numpy([label]), criterion.classes or ())
        except DataError as error:
            raise ValueError(f"class_weight= is by label, but {error}") from None
        weights[index] = float(weight)
    if not weights.any():
        raise ValueError("class_weight= gives every class a weight of 0")
    return weights
