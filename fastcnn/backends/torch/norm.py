"""Batch norm, followed by a residual add and an activation."""

import functools
from typing import cast

import torch
from torch import Tensor

from ... import torch_private
from ...problems import NormProblem, Tensors
from .affine import apply_epilogue, compute_preactivation_gradient, select_gradients
from .kernel import make_backward_kernels, make_forward_kernels, upcast_half

_REDUCTION_DIMS = (0, 2, 3)
_MEAN, _INVSTD, _VARIANCE = range(3)  # The rows of `stats`.


def _stack_stats(problem: NormProblem, mean: Tensor, variance: Tensor) -> Tensor:
    return torch.stack((mean, (variance + problem.eps).rsqrt(), variance))


def _compute_batch_stats(problem: NormProblem, x: Tensor) -> Tensor:
    variance, mean = torch.var_mean(x, _REDUCTION_DIMS, correction=0)
    return _stack_stats(problem, mean, variance)


def _compute_scale(stats: Tensor, weight: Tensor | None) -> Tensor:
    return (stats[_INVSTD] if weight is None else stats[_INVSTD] * weight)[:, None, None]


def _normalize(
    x: Tensor, stats: Tensor | None, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    if stats is None:
        return x
    z = (x - stats[_MEAN, :, None, None]) * _compute_scale(stats, weight)
    return z if bias is None else z + bias[:, None, None]


def update_running_stat(running: Tensor, new: Tensor, momentum: float) -> None:
    """Updates an exponential moving average in place."""
    running.copy_(upcast_half(running) * (1 - momentum) + new * momentum)


def apply_bessel_correction(variance: Tensor, count: int) -> Tensor:
    return variance * count / (count - 1)


def compute_forward(
    problem: NormProblem,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
) -> Tensors:
    x = upcast_half(x)
    stats = _compute_batch_stats(problem, x) if problem.statistics == "batch" else None
    if running_mean is not None and running_var is not None:
        if stats is None:
            stats = _stack_stats(problem, upcast_half(running_mean), upcast_half(running_var))
        else:  # `.data`, because ATen's update does not increment the version counters.
            update_running_stat(running_mean.data, stats[_MEAN], problem.momentum)
            update_running_stat(
                running_var.data,
                apply_bessel_correction(stats[_VARIANCE], problem.reduction_size),
                problem.momentum,
            )
    return apply_epilogue(problem, _normalize(x, stats, weight, bias), residual), stats


def compute_gradients(
    problem: NormProblem,
    output_mask: tuple[bool, ...],
    grad: Tensor,
    x: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    y: Tensor | None,
    stats: Tensor | None,
) -> Tensors:
    uses_batch_stats = problem.statistics == "batch"
    if x is not None:
        x = upcast_half(x)
        if uses_batch_stats and (torch.is_grad_enabled() or torch_private.is_forward_ad_active()):
            stats = _compute_batch_stats(problem, x)  # Double backward differentiates them.
    dx = dz = compute_preactivation_gradient(
        problem, grad, y, lambda: _normalize(cast(Tensor, x), stats, weight, bias)
    )
    dweight = dbias = None
    if x is not None and stats is not None:
        x_hat = _normalize(x, stats, None, None)
        dweight, dbias = (dz * x_hat).sum(_REDUCTION_DIMS), dz.sum(_REDUCTION_DIMS)
        if uses_batch_stats:
            dx = (
                dz
                - (dbias[:, None, None] + x_hat * dweight[:, None, None]) / problem.reduction_size
            )
        dx = dx * _compute_scale(stats, weight)
    return select_gradients(problem, output_mask, (dx, dweight, dbias, dz, None, None))


forward = functools.partial(make_forward_kernels, compute_forward)
backward = functools.partial(make_backward_kernels, compute_gradients)
