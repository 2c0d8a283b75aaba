"""Softmax cross-entropy."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from ...problems import LossProblem, Tensors
from .kernel import make_backward_kernels, make_forward_kernels, upcast_half


def scale_target(problem: LossProblem, target: Tensor, weight: Tensor | None) -> Tensor:
    """Returns each log-probability's coefficient in the negated loss, in at least float32."""
    one = upcast_half(torch.ones((), dtype=problem.dtype, device=problem.device))
    class_weight = one.expand(problem.classes) if weight is None else upcast_half(weight)
    if problem.soft_target:
        probabilities, scale = upcast_half(target), one
        divisor = scale * (problem.batch_size * problem.positions)
    else:
        is_valid = target != problem.ignore_index
        label = target * is_valid
        probabilities = one.new_zeros(problem.input.shape).scatter_(1, label.unsqueeze(1), 1)
        scale = is_valid.unsqueeze(1).to(one.dtype)
        divisor = (class_weight[label] * is_valid).sum()
    if problem.reduction == "mean":
        scale = torch.where(scale > 0, scale / divisor, 0)
    smoothed = probabilities * (1 - problem.smoothing) + problem.smoothing / problem.classes
    return smoothed * (class_weight if problem.positions == 1 else class_weight[:, None]) * scale


def compute_grad_logits(logits: Tensor, scaled_target: Tensor) -> Tensor:
    """Returns the logits' gradient for an incoming gradient of one, in at least float32."""
    return upcast_half(logits).softmax(1) * scaled_target.sum(1, keepdim=True) - scaled_target


def recover_log_softmax(grad_logits: Tensor, scaled_target: Tensor) -> Tensor:
    """Inverts `compute_grad_logits`. A row whose coefficients sum to 0 (zero Hessian) gives 0."""
    row_sums = scaled_target.sum(1, keepdim=True)
    return (
        torch.where(row_sums == 0, 1, (grad_logits + scaled_target) / row_sums).clamp(min=0).log()
    )


def compute_forward(
    problem: LossProblem, logits: Tensor, target: Tensor, weight: Tensor | None
) -> Tensors:
    loss = F.cross_entropy(
        upcast_half(logits),
        upcast_half(target),
        None if weight is None else upcast_half(weight),
        ignore_index=problem.ignore_index,
        reduction=problem.reduction,
        label_smoothing=problem.smoothing,
    )
    if not problem.training:
        return loss, None
    return loss, compute_grad_logits(logits, scale_target(problem, target, weight))


def compute_gradients(
    problem: LossProblem, output_mask: tuple[bool, ...], grad: Tensor, grad_logits: Tensor
) -> Tensors:
    factor = grad.unsqueeze(1) if problem.reduction == "none" else grad
    return (grad_logits * factor).to(problem.dtype), None, None


forward = functools.partial(make_forward_kernels, compute_forward)
backward = functools.partial(make_backward_kernels, compute_gradients)
