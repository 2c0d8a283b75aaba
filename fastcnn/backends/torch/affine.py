"""The residual add and the activation that end each affine op, and their gradients."""

from collections.abc import Callable

from torch import Tensor

from ...activations import (
    apply_activation,
    compute_activation_gradient,
    compute_gradient_from_output,
)
from ...problems import Tensors
from ...problems.affine import AffineProblem
from .kernel import upcast_half


def apply_epilogue(problem: AffineProblem, z: Tensor, residual: Tensor | None) -> Tensor:
    z = z if residual is None else z + residual
    return apply_activation(z, problem.activation, problem.negative_slope)


def compute_preactivation_gradient(
    problem: AffineProblem, grad: Tensor, y: Tensor | None, compute_z: Callable[[], Tensor]
) -> Tensor:
    grad, activation = upcast_half(grad), problem.activation
    if y is not None:
        return compute_gradient_from_output(grad, upcast_half(y), activation)
    if activation == "none":
        return grad
    return compute_activation_gradient(grad, compute_z(), activation, problem.negative_slope)


def select_gradients(
    problem: AffineProblem, output_mask: tuple[bool, ...], gradients: Tensors
) -> Tensors:
    """Returns the required gradients in their operands' dtypes, and None for the others."""
    return tuple(
        t.to(spec.dtype) if is_required and spec and t is not None else None
        for t, spec, is_required in zip(gradients, problem.operands, output_mask, strict=True)
    )
