"""Group norm and layer norm, followed by a residual add and an activation."""

import functools

import torch
from torch import Tensor

from ... import torch_private
from ...problems import GroupNormProblem, Tensors
from ...problems.group_norm import ImageNormProblem
from .affine import apply_epilogue, compute_preactivation_gradient, select_gradients
from .kernel import make_backward_kernels, make_forward_kernels, upcast_half


def _split_sets(problem: ImageNormProblem, images: Tensor) -> Tensor:
    """Reshapes to (images, statistics per image, values per statistic)."""
    if not isinstance(problem, GroupNormProblem):
        images = images.permute(0, 2, 3, 1)
    return images.reshape(problem.batch_size, problem.statistics_per_image, problem.reduction_size)


def _join_sets(problem: ImageNormProblem, sets: Tensor) -> Tensor:
    if isinstance(problem, GroupNormProblem):
        return sets.reshape(problem.input.shape)
    return sets.transpose(1, 2).reshape(problem.input.shape)


def _compute_stats(problem: ImageNormProblem, sets: Tensor) -> Tensor:
    variance, mean = torch.var_mean(sets, -1, correction=0)
    return torch.stack((mean, (variance + problem.eps).rsqrt()))


def _normalize(sets: Tensor, stats: Tensor) -> Tensor:
    mean, invstd = stats.unsqueeze(-1)
    return (sets - mean) * invstd


def _apply_affine(x_hat: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    z = x_hat if weight is None else x_hat * weight[:, None, None]
    return z if bias is None else z + bias[:, None, None]


def compute_forward(
    problem: ImageNormProblem,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
) -> Tensors:
    sets = _split_sets(problem, upcast_half(x))
    stats = _compute_stats(problem, sets)
    z = _apply_affine(_join_sets(problem, _normalize(sets, stats)), weight, bias)
    return apply_epilogue(problem, z, residual), stats


def compute_gradients(
    problem: ImageNormProblem,
    output_mask: tuple[bool, ...],
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    y: Tensor | None,
    stats: Tensor,
) -> Tensors:
    sets = _split_sets(problem, upcast_half(x))
    if torch.is_grad_enabled() or torch_private.is_forward_ad_active():
        stats = _compute_stats(problem, sets)  # Double backward differentiates them.
    normalized = _normalize(sets, stats)
    x_hat = _join_sets(problem, normalized)
    dz = compute_preactivation_gradient(
        problem, grad, y, lambda: _apply_affine(x_hat, weight, bias)
    )
    weighted = _split_sets(problem, _apply_affine(dz, weight, None))
    projection = normalized * (weighted * normalized).mean(-1, keepdim=True)
    dx = (weighted - weighted.mean(-1, keepdim=True) - projection) * stats[1].unsqueeze(-1)
    gradients = _join_sets(problem, dx), (dz * x_hat).sum((0, 2, 3)), dz.sum((0, 2, 3)), dz
    return select_gradients(problem, output_mask, gradients)


forward = functools.partial(make_forward_kernels, compute_forward)
backward = functools.partial(make_backward_kernels, compute_gradients)
