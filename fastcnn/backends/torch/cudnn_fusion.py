"""A convolution, its bias, a residual and a ReLU as one operation of cuDNN's graph API.

cuDNN selects an engine for each shape, and an engine's ReLU may turn NaN into 0. So `forward` does
not list this kernel: the autotuner alone does, and it validates the kernel for each problem.
"""

import torch
from torch import Tensor

from ... import torch_private
from ...problems import ConvBnInferenceProblem, ConvProblem, Problem, Tensors
from .. import Kernel, gpu
from .kernel import make_forward_kernels

KERNEL_NAME = "torch/cudnn-fused"
# With fewer input or output channels, the direct kernel fuses the same operations.
_MIN_CHANNELS = 32


def _compute_conv_relu(
    problem: ConvProblem,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
) -> Tensors:
    # Another alignment would select another engine than the one that was validated.
    x, weight = gpu.align_tensors(x, weight)
    geometry = problem.stride, problem.padding, problem.dilation, problem.groups
    if residual is None:
        bias = None if bias is None else gpu.align_tensors(bias)[0]
        return torch.cudnn_convolution_relu(x, weight, bias, *geometry), None
    (residual,) = gpu.align_tensors(residual)
    return torch.cudnn_convolution_add_relu(x, weight, residual, 1, bias, *geometry), None


def _compute_conv_bn_relu(
    problem: ConvBnInferenceProblem,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    residual: Tensor | None,
) -> Tensors:
    """Folds the norm at each call, by applying it to the weight's filters and to the bias."""
    zeros, options = torch.zeros_like(mean), (False, 0.0, problem.eps, False)
    filter_size = weight.numel() // problem.out_channels  # Filters are outermost in both layouts.
    filters = weight.as_strided((1, problem.out_channels, filter_size), (0, filter_size, 1))
    folded_filters = torch.batch_norm(filters, scale, None, zeros, variance, *options)
    folded_weight = folded_filters.contiguous().as_strided(weight.shape, weight.stride())
    bias_row = (zeros if bias is None else bias)[None]
    folded_bias = torch.batch_norm(bias_row, scale, shift, mean, variance, *options)[0]
    return _compute_conv_relu(problem, x, folded_weight, folded_bias, residual)


def list_fused_kernels(problem: Problem) -> list[Kernel]:
    if not (
        isinstance(problem, ConvProblem)
        and min(problem.in_channels, problem.out_channels) >= _MIN_CHANNELS
        and problem.groups == 1
        and torch_private.is_cudnn_enabled()
    ):
        return []
    if isinstance(problem, ConvBnInferenceProblem):
        has_relu = problem.activation == "relu"
        kernels = make_forward_kernels(_compute_conv_bn_relu, problem)
    else:
        has_relu = problem.epilogue == "relu"
        kernels = make_forward_kernels(_compute_conv_relu, problem)
    return [kernel._replace(name=KERNEL_NAME) for kernel in kernels if has_relu]
