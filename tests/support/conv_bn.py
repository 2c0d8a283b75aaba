"""Checks a backend's kernels for a conv with a folded batch norm, against float64."""

import itertools

import torch
import torch.nn.functional as F

from fastcnn import backends, ops
from fastcnn.problems import ACTIVATIONS, ConvBnInferenceProblem

from . import cases, memory
from .norm_reference import apply_activation

_CONVS = [problem for problem in cases.CONV if not problem.has_pool and problem.groups == 1]
CASES = [
    ConvBnInferenceProblem(
        **vars(conv) | {"epilogue": "none", "training": False},
        has_scale=i % 3 > 0,
        has_shift=i % 4 > 0,
        has_residual=i % 2 == 0,
        activation=activation,
        negative_slope=0.2,
    )
    for i, (conv, activation) in enumerate(zip(_CONVS, itertools.cycle(ACTIVATIONS)))
]


def _compute_reference(problem, x, weight, bias, mean, variance, scale, shift, residual):
    z = F.conv2d(x, weight, bias, problem.stride, problem.padding, problem.dilation)
    z = F.batch_norm(z, mean, variance, scale, shift, eps=problem.eps)
    z = z if residual is None else z + residual
    return apply_activation(problem, z)


def check_conv_bn_inference(backend, problem):
    values = [spec and torch.randint(-2, 3, spec.shape).double() for spec in problem.operands]
    values[4] = values[4].abs() + 1
    expected = _compute_reference(problem, *values)
    operands = [memory.copy_to_spec(*pair) for pair in zip(values, problem.operands, strict=True)]
    kernels = backends.list_kernels(backend, problem)
    assert kernels
    rounding = max(torch.finfo(problem.dtype).eps, 1e-6)
    for kernel in kernels:
        with memory.poison_allocations() as assert_guards_intact:
            y, _ = kernel.run(*operands)
            assert_guards_intact()
        memory.assert_matches_spec("the output", y, problem.output)
        torch.testing.assert_close(y.cpu().double(), expected, rtol=rounding, atol=1e-5)


def run_conv_bn(x, weight, bias, geometry, norm, residual=None, activation="none", **options):
    """`geometry` is the stride, padding, dilation and groups, and `norm` is the running
    mean and variance, weight, bias and eps. With a `momentum`, the norm is in training mode."""
    names = [
        "stride",
        "padding",
        "dilation",
        "groups",
        "running_mean",
        "running_var",
        "scale",
        "shift",
        "eps",
    ]
    options = {"training": "momentum" in options, "momentum": 0.0, "negative_slope": 0.2} | options
    op = ops.conv_bn_training if options["training"] else ops.conv_bn_inference
    options |= dict(zip(names, (*geometry, *norm), strict=True))
    return op(x=x, weight=weight, bias=bias, residual=residual, activation=activation, **options)
