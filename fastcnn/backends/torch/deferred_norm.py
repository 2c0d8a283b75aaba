"""The differentiable gradients of a conv and batch norm with a deferred input or output."""

import torch
from torch import Tensor

from ...activations import apply_activation
from ...problems import DeferredNormProblem, NormProblem, Tensors
from ...problems.deferred_norm import COEFFICIENT_ROW_COUNT
from . import conv, conv_bn_training
from .affine import compute_preactivation_gradient


def _split_rows(deferred: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    mean, scale, bias = deferred[-COEFFICIENT_ROW_COUNT:].unbind()
    return deferred[:-COEFFICIENT_ROW_COUNT], mean, scale, bias


def _to_images(norm: NormProblem, rows: Tensor) -> Tensor:
    return rows.reshape(norm.batch_size, *norm.input_size, norm.channels).permute(0, 3, 1, 2)


def _compute_input(norm: NormProblem, deferred: Tensor) -> Tensor:
    z, mean, scale, bias = _split_rows(deferred)
    preactivation = torch.addcmul(bias, z - mean, scale)
    return _to_images(norm, apply_activation(preactivation, norm.activation, norm.negative_slope))


def _backpropagate_input(norm: NormProblem, deferred: Tensor, grad: Tensor) -> Tensor:
    z, mean, scale, bias = _split_rows(deferred)
    rows, deviation = grad.permute(0, 2, 3, 1).reshape(z.shape), z - mean
    rows = compute_preactivation_gradient(
        norm, rows, None, lambda: torch.addcmul(bias, deviation, scale)
    )
    total = rows.sum(0)
    coefficients = torch.stack((-total * scale, (rows * deviation).sum(0), total))
    return torch.cat((rows * scale, coefficients))


def _backpropagate_output(
    norm: NormProblem, deferred: Tensor, grad: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of the norm's input, weight and bias."""
    z, mean, scale, _ = _split_rows(deferred)
    grad_z, grad_mean, grad_scale, grad_bias = _split_rows(grad)
    deviation = z - mean
    invstd = (deviation.square().mean(0) + norm.eps).rsqrt()
    grad_weight = grad_scale * invstd
    through_statistics = grad_mean - deviation * (grad_weight * invstd * scale)
    return _to_images(norm, grad_z + through_statistics / len(z)), grad_weight, grad_bias.clone()


def compute_gradients(
    problem: DeferredNormProblem,
    output_mask: tuple[bool, ...],
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    conv_output: Tensor,
    *saved_tensors: Tensor | None,
) -> Tensors:
    plain, input_norm = problem.plain, problem.input_norm
    images = _compute_input(input_norm, x) if input_norm else x
    if problem.output_deferred:
        grad, *norm_gradients = _backpropagate_output(plain.norm, conv_output, grad)
        conv_gradients = conv.compute_gradients(plain.conv, output_mask[:3], grad, images, weight)
        gradients = zip(
            (*conv_gradients, *norm_gradients, None, None, None), output_mask, strict=True
        )
        dx, *others = (gradient if is_required else None for gradient, is_required in gradients)
    else:
        dx, *others = conv_bn_training.compute_gradients(
            plain, output_mask, grad, images, weight, conv_output, *saved_tensors
        )
    if input_norm and dx is not None:
        dx = _backpropagate_input(input_norm, x, dx)
    return dx, *others
