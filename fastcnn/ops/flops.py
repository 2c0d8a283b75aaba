"""FLOP formulas for the `torch.ops.fastcnn` operators in compiled and exported programs.

Each formula passes the equivalent ATen call to torch's own formula, so the counts are equal. Tensor
arguments arrive as shapes. As in torch, pools, norms and activations count as zero.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from ..import_hooks import call_after_import
from ..problems import ConvProblem, ConvTransposeProblem, Problem

Shape = Sequence[int]


def _count_aten_flops(name: str, *arguments: Any, output: Any = None) -> int:
    from torch.utils.flop_counter import flop_registry

    return flop_registry[getattr(torch.ops.aten, name)](*arguments, out_val=output)


def _build_problem[SomeProblem: Problem](
    problem_type: type[SomeProblem], values: Sequence[Any]
) -> SomeProblem:
    """A backward operator's trailing arguments are the problem's fields, in order."""
    names = (field.name for field in dataclasses.fields(problem_type))
    return problem_type(**dict(zip(names, values, strict=True)))


def _get_conv_output_shape(
    x: Shape, weight: Shape, stride: Shape, padding: Shape, dilation: Shape
) -> Shape:
    """The shape before any fused pool."""
    axes = zip(x[2:], weight[2:], stride, padding, dilation, strict=True)
    sizes = [(size + 2 * p - d * (k - 1) - 1) // s + 1 for size, k, s, p, d in axes]
    return x[0], weight[0], *sizes


def _count_conv_flops(x: Shape, weight: Shape, bias: Any, *options: Any, **_: Any) -> int:
    stride, padding, dilation, *_unused = options
    geometry = stride, padding, dilation
    output = _get_conv_output_shape(x, weight, *geometry)
    return _count_aten_flops("convolution", x, weight, bias, *geometry, False, output=output)


def _count_conv_transpose_flops(x: Shape, weight: Shape, *_: Any, out_shape: Any) -> int:
    unused = (None,) * 4  # bias, stride, padding, dilation
    return _count_aten_flops("convolution", x, weight, *unused, True, output=out_shape[0])


def _count_conv_gradient_flops(
    grad: Shape, x: Shape, weight: Shape, output_mask: list[bool], groups: int, transposed: bool
) -> int:
    unused = (None,) * 4  # bias, stride, padding, dilation
    arguments = grad, x, weight, *unused, transposed, None, groups, output_mask
    return _count_aten_flops("convolution_backward", *arguments, output=(x, weight, None))


def _count_conv_backward_flops(
    grad: Shape, saved: list[Shape], output_mask: list[bool], *fields: Any, **_: Any
) -> int:
    x, weight, _relu_mask = saved
    problem = _build_problem(ConvProblem, fields)
    grad = _get_conv_output_shape(x, weight, problem.stride, problem.padding, problem.dilation)
    return _count_conv_gradient_flops(
        grad, x, weight, output_mask, problem.groups, transposed=False
    )


def _count_conv_transpose_backward_flops(
    grad: Shape, saved: list[Shape], output_mask: list[bool], *fields: Any, **_: Any
) -> int:
    x, weight = saved
    groups = _build_problem(ConvTransposeProblem, fields).groups
    return _count_conv_gradient_flops(grad, x, weight, output_mask, groups, transposed=True)


def _count_linear_flops(x: Shape, weight: Shape, *_: Any, **__: Any) -> int:
    return _count_aten_flops("mm", x, weight[::-1])


def _count_linear_backward_flops(
    grad: Shape, saved: list[Shape], output_mask: list[bool], *_: Any, **__: Any
) -> int:
    x, weight, _relu_mask = saved
    needs_dx, needs_dweight, _needs_dbias = output_mask
    return (needs_dx + needs_dweight) * _count_linear_flops(x, weight)


def _register_formulas(flop_counter: Any) -> None:
    formulas = {
        "conv": _count_conv_flops,
        "conv_backward": _count_conv_backward_flops,
        "conv_transpose": _count_conv_transpose_flops,
        "conv_transpose_backward": _count_conv_transpose_backward_flops,
        "linear": _count_linear_flops,
        "linear_backward": _count_linear_backward_flops,
    }
    for name, formula in formulas.items():
        flop_counter.register_flop_formula(getattr(torch.ops.fastcnn, name))(formula)


def register_flop_formulas() -> None:
    """Call once the operators are defined. Importing torch's counter here would import Triton."""
    call_after_import("torch.utils.flop_counter", _register_formulas)
