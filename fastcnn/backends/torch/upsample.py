"""Nearest-neighbour and bilinear resizing."""

import functools
from typing import Any

import torch
from torch import Tensor

from ...problems import Tensors, UpsampleProblem
from .kernel import make_backward_kernels, make_forward_kernels

aten = torch.ops.aten


def _list_options(problem: UpsampleProblem) -> tuple[Any, ...]:
    """Returns the ATen operator's arguments after the sizes."""
    factors = problem.height_scale_factor or None, problem.width_scale_factor or None
    return factors if problem.mode == "nearest" else (problem.align_corners, *factors)


def compute_forward(problem: UpsampleProblem, x: Tensor) -> Tensors:
    operator = getattr(aten, f"upsample_{problem.mode}2d").default
    return operator(x, problem.output_size, *_list_options(problem)), None


def compute_gradients(
    problem: UpsampleProblem, output_mask: tuple[bool, ...], grad: Tensor
) -> Tensors:
    operator = getattr(aten, f"upsample_{problem.mode}2d_backward").default
    return (operator(grad, problem.output_size, problem.input.shape, *_list_options(problem)),)


forward = functools.partial(make_forward_kernels, compute_forward)
backward = functools.partial(make_backward_kernels, compute_gradients)
