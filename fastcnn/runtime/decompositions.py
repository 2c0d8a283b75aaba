"""Rewrites `torch.ops.fastcnn` operators as torch's own, for runtimes that lack fastcnn."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends.torch import norm
from ..problems import NormProblem
from ..torch_private_export import extend_onnx_decompositions, functionalize
from .dispatcher import get_specs
from .op import Op


def _list_op_types(base: type[Op]) -> Iterator[type[Op]]:
    for op_type in base.__subclasses__():
        if "name" in vars(op_type) and hasattr(torch.ops.fastcnn, op_type.name):
            yield op_type
        yield from _list_op_types(op_type)


def _decompose(op: Op, *arguments: Any) -> tuple[Tensor, Tensor | None]:
    values: list[Any] = [tuple(a) if isinstance(a, list) else a for a in arguments]
    *others, training = values
    tensors, options = tuple(others[: len(op.operand_names)]), others[len(op.operand_names) :]
    output = functionalize(op.run_fallback)(*tensors, *options)
    problem = op.describe(*get_specs(tensors), *options, training=training)
    if not (isinstance(problem, NormProblem) and problem.statistics == "batch"):
        return output, output.new_empty(0)  # Only the backward operator reads it.
    # The program updates a batch norm's running statistics from the second result.
    return output, norm.compute_forward(problem, *tensors)[1]


def make_decompositions() -> dict[Any, Callable[..., Any]]:
    """Returns a table for `ExportedProgram.run_decompositions`, with each forward operator."""
    return {
        getattr(torch.ops.fastcnn, op_type.name).default: functools.partial(_decompose, op_type())
        for op_type in _list_op_types(Op)
    }


def _decompose_pool_divisor(
    x: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    """torch's ONNX translation ignores `divisor_override`, which makes a sum pool an average."""
    if divisor_override is None:
        return NotImplemented
    window, steps, pads = (
        [*sizes, *sizes][:2] for sizes in (kernel_size, stride or kernel_size, padding)
    )
    borders: list[int] = []
    for size, extent, step, pad in zip(x.shape[-2:], window, steps, pads, strict=True):
        last_start = (size + 2 * pad - extent + (step - 1 if ceil_mode else 0)) // step * step
        last_start -= step if last_start >= size + pad else 0
        borders[:0] = pad, max(0, last_start + extent - size - pad)
    # Every window then lies inside the tensor, so it is divided by its full area.
    means = F.avg_pool2d(F.pad(x, borders) if any(borders) else x, window, steps)
    return means * (window[0] * window[1] / divisor_override)


def register_onnx_decompositions() -> None:
    pool = {torch.ops.aten.avg_pool2d.default: _decompose_pool_divisor}
    extend_onnx_decompositions(lambda: make_decompositions() | pool)
