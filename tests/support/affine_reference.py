"""What the kernels of group norm, layer norm and scale must return, in float64."""

from typing import NamedTuple

import torch

from .norm_reference import apply_activation, compute_preactivation_gradient
from .reference import Expected


class Forward(NamedTuple):
    output: Expected
    stats: tuple[Expected, ...]  # The mean and the inverse deviation, or empty.


def _broadcast(factor, default):
    return torch.tensor(default) if factor is None else factor[..., None, None]


def _average(problem, images):
    """Returns an (image, statistic) matrix."""
    if problem.op_name == "layer_norm":
        return images.mean(1).flatten(1)
    return images.reshape(problem.batch_size, problem.groups, -1).mean(-1)


def _expand(problem, matrix):
    """Broadcasts an (image, statistic) matrix against images."""
    if problem.op_name == "layer_norm":
        return matrix.view(-1, 1, *problem.input_size)
    return matrix.repeat_interleave(problem.channels // problem.groups, 1)[..., None, None]


def _compute_statistics(problem, x):
    mean = _average(problem, x)
    variance = _average(problem, (x - _expand(problem, mean)).square())
    inverse = (variance + problem.eps).rsqrt()
    # Each deviation is taken from a rounded mean.
    condition = 1 + mean.abs() * variance.sqrt() / (variance + problem.eps)
    pairs = (mean, _average(problem, x.abs())), (inverse, inverse * condition)
    return tuple(Expected(value, magnitude.nan_to_num(0, 0, 0)) for value, magnitude in pairs)


def _normalize(problem, x, stats):
    return x if stats is None else (x - _expand(problem, stats[0])) * _expand(problem, stats[1])


def compute_preactivation(problem, x, weight, bias, stats):
    """z without a residual."""
    return _normalize(problem, x, stats) * _broadcast(weight, 1) + _broadcast(bias, 0)


def forward(problem, x, weight, bias, residual):
    stats, magnitude = (), x.abs()
    if problem.has_statistics:
        stats = mean, inverse = _compute_statistics(problem, x)
        magnitude = (magnitude + _expand(problem, mean.magnitude)) * _expand(problem, inverse.value)
    z = compute_preactivation(problem, x, weight, bias, [row.value for row in stats] or None)
    magnitude = magnitude * _broadcast(weight, 1).abs() + _broadcast(bias, 0).abs()
    if residual is not None:
        z, magnitude = z + residual, magnitude + residual.abs()
    y = apply_activation(problem, z)
    return Forward(Expected(y, torch.maximum(magnitude, y.abs()).nan_to_num(0, 0, 0)), stats)


def backward(problem, grad, x, weight, activation_argument, stats):
    """One Expected, or None, per operand."""
    dz = compute_preactivation_gradient(problem, grad, activation_argument)
    x_hat = _normalize(problem, x, stats)

    def sum_to_operand(index, value, magnitude):
        spec = problem.operands[index]
        return spec and Expected(
            *(t.sum((2, 3)).sum_to_size(spec.shape) for t in (value, magnitude))
        )

    def average(images):
        return _expand(problem, _average(problem, images))

    dx, magnitude = dz.value * _broadcast(weight, 1), dz.magnitude * _broadcast(weight, 1).abs()
    if stats is not None:
        inverse, size = _expand(problem, stats[1]), x_hat.abs()
        dx = (dx - average(dx) - x_hat * average(dx * x_hat)) * inverse
        magnitude = (magnitude + average(magnitude) + size * average(magnitude * size)) * inverse
    dweight = sum_to_operand(1, dz.value * x_hat, dz.magnitude * x_hat.abs())
    return Expected(dx, magnitude), dweight, sum_to_operand(2, *dz), dz
