"""Convolution and its epilogues."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from ...problems import BLOCKED, ConvProblem, ConvTransposeProblem, Pair, Tensors
from .. import gpu
from .kernel import make_backward_kernels, make_forward_kernels

# Without the Python frame of the operator's `__call__`.
_convolution_backward = torch.ops.aten.convolution_backward.default.op
_threshold_backward = torch.ops.aten.threshold_backward.default.op


def triggers_onednn_crash(x: Tensor, weight: Tensor, stride: Pair, padding: Pair) -> bool:
    """oneDNN can segfault in the channels-last backward pass of a strided 1x1 convolution,
    which is also the forward pass of a transposed one."""
    is_pointwise = weight.shape[2] == weight.shape[3] == 1
    return x.device.type == "cpu" and is_pointwise and stride != (1, 1) and padding == (0, 0)


def avoid_onednn_crash(
    x: Tensor, weight: Tensor, stride: Pair, padding: Pair
) -> tuple[Tensor, Tensor]:
    if not triggers_onednn_crash(x, weight, stride, padding):
        return x, weight
    nchw = torch.contiguous_format
    return x.clone(memory_format=nchw), weight.clone(memory_format=nchw)


def _make_window_indices(like: Tensor) -> Tensor:
    """The indices within a 2x2 window, to broadcast over (..., rows, 2, columns, 2)."""
    return torch.arange(4, dtype=torch.uint8, device=like.device).view(2, 1, 2)


def compute_forward(
    problem: ConvProblem, x: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensors:
    y = F.conv2d(x, weight, bias, problem.stride, problem.padding, problem.dilation, problem.groups)
    if problem.epilogue != "none":
        y = y.relu_()
    if problem.epilogue in ("none", "relu"):
        return y, None
    if problem.epilogue == "max":
        pooled, index = F.max_pool2d(y, 2, return_indices=True)
        if not problem.training:
            return pooled, None
        width = y.shape[3]
        argmax = index // width % 2 * 2 + index % width % 2
        return pooled, argmax.masked_fill_(pooled <= 0, BLOCKED)
    pooled = F.avg_pool2d(y, 2, divisor_override=1 if problem.epilogue == "sum" else None)
    if not problem.training:
        return pooled, None
    rows, columns = pooled.shape[2:]
    is_active = ~(y[:, :, : 2 * rows, : 2 * columns] <= 0)
    windows = is_active.unflatten(3, (columns, 2)).unflatten(2, (rows, 2)).to(torch.uint8)
    return pooled, (windows << _make_window_indices(y)).sum((3, 5))


def _backpropagate_pool(problem: ConvProblem, grad: Tensor, relu_mask: Tensor) -> Tensor:
    """Returns the gradient of the convolution's output, before the ReLU and the pool."""
    mask, positions = relu_mask[:, :, :, None, :, None], _make_window_indices(relu_mask)
    is_active = mask == positions if problem.epilogue == "max" else (mask >> positions & 1).bool()
    if problem.epilogue == "avg":
        grad = grad / 4
    batch_size, out_channels, rows, columns = grad.shape
    windows = torch.where(is_active, grad.unsqueeze(3).unsqueeze(5), 0)
    height, width = problem.conv_size
    return F.pad(
        windows.reshape(batch_size, out_channels, 2 * rows, 2 * columns),
        (0, width % 2, 0, height % 2),
    )


def compute_gradients(
    problem: ConvProblem | ConvTransposeProblem,
    output_mask: tuple[bool, ...],
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    relu_mask: Tensor | None = None,
) -> Tensors:
    """On a GPU it makes no Python call, except for a pool or a tensor at a storage offset."""
    if isinstance(problem, ConvTransposeProblem):
        transposition = True, problem.output_padding
    else:
        transposition = False, (0, 0)
        if relu_mask is not None and problem.epilogue == "relu":
            grad = _threshold_backward(grad, relu_mask, 0)
        elif relu_mask is not None:
            grad = _backpropagate_pool(problem, grad, relu_mask)
    if x.is_cpu:
        x, weight = avoid_onednn_crash(x, weight, problem.stride, problem.padding)
    elif x.is_cuda and (grad.storage_offset() or x.storage_offset() or weight.storage_offset()):
        grad, x, weight = gpu.align_tensors(grad, x, weight)
    geometry = problem.stride, problem.padding, problem.dilation, *transposition, problem.groups
    dx, dweight, dbias = _convolution_backward(
        grad, x, weight, [problem.out_channels], *geometry, output_mask
    )
    needs_dx, needs_dweight, needs_dbias = output_mask
    return (
        dx if needs_dx else None,
        dweight if needs_dweight else None,
        dbias if needs_dbias else None,
    )


forward = functools.partial(make_forward_kernels, compute_forward)
backward = functools.partial(make_backward_kernels, compute_gradients)
