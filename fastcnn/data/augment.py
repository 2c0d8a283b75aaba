"""Random affine augmentation of a whole batch at once."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Augment:
    """Transforms each image of a batch (N, C, H, W) with parameters drawn uniformly per image.

    The parameters are sampled on the batch's device, and all transforms are applied in one
    resampling. Positions outside the image take the value of the nearest border pixel.
    """

    flip: bool = False  # Left to right, for half of the images.
    flip_vertical: bool = False
    shift: float = 0.0  # As a fraction of the width and of the height.
    zoom: float = 0.0  # A factor from 1 - zoom to 1 + zoom.
    shear: float = 0.0  # Horizontal pixels per vertical pixel.
    rotate: float = 0.0  # Degrees.

    def __post_init__(self) -> None:
        for name, limit in (("shift", 1), ("zoom", 1), ("shear", 2), ("rotate", 361)):
            if not 0 <= (value := getattr(self, name)) < limit:
                raise ValueError(f"{name} must be at least 0 and below {limit}, not {value}")

    def __call__(self, images: Tensor) -> Tensor:
        return self._draw_transform(images)(images, "bilinear")

    def transform_with_masks(self, images: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
        """`masks` is (N, H, W) or (N, C, H, W). Each pixel takes the nearest pixel's label."""
        transform = self._draw_transform(images)
        if masks.shape[-2:] != images.shape[2:]:
            raise ValueError(
                f"Augment cannot keep masks of shape {tuple(masks.shape[1:])} aligned with images "
                f"of shape {tuple(images.shape[1:])}. Transform both in a Dataset"
            )
        planes = transform(masks.reshape(len(masks), -1, *masks.shape[-2:]), "nearest")
        return transform(images, "bilinear"), planes.reshape(masks.shape)

    def _draw_transform(self, images: Tensor) -> Callable[[Tensor, str], Tensor]:
        """Returns a function of a batch and an interpolation mode."""
        if images.dim() != 4:
            raise ValueError(f"Augment takes a batch (N, C, H, W), not {tuple(images.shape)}")
        random_values = torch.empty(7, len(images), 1, 1, device=images.device).uniform_(-1, 1)
        if self.shift or self.zoom or self.shear or self.rotate:
            grid = self._make_sampling_grid(random_values, *images.shape[2:])
            return functools.partial(_resample, grid)
        return lambda batch, _mode: self._flip_images(random_values, batch)

    def _flip_images(self, random_values: Tensor, images: Tensor) -> Tensor:
        for is_enabled, random_value, axis in (
            (self.flip, random_values[0], 3),
            (self.flip_vertical, random_values[1], 2),
        ):
            if is_enabled:
                images = torch.where(random_value[..., None] < 0, images.flip(axis), images)
        return images

    def _make_sampling_grid(self, random_values: Tensor, height: int, width: int) -> Tensor:
        """Returns each output pixel's source coordinates, normalized to [-1, 1]."""
        horizontal_flip, vertical_flip, shift_x, shift_y, zoom, shear, angle = random_values
        scale, shear = (1 + zoom * self.zoom).reciprocal(), shear * self.shear
        angle = angle * math.radians(self.rotate)
        cos, sin = angle.cos() * scale, angle.sin() * scale
        # The aspect ratio keeps a rotation rigid in pixels.
        x_basis = torch.cat([cos, sin * (width / height)], 2)
        y_basis = torch.cat([(cos * shear - sin) * (height / width), sin * shear + cos], 2)
        if self.flip:
            x_basis = torch.where(horizontal_flip < 0, -x_basis, x_basis)
        if self.flip_vertical:
            y_basis = torch.where(vertical_flip < 0, -y_basis, y_basis)
        x, y = (
            torch.linspace(1 / size - 1, 1 - 1 / size, size, device=random_values.device)[:, None]
            for size in (width, height)
        )
        center_row = torch.addcmul(torch.cat([shift_x, shift_y], 2) * (2 * self.shift), x, x_basis)
        # An innermost size of 2W lets the largest op vectorize, and a size of 2 would not.
        tiled_y_basis = y_basis.repeat(1, 1, width)
        return torch.addcmul(center_row.view_as(tiled_y_basis), y, tiled_y_basis).view(
            -1, height, width, 2
        )


def _resample(grid: Tensor, images: Tensor, mode: str) -> Tensor:
    resampled = torch.nn.functional.grid_sample(images.float(), grid, mode, "border", False)
    return (resampled if images.is_floating_point() else resampled.round_()).to(images.dtype)
