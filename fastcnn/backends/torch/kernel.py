"""Turns plain torch functions into kernels whose results have the problem's strides."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...problems import BackwardConfig, Problem, Tensors, TensorSpec
from .. import Kernel


def upcast_half(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def _make_kernel(compute: Callable[..., Tensors], specs: Sequence[TensorSpec | None]) -> Kernel:
    def run(*arguments: Any) -> Tensors:
        results = list(compute(*arguments))
        for index, (result, spec) in enumerate(zip(results, specs, strict=True)):
            if spec is None:
                results[index] = None
            elif result is not None and (result.dtype, result.stride()) != (
                spec.dtype,
                spec.strides,
            ):
                results[index] = spec.to_layout(result.to(spec.dtype))
        return tuple(results)

    return Kernel("torch/aten", run, exact=False)


def make_forward_kernels(compute: Callable[..., Tensors], problem: Problem) -> list[Kernel]:
    return [_make_kernel(functools.partial(compute, problem), (problem.output, problem.saved))]


def make_backward_kernels(
    gradients: Callable[..., Tensors], problem: Problem, config: BackwardConfig
) -> list[Kernel]:
    compute = functools.partial(gradients, problem, config.output_mask)
    return [_make_kernel(compute, problem.operands)]
