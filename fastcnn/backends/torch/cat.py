"""Concatenation along the channels."""

import functools
from typing import Any

import torch
from torch import Tensor

from ...problems import CatProblem, Tensors
from .kernel import make_backward_kernels, make_forward_kernels


def compute_forward(problem: CatProblem, *inputs: Tensor) -> Tensors:
    return torch.cat(inputs, 1), None


def compute_gradients(
    problem: CatProblem, output_mask: tuple[bool, ...], grad: Tensor, *saved: Any
) -> Tensors:
    pairs = zip(grad.split_with_sizes(problem.channel_counts, 1), output_mask, strict=True)
    return tuple(gradient if is_required else None for gradient, is_required in pairs)


forward = functools.partial(make_forward_kernels, compute_forward)
backward = functools.partial(make_backward_kernels, compute_gradients)
