"""What the batch-norm kernels must return, from stock torch on the CPU in float64."""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from .reference import Expected

_REDUCED_DIMS = (0, 2, 3)
# Where an activation's derivative jumps.
_BREAKPOINTS = {"relu": (0,), "relu6": (0, 6), "leaky_relu": (0,)}
_BREAKPOINTS |= {"hardswish": (-3, 3), "hardsigmoid": (-3, 3)}


class Forward(NamedTuple):
    output: Expected
    stats: tuple[Expected, ...]  # The mean, inverse deviation and variance, or empty.
    running: tuple[Expected, ...]  # After the update, if there is one.


def _make_expected(value, magnitude):
    return Expected(value, magnitude.nan_to_num(0, 0, 0))


def _broadcast_channels(vector, default=None):
    return torch.tensor(default) if vector is None else vector[:, None, None]


def apply_activation(problem, z):
    if problem.activation == "leaky_relu":
        return F.leaky_relu(z, problem.negative_slope)
    if problem.activation == "gelu_tanh":
        return F.gelu(z, approximate="tanh")
    return z if problem.activation == "none" else getattr(F, problem.activation)(z)


def _compute_statistics(problem, x, mean, variance):
    if problem.statistics == "running":
        magnitude, variance_magnitude = mean.abs(), variance
    else:
        variance, mean = torch.var_mean(x, _REDUCED_DIMS, correction=0)
        # Each deviation is taken from a rounded mean.
        magnitude, variance_magnitude = (
            x.abs().mean(_REDUCED_DIMS),
            variance + mean.abs() * variance.sqrt(),
        )
    inverse = (variance + problem.eps).rsqrt()
    return (
        _make_expected(mean, magnitude),
        _make_expected(
            inverse, inverse * (variance_magnitude + problem.eps) / (variance + problem.eps)
        ),
        _make_expected(variance, variance_magnitude),
    )


def _update_running_statistic(problem, old, new, factor):
    old_factor, new_factor = 1 - problem.momentum, problem.momentum * factor
    return Expected(
        old_factor * old + new_factor * new.value,
        old_factor * old.abs() + new_factor * new.magnitude,
    )


def forward(problem, x, weight, bias, residual, running_mean, running_var):
    z, magnitude, stats, running = x, x.abs(), (), ()
    if problem.statistics != "none":
        stats = mean, inverse, variance = _compute_statistics(problem, x, running_mean, running_var)
        scale, shift = (
            _broadcast_channels(inverse.value) * _broadcast_channels(weight, 1),
            _broadcast_channels(bias, 0),
        )
        z = (x - _broadcast_channels(mean.value)) * scale + shift
        magnitude = (magnitude + _broadcast_channels(mean.magnitude)) * scale.abs() + shift.abs()
        if problem.mutated_indices:
            running = (
                _update_running_statistic(problem, running_mean, mean, 1),
                _update_running_statistic(
                    problem,
                    running_var,
                    variance,
                    problem.reduction_size / (problem.reduction_size - 1),
                ),
            )
    if residual is not None:
        z, magnitude = z + residual, magnitude + residual.abs()
    y = apply_activation(problem, z)
    if problem.activation in ("sigmoid", "hardsigmoid"):  # They are not zero at zero.
        magnitude = magnitude + y
    return Forward(_make_expected(y, magnitude), stats, running)


def compute_preactivation(x, weight, bias, stats):
    """z without a residual, from the same `stats` that the kernel receives."""
    if stats is None:
        return x
    scale = _broadcast_channels(stats[1]) * _broadcast_channels(weight, 1)
    return (x - _broadcast_channels(stats[0])) * scale + _broadcast_channels(bias, 0)


def is_near_breakpoint(problem, z):
    """Where rounding could move z across a breakpoint. A z exactly on one was not rounded."""
    near = torch.zeros_like(z, dtype=torch.bool)
    for point in _BREAKPOINTS.get(problem.activation, ()):
        near |= (z != point) & ((z - point).abs() < 1e-4)
    return near


def is_gradient_masked(problem, z):
    """Where the activation zeroes the gradient, even an infinite one."""
    lower = {"relu": 0, "relu6": 0, "hardswish": -3, "hardsigmoid": -3}
    upper = {"relu6": 6, "hardsigmoid": 3}
    name = problem.activation
    return (z <= lower.get(name, -torch.inf)) | (z >= upper.get(name, torch.nan))


def compute_preactivation_gradient(problem, grad, z):
    """With `uses_output_as_mask`, `z` is the activation's output."""
    if problem.uses_output_as_mask and problem.activation != "relu":
        dz = grad * {"sigmoid": z * (1 - z), "tanh": 1 - z * z}[problem.activation]
    else:
        leaf = z.clone().requires_grad_()
        (dz,) = torch.autograd.grad(apply_activation(problem, leaf), leaf, grad)
    return Expected(dz, grad.abs().masked_fill(is_gradient_masked(problem, z), 0))


def backward(problem, grad, x, weight, z, stats):
    """One Expected, or None, per differentiable operand."""
    dresidual = dz, magnitude = compute_preactivation_gradient(problem, grad, z)
    if stats is None:
        return dresidual, None, None, dresidual
    normalized = compute_preactivation(x, None, None, stats)
    dbias = Expected(*(t.sum(_REDUCED_DIMS) for t in dresidual))
    dweight = Expected(
        (dz * normalized).sum(_REDUCED_DIMS), (magnitude * normalized.abs()).sum(_REDUCED_DIMS)
    )
    if problem.statistics == "batch":
        dz = (
            dz
            - (_broadcast_channels(dbias.value) + normalized * _broadcast_channels(dweight.value))
            / problem.reduction_size
        )
        magnitude = (
            magnitude
            + (
                _broadcast_channels(dbias.magnitude)
                + normalized.abs() * _broadcast_channels(dweight.magnitude)
            )
            / problem.reduction_size
        )
    scale = _broadcast_channels(stats[1]) * _broadcast_channels(weight, 1)
    return Expected(dz * scale, magnitude * scale.abs()), dweight, dbias, dresidual
