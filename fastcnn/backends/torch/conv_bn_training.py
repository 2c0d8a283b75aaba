"""The differentiable gradients of a convolution with a training-mode batch norm."""

from torch import Tensor

from ...problems import ConvBnTrainingProblem, Tensors
from . import conv, norm


def compute_gradients(
    problem: ConvBnTrainingProblem,
    output_mask: tuple[bool, ...],
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    conv_output: Tensor,
    *saved_tensors: Tensor | None,
) -> Tensors:
    # The saved output has no autograd history. Attach that of a recomputation, but keep the saved
    # values, because they determine the activation mask.
    operands = conv.avoid_onednn_crash(x, weight, problem.conv.stride, problem.conv.padding)
    recomputed, _ = conv.compute_forward(problem.conv, *operands, None)  # The norm cancels a bias.
    assert recomputed is not None
    conv_output = conv_output + (recomputed - recomputed.detach())
    needs_dx, needs_dweight, needs_dbias, *norm_mask = output_mask
    grad_conv_output, *others = norm.compute_gradients(
        problem.norm, (True, *norm_mask), grad, conv_output, *saved_tensors
    )
    assert grad_conv_output is not None
    conv_mask = needs_dx, needs_dweight, needs_dbias
    return *conv.compute_gradients(
        problem.conv, conv_mask, grad_conv_output, x, weight, None
    ), *others
