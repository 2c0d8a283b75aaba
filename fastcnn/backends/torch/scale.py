"""A broadcast multiply and add, followed by a residual add and an activation."""

import functools
from typing import Any

from torch import Tensor

from ...problems import ScaleProblem, Tensors, TensorSpec
from .affine import apply_epilogue, compute_preactivation_gradient, select_gradients
from .kernel import make_backward_kernels, make_forward_kernels, upcast_half


def apply_factors(x: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
    z = x if scale is None else x * scale[..., None, None]
    return z if shift is None else z + shift[..., None, None]


def _sum_to_factor(images: Tensor, spec: TensorSpec | None) -> Tensor | None:
    return spec and images.sum((2, 3)).sum_to_size(spec.shape)


def compute_forward(
    problem: ScaleProblem,
    x: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    residual: Tensor | None,
) -> Tensors:
    z = apply_factors(x if problem.is_single_aten_call else upcast_half(x), scale, shift)
    return apply_epilogue(problem, z, residual), None


def compute_gradients(
    problem: ScaleProblem,
    output_mask: tuple[bool, ...],
    grad: Tensor,
    x: Any,
    scale: Tensor | None,
    shift: Tensor | None,
    y: Tensor | None,
    _stats: None,
) -> Tensors:
    if problem.is_single_aten_call:
        return select_gradients(problem, output_mask, (grad, None, None, grad))
    dz = compute_preactivation_gradient(
        problem, grad, y, lambda: apply_factors(upcast_half(x), scale, shift)
    )
    x_spec, scale_spec, shift_spec, _ = problem.select_gradient_specs(output_mask)
    dx = x_spec and apply_factors(dz, scale, None)
    dscale = scale_spec and _sum_to_factor(dz * x, scale_spec)
    return select_gradients(problem, output_mask, (dx, dscale, _sum_to_factor(dz, shift_spec), dz))


forward = functools.partial(make_forward_kernels, compute_forward)
backward = functools.partial(make_backward_kernels, compute_gradients)
