"""A tensor's metadata, and torch's rules for inferring a memory format from strides."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_CHANNELS_LAST_AXES = (1, 3, 2, 0)  # Innermost first.


def compute_strides(shape: Sequence[int], axes: Iterable[int]) -> tuple[int, ...]:
    """Returns dense strides that increase in the order of `axes`."""
    strides, stride = [0] * len(shape), 1
    for axis in axes:
        strides[axis] = stride
        stride = stride * shape[axis]
    return tuple(strides)


def compute_dense_strides(shape: Sequence[int], channels_last: bool) -> tuple[int, ...]:
    if len(shape) != 4:
        return compute_strides(shape, range(len(shape) - 1, -1, -1))
    _, channels, height, width = shape  # Unrolled, as each new input size takes hundreds of calls.
    if channels_last:
        return channels * width * height, 1, channels * width, channels
    return width * height * channels, width * height, width, 1


class TensorSpec(NamedTuple):
    """A problem's specs are dense. Kernels cannot assume that the data is 16-byte aligned."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def from_tensor(cls, tensor: Tensor) -> "TensorSpec":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_channels_last(self) -> bool:
        """Whether strides increase in the order C, W, H, N. Slicing a tensor preserves this."""
        shape, strides = self.shape, self.strides
        if len(shape) != 4 or strides[1] == 0:
            return False
        min_stride = strides[1]
        for axis in _CHANNELS_LAST_AXES:
            if shape[axis] == 0 or strides[axis] < min_stride:
                return False
            if axis == 0 and min_stride == strides[1]:
                return False  # The shape is (N, 1, 1, 1), which torch reads as NCHW.
            min_stride = strides[axis] * shape[axis]
        return True

    @property
    def has_plain_layout(self) -> bool:
        """Whether the tensor is dense in the memory format that torch infers for it."""
        return self.is_dense(self.is_channels_last)

    @property
    def is_layout_ambiguous(self) -> bool:
        """Whether NCHW and channels-last differ only in the strides of size-1 dimensions."""
        shape = self.shape
        return len(shape) == 4 and (shape[1] == 1 or (shape[2] == 1 and shape[3] == 1))

    def has_layout(self, strides: Sequence[int]) -> bool:
        """Whether `strides` address the same memory as this spec's do."""
        if strides == self.strides:
            return True
        for size, own, other in zip(self.shape, self.strides, strides, strict=True):
            if size != 1 and own != other:
                return False
        return True

    def is_dense(self, channels_last: bool) -> bool:
        """As `Tensor.is_contiguous` for that layout."""
        return self.has_layout(compute_dense_strides(self.shape, channels_last))

    def is_viewable_as(self, other: "TensorSpec") -> bool:
        """Whether `other` describes the same elements in the same memory."""
        if self.shape == other.shape:
            return self.dtype == other.dtype and self.has_layout(other.strides)
        return self.dtype == other.dtype and self.is_dense(False) and other.is_dense(False)

    def as_dense(self, channels_last: bool = False) -> "TensorSpec":
        strides = compute_dense_strides(self.shape, channels_last)
        return TensorSpec(self.shape, strides, self.dtype, self.device)

    def reshape(self, shape: tuple[int, ...]) -> "TensorSpec":
        """Returns a contiguous spec of that shape."""
        return TensorSpec(shape, compute_dense_strides(shape, False), self.dtype, self.device)

    def match_axis_order(self, other: "TensorSpec") -> "TensorSpec":
        """Returns this spec with its axes ordered as `other`'s, unless `other` is expanded."""
        if other.strides == self.strides or 0 in other.strides:
            return self
        axes = sorted(range(len(self.shape)), key=lambda axis: (other.strides[axis], -axis))
        return TensorSpec(self.shape, compute_strides(self.shape, axes), self.dtype, self.device)

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)

    def has_same_layout(self, tensor: Tensor) -> bool:
        """Whether `tensor` has this spec's strides, except in size-1 dimensions."""
        return self.has_layout(tensor.stride())

    def to_layout(self, tensor: Tensor) -> Tensor:
        """Returns `tensor` with exactly this spec's strides. Copies only if the layouts differ."""
        if tensor.stride() == self.strides:
            return tensor
        if self.has_same_layout(tensor):
            # Autograd forbids writing to a node's result that is a view.
            return tensor.as_strided(self.shape, self.strides).detach()
        return self.empty().copy_(tensor)
