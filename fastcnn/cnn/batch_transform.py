"""Normalizes and augments a training batch, and keeps its targets aligned with it."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..data import Augment
from ..data.adapters import Examples
from .criterion import Criterion
from .distributed import Batch
from .targets import is_image_shape

BatchTransform = Callable[[Tensor, Tensor], Batch]


def make_batch_transform(
    normalize: Callable[[Tensor], Tensor],
    augment: Callable[..., Any] | None,
    criterion: Criterion,
    examples: Examples,
) -> BatchTransform:
    if augment is None:
        return lambda images, targets: (normalize(images), targets)
    if criterion.is_segmentation:
        transform = _make_mask_transform(augment)
    elif isinstance(augment, Augment) and _has_image_targets(criterion):
        transform = _make_image_transform(augment, criterion.output_shape, examples)
    else:
        return lambda images, targets: (augment(normalize(images)), targets)
    return lambda images, targets: transform(normalize(images), targets)


def _has_image_targets(criterion: Criterion) -> bool:
    """Flattened images have no image shape, but have a pixel range."""
    target_format = criterion.target_format
    has_pixel_range = target_format is not None and target_format.pixel_range is not None
    return has_pixel_range or is_image_shape(criterion.output_shape)


def _make_mask_transform(augment: Callable[..., Any]) -> BatchTransform:
    if isinstance(augment, Augment):
        return augment.transform_with_masks
    message = (
        "in segmentation, augment= must be data.Augment(...) or a function that takes "
        f"(images, masks) and returns both, so that they stay aligned, not {augment!r}"
    )
    try:
        inspect.signature(getattr(augment, "forward", augment)).bind("images", "masks")
    except TypeError:
        raise TypeError(message) from None

    def transform(images: Tensor, masks: Tensor) -> Batch:
        masks = masks.long()
        if type(augment).__module__.startswith("torchvision."):
            from torchvision.tv_tensors import Mask

            masks = Mask(masks)  # Its transforms leave a plain second tensor unchanged.
        result = augment(images, masks)
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError(message)
        return result[0], result[1].as_subclass(Tensor)

    return transform


def _make_image_transform(
    augment: Augment, output_shape: tuple[int, ...], examples: Examples
) -> BatchTransform:
    channel_count, *image_size = examples.shape
    target_shape = examples.label_sample.shape[1:]
    if list(output_shape[-2:]) != image_size or math.prod(target_shape) != math.prod(output_shape):
        raise ValueError(
            f"Augment cannot keep targets of shape {target_shape} aligned with images of shape "
            f"{examples.shape} and outputs of shape {output_shape}. Transform both in a Dataset"
        )

    def transform(images: Tensor, targets: Tensor) -> Batch:
        target_planes = targets.reshape(len(targets), -1, *image_size).to(images.dtype)
        planes = augment(torch.cat([images, target_planes], 1))
        images, target_planes = planes[:, :channel_count], planes[:, channel_count:]
        return images.contiguous(), target_planes.reshape(targets.shape)

    return transform
