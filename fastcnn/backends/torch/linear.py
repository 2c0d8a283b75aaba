"""A linear layer with its bias and ReLU."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from ...problems import LinearProblem, Tensors
from .kernel import make_backward_kernels, make_forward_kernels


def compute_forward(
    problem: LinearProblem, x: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensors:
    y = F.linear(x, weight, bias)
    return y.relu_() if problem.relu else y, None


def compute_gradients(
    problem: LinearProblem,
    output_mask: tuple[bool, ...],
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    relu_mask: Tensor | None,
) -> Tensors:
    needs_dx, needs_dweight, needs_dbias = output_mask
    if relu_mask is not None:
        grad = torch.ops.aten.threshold_backward(grad, relu_mask, 0)
    return (
        grad.mm(weight) if needs_dx else None,
        grad.t().mm(x) if needs_dweight else None,
        grad.sum(0) if needs_dbias else None,
    )


forward = functools.partial(make_forward_kernels, compute_forward)
backward = functools.partial(make_backward_kernels, compute_gradients)
