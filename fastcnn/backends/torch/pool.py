"""Max and average pooling."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...problems import BLOCKED, PoolProblem, Tensors
from .kernel import make_backward_kernels, make_forward_kernels


def needs_nchw(x: Tensor, padding: Any) -> bool:
    """On CUDA, ATen's channels-last `avg_pool2d` backward kernel ignores the padding."""
    return x.is_cuda and padding not in (0, (0, 0), [0, 0])


def _get_avg_pool_options(problem: PoolProblem) -> tuple[Any, ...]:
    window = problem.kernel_size, problem.stride, problem.padding
    return *window, problem.ceil_mode, problem.count_include_pad, problem.divisor


def _compute_window_origins(problem: PoolProblem) -> tuple[Tensor, Tensor]:
    """The first row and column of each window, to broadcast over the output."""
    top, left = (
        torch.arange(problem.output_size[i], device=problem.device) * problem.stride[i]
        - problem.padding[i]
        for i in (0, 1)
    )
    return top[:, None], left


def compute_forward(problem: PoolProblem, x: Tensor) -> Tensors:
    if problem.kind == "avg":
        return F.avg_pool2d(x, *_get_avg_pool_options(problem)), None
    window = (
        problem.kernel_size,
        problem.stride,
        problem.padding,
        problem.dilation,
        problem.ceil_mode,
    )
    y, index = F.max_pool2d(x, *window, return_indices=True)
    if problem.relu:
        y = y.relu_()
    if not problem.training:
        return y, None
    top, left = _compute_window_origins(problem)
    row = (index // problem.input_size[1] - top) // problem.dilation[0]
    column = (index % problem.input_size[1] - left) // problem.dilation[1]
    mask = row * problem.kernel_size[1] + column
    if problem.dilation != (1, 1):
        only_padding = F.max_pool2d(x.new_ones(1, *problem.input_size), *window) < 0
        mask.masked_fill_(only_padding, BLOCKED)
    return y, mask.masked_fill_(y <= 0, BLOCKED) if problem.relu else mask


def compute_gradients(
    problem: PoolProblem, output_mask: tuple[bool, ...], grad: Tensor, mask: Tensor | None
) -> Tensors:
    if mask is None:
        placeholder = problem.input.empty()
        if needs_nchw(placeholder, problem.padding):
            placeholder = problem.make_spec(*problem.input.shape).empty()
        return (
            torch.ops.aten.avg_pool2d_backward(grad, placeholder, *_get_avg_pool_options(problem)),
        )
    height, width = problem.input_size
    top, left = _compute_window_origins(problem)
    argmax, is_blocked = mask.long(), mask == BLOCKED
    row = top + argmax // problem.kernel_size[1] * problem.dilation[0]
    column = left + argmax % problem.kernel_size[1] * problem.dilation[1]
    index = (row * width + column).masked_fill_(is_blocked, 0).flatten(2)
    planes = grad.new_zeros(problem.batch_size, problem.channels, height * width)
    planes = planes.scatter_add(2, index, grad.masked_fill(is_blocked, 0).reshape(index.shape))
    return (planes.reshape(problem.input.shape),)


forward = functools.partial(make_forward_kernels, compute_forward)
backward = functools.partial(make_backward_kernels, compute_gradients)
