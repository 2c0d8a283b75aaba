"""Converts targets with a value for each pixel or each class to the loss's integer targets."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .errors import DataError
from .labels import Label, encode_labels, find_classes
from .names import format_first_items

Shape = tuple[int, ...]

_MAX_CHUNK_VALUES = 1 << 22


def _get_class_first(values: np.ndarray, output_shape: Shape) -> np.ndarray | None:
    """Returns a view with the outputs' axes, or None. The image size may vary between batches."""
    if values.ndim != 1 + len(output_shape):
        return None
    views = [v for v in (values, np.moveaxis(values, -1, 1)) if v.shape[1] == output_shape[0]]
    return min(views, key=lambda view: view.shape[1:] != output_shape, default=None)


def check_mask_size(batch_shape: Shape, output_shape: Shape) -> None:
    size, axis_count = output_shape[1:], len(output_shape)
    if size not in (batch_shape[1:axis_count], batch_shape[1 - axis_count :]):
        raise _make_shape_error(batch_shape, output_shape)


def _make_shape_error(batch_shape: Shape, output_shape: Shape) -> DataError:
    return DataError(
        f"the model's output shape is {output_shape}, so each label must be a mask of shape "
        f"{output_shape[1:]} or a one-hot mask, but the labels have shape {batch_shape}. For one "
        'class per image, end it with Dense(number of classes); for image targets, pass loss="mse"'
    )


def _parse_masks(values: np.ndarray, output_shape: Shape) -> tuple[np.ndarray, bool]:
    """Returns a label for each pixel, and whether `values` are one-hot."""
    if values.ndim == len(output_shape):
        return values, False
    if (masks := _get_class_first(values, (1, *output_shape[1:]))) is not None:
        return masks[:, 0], False
    one_hot = _get_class_first(values, output_shape)
    if one_hot is not None and np.isin(one_hot, (0, 1)).all() and (one_hot.sum(1) == 1).all():
        return one_hot.argmax(1), True
    raise _make_shape_error(values.shape, output_shape)


def _find_unique_labels(masks: np.ndarray) -> np.ndarray:
    labels = np.unique(masks)
    if labels.dtype.kind == "f" and not (np.isfinite(labels) & (labels == labels.round())).all():
        raise DataError(
            "the masks hold floats that are not class labels: resize masks with nearest-neighbor "
            'interpolation and do not scale them, or pass task="regression"'
        )
    return labels


def find_mask_labels(values: np.ndarray, output_shape: Shape) -> np.ndarray:
    masks, is_one_hot = _parse_masks(values, output_shape)
    return np.arange(output_shape[0]) if is_one_hot else _find_unique_labels(masks)


def find_mask_classes(labels: np.ndarray, class_count: int, ignore_index: int) -> list[Label]:
    labels = np.unique(labels)
    if labels.dtype.kind in "iuf" and not 0 <= ignore_index < class_count:
        labels = labels[labels != ignore_index]
    if len(labels):
        try:
            return find_classes(labels, class_count)
        except DataError:
            pass
    raise DataError(
        f"the net has {class_count} classes, but the masks hold {len(labels)} labels "
        f"({format_first_items(labels.tolist())}): give it an output for each, or list them in "
        "classes=. To skip a label, pass loss=nn.CrossEntropyLoss(ignore_index=label). For image "
        'targets, pass task="regression" or loss="mse"'
    )


def encode_masks(
    values: np.ndarray, output_shape: Shape, classes: Sequence[Label], ignore_index: int
) -> Tensor:
    """Returns each pixel's class index, or `ignore_index`, in a narrow integer dtype."""
    masks, is_one_hot = _parse_masks(values, output_shape)
    dtype = np.int16 if max(len(classes), abs(ignore_index)) < 2**15 else np.int64
    if is_one_hot:
        return torch.from_numpy(masks.astype(dtype, "C"))
    labels = _find_unique_labels(masks)
    is_class_index = 0 <= ignore_index < len(classes)
    if is_class_index and classes[ignore_index] != ignore_index and (labels == ignore_index).any():
        raise DataError(
            f"ignore_index={ignore_index} is a label in the masks, but also the output index of "
            f"class {classes[ignore_index]!r}, which the loss would skip: change the unlabelled "
            "pixels to -100, and use the default ignore_index"
        )
    indices = np.full(len(labels), ignore_index, dtype)
    is_class = (labels != ignore_index) | (ignore_index in classes)
    if is_class.any():
        indices[is_class] = encode_labels(labels[is_class], classes).numpy()
    if np.array_equal(labels, indices):
        return torch.from_numpy(masks.astype(dtype, "C"))
    chunks = np.array_split(masks, 1 + masks.size // _MAX_CHUNK_VALUES)
    return torch.from_numpy(np.concatenate([indices[labels.searchsorted(c)] for c in chunks]))


def encode_multi_labels(values: np.ndarray, output_shape: Shape) -> Tensor:
    """Returns bytes of 0 and 1 in the shape of the outputs."""
    rows = _get_class_first(values, output_shape)
    if rows is None:
        raise DataError(
            f"binary cross-entropy with outputs of shape {output_shape} needs a 0 or a 1 for each "
            f"output, but the labels have shape {values.shape}. For two classes, end with "
            "Dense(1); for one of several classes, use the default loss"
        )
    if rows.dtype.kind not in "buif" or not ((rows == 0) | (rows == 1)).all():
        raise DataError(
            'multi-label targets must be 0 or 1: for soft labels or images, pass task="regression"'
        )
    return torch.from_numpy(rows.astype(np.uint8, "C"))
