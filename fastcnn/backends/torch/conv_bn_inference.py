"""A convolution with an eval-mode batch norm, a residual and an activation."""

import functools

import torch.nn.functional as F
from torch import Tensor

from ...activations import apply_activation
from ...problems import ConvBnInferenceProblem, Tensors
from . import conv
from .kernel import make_forward_kernels
from .scale import apply_factors


def compute_forward(
    problem: ConvBnInferenceProblem,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *norm: Tensor | None,
) -> Tensors:
    mean, variance, scale, shift, residual = norm
    y, _ = conv.compute_forward(problem, x, weight, bias)
    assert y is not None
    if problem.has_statistics:
        y = F.batch_norm(y, mean, variance, scale, shift, eps=problem.eps)
    else:
        y = apply_factors(y, scale, shift)
    return apply_activation(
        y if residual is None else y + residual, problem.activation, problem.negative_slope
    ), None


forward = functools.partial(make_forward_kernels, compute_forward)
