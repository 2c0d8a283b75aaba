"""Transposed convolution."""

import functools

import torch.nn.functional as F
from torch import Tensor

from ...problems import ConvTransposeProblem, Tensors
from .conv import avoid_onednn_crash, compute_gradients
from .kernel import make_backward_kernels, make_forward_kernels


def compute_forward(
    problem: ConvTransposeProblem, x: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensors:
    if x.is_cpu:
        x, weight = avoid_onednn_crash(x, weight, problem.stride, problem.padding)
    geometry = problem.stride, problem.padding, problem.output_padding
    return F.conv_transpose2d(x, weight, bias, *geometry, problem.groups, problem.dilation), None


forward = functools.partial(make_forward_kernels, compute_forward)
backward = functools.partial(make_backward_kernels, compute_gradients)
