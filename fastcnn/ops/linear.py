"""A linear layer with an optional ReLU."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ..backends import is_supported
from ..backends.cpu import get_vector_width
from ..problems import LinearProblem, TensorSpec
from ..runtime.dispatcher import dispatch_op
from ..runtime.guards import is_plain_tensor
from ..runtime.library import register_op
from ..runtime.op import Op, Options, SavedArgument
from .arguments import are_compatible


class Linear(Op):
    name = "linear"
    operand_names = "x", "weight", "bias"
    tensor_schema = "Tensor x, Tensor weight, Tensor? bias"
    option_schema = "bool relu"
    problem_type = LinearProblem
    autocast = "low"
    tf32_setting = "matmul"

    def parse_options(self, relu: bool = False) -> Options:
        return (relu,)

    def describe(
        self,
        x: TensorSpec,
        weight: TensorSpec | None,
        bias: TensorSpec | None,
        relu: bool,
        *,
        training: bool,
    ) -> LinearProblem | None:
        if (
            weight is None
            or len(x.shape) != 2
            or len(weight.shape) != 2
            or not are_compatible(x, weight, bias)
        ):
            return None
        if x.shape[1] != weight.shape[1] or (bias is not None and bias.shape != (weight.shape[0],)):
            return None
        return LinearProblem(
            device=x.device,
            dtype=x.dtype,
            batch_size=x.shape[0],
            training=training,
            in_features=weight.shape[1],
            out_features=weight.shape[0],
            has_bias=bias is not None,
            relu=relu,
        )

    def estimate_saved_ns(self, x: TensorSpec, *others: Any) -> float:
        weight, _ = others
        # Reading a weight takes as long as multiplying it with a few rows. With many rows, torch's
        # BLAS is nearly as fast, unless it leaves AVX-512 unused.
        row_count = x.shape[0] + 4
        if not (is_supported("cpu", x.device, x.dtype) and get_vector_width() == 16):
            row_count = min(row_count, 16 + row_count // 8)
        return float(0.04 * weight.numel * row_count)

    def list_saved(self, problem: Any, output_mask: Sequence[bool]) -> list[SavedArgument | None]:
        *_, relu_output = super().list_saved(problem, output_mask)
        needs_dx, needs_dweight, *_ = output_mask
        # Only dweight reads x, and only dx reads weight.
        index_of = self.operand_names.index
        x = SavedArgument(index_of("x"), "reference" if needs_dweight else "unread")
        weight = SavedArgument(index_of("weight"), "reference" if needs_dx else "unread")
        return [x, weight, relu_output]

    def run_fallback(self, x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
        y = F.linear(x, weight, bias)
        return y.relu() if relu else y


LINEAR = register_op(Linear())


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool = False) -> Tensor:
    if (
        isinstance(x, Tensor)
        and x.dim() not in (0, 2)
        and is_plain_tensor(x)
        and is_plain_tensor(weight)
        and weight.dim() == 2
        and x.numel()
        and (bias is None or (is_plain_tensor(bias) and bias.dim() == 1))
    ):
        rows = dispatch_op(LINEAR, (x.reshape(-1, x.shape[-1]), weight, bias), (relu,))
        return rows.view(*x.shape[:-1], weight.shape[0])
    return dispatch_op(LINEAR, (x, weight, bias), (relu,))
