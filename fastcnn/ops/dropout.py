"""Dropout. Its kernels derive the mask from a seed, so they save no mask for backward."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from .. import backends, torch_private
from ..dispatch import get_forced_backend
from ..problems import DropoutProblem, Tensors, TensorSpec
from ..runtime.dispatcher import check_fallback, dispatch_op
from ..runtime.guards import is_plain_tensor, requires_gradient
from ..runtime.library import register_op
from ..runtime.op import Op, Options
from .arguments import are_compatible


@torch_private.mark_constant
def _has_cuda_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    return backends.is_supported("cuda", device, dtype)


class Dropout(Op):
    name = "dropout"
    operand_names = "x", "seed"
    tensor_schema = "Tensor x, Tensor seed"
    option_schema = "float p"
    problem_type = DropoutProblem
    takes_seed = True

    def parse_options(self, p: Any) -> Options | None:
        return (p,) if type(p) is float and 0 < p < 1 else None

    def describe(
        self, x: TensorSpec, seed: TensorSpec | None, p: float, *, training: bool
    ) -> DropoutProblem | None:
        if seed is None:
            # Fall back for other dimension orders, which ATen preserves. It needs no seed.
            has_cpu_kernel = x.device.type == "cpu" and x.dtype == torch.float32
            is_supported = has_cpu_kernel or _has_cuda_kernel(x.device, x.dtype)
            if not (is_supported and (x.is_dense(channels_last=False) or x.is_channels_last)):
                return None
        elif (seed.shape, seed.dtype, seed.device) != ((), torch.int64, x.device):
            return None
        if not (are_compatible(x) and 0 < p < 1):
            return None
        return DropoutProblem(
            device=x.device,
            dtype=x.dtype,
            batch_size=1,
            training=training,
            shape=x.shape,
            p=p,
            channels_last=x.is_channels_last and not x.is_dense(channels_last=False),
        )

    def is_enabled(self) -> bool:
        return get_forced_backend() in (None, "cpu", "cuda")

    def run_fallback(self, x: Tensor, seed: Tensor | None, p: float) -> Tensor:
        return F.dropout(x, p)

    def compute_gradients(
        self, problem: Any, output_mask: tuple[bool, ...], grad: Tensor, *saved: Any
    ) -> Tensors:
        ones = problem.output.empty().fill_(1)
        factors, _ = torch.ops.fastcnn.dropout(ones, *saved, problem.p, False)
        return grad * factors, None

    def get_gradient_specs(self, problem: Any, grad: TensorSpec) -> tuple[TensorSpec | None, ...]:
        return problem.output.match_axis_order(grad), None


DROPOUT = register_op(Dropout())


def dropout(x: Tensor, p: float, inplace: bool = False) -> Tensor:
    """Training-mode dropout."""
    options = DROPOUT.parse_options(p)
    if options is None or not is_plain_tensor(x) or not (is_compiling() or DROPOUT.is_enabled()):
        return F.dropout(x, p, True, inplace)
    if inplace and DROPOUT.describe(TensorSpec.from_tensor(x), None, p, training=False) is None:
        return check_fallback(
            F.dropout(x, p, True, inplace), f"dropout on {TensorSpec.from_tensor(x)}"
        )
    if inplace and requires_gradient([x]):
        # `copy_` would add an NCHW gradient of zeros to that of x, and so change its layout.
        return x.mul_(dispatch_op(DROPOUT, (torch.ones_like(x), None), options))
    y = dispatch_op(DROPOUT, (x, None), options)
    return x.copy_(y) if inplace else y
