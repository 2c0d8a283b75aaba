"""Separates a tensor's value from its autograd history.

A fused backward pass may read tensors that stock torch does not save, and that a caller may
therefore overwrite. It takes their values from a copy, and their history from these functions.
"""

import torch
from torch import Tensor


def make_snapshot(tensor: Tensor) -> Tensor:
    """Returns a copy with the tensor's history, even inside `autograd.Function.forward`."""
    with torch.enable_grad():
        return tensor.clone()


def retain_history(tensor: Tensor) -> Tensor:
    """Returns an alias whose history later in-place ops do not change. Its value is not kept."""
    if tensor.is_leaf:
        return tensor
    with torch.enable_grad():
        return torch.unsafe_chunk(tensor, 1)[0]


def attach_history(value: Tensor, source: Tensor) -> Tensor:
    """Returns a copy of `value` whose gradient goes to `source`, whatever `source` now holds."""
    result = source.to(value.dtype, copy=True)
    result.detach().copy_(value.detach())
    return result
