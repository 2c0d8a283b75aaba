"""One op's backward pass on tensors, for second derivatives, function transforms and tracers."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..problems import Problem, Tensors, TensorSpec
from .guards import is_transform_active
from .layout import has_strides, with_gradient_layout
from .op import Op


def _pin_gradient_layout(tensor: Tensor) -> Tensor:
    if tensor.dim() != 4 or not tensor.requires_grad:
        return tensor
    return with_gradient_layout(tensor, TensorSpec.from_tensor(tensor).is_channels_last)


def run_differentiable_backward(
    op: Op, problem: Problem, output_mask: tuple[bool, ...], grad: Tensor, saved: Sequence[Tensor]
) -> Tensors:
    """Runs the backward pass in torch's operators.

    Those choose layouts from all their arguments, some of which are intermediates in another
    layout than stock's. So second derivatives are converted too, where they leave the op.
    """
    pinned_grad = grad
    if torch.is_grad_enabled() and not is_transform_active():
        saved = [tensor if tensor is None else _pin_gradient_layout(tensor) for tensor in saved]
        if grad.dim() == 4 and grad.requires_grad:
            pinned_grad = with_gradient_layout(grad, problem.output.is_channels_last)
    gradients = op.compute_gradients(problem, output_mask, pinned_grad, *saved)
    return match_stock_strides(op, problem, grad, gradients)


def match_stock_strides(op: Op, problem: Problem, grad: Tensor, gradients: Tensors) -> Tensors:
    """Lays out the operands' gradients as stock torch does. An expanded one stays as it is."""
    if not has_strides(grad):
        return gradients
    specs = op.get_gradient_specs(problem, TensorSpec.from_tensor(grad))
    results = []
    for index, (gradient, spec) in enumerate(zip(gradients, specs, strict=True)):
        if gradient is not None and spec is not None and has_strides(gradient):
            if index == op.get_passthrough_index(problem):
                gradient = grad
            elif not (spec.has_same_layout(gradient) or 0 in gradient.stride()):
                gradient = gradient.new_empty_strided(spec.shape, spec.strides).copy_(gradient)
        results.append(gradient)
    return tuple(results)
