"""`F.interpolate` on images, in the modes nearest and bilinear. Only the CPU has a kernel."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from ..dispatch import get_forced_backend
from ..problems import Pair, TensorSpec, UpsampleProblem
from ..problems.upsample import UpsampleMode
from ..runtime.dispatcher import check_fallback, dispatch_op
from ..runtime.guards import is_plain_tensor
from ..runtime.library import register_op
from .arguments import are_compatible, is_in_range, parse_pair
from .autocast import Float32OnGpuOp


class UpsampleOptions(NamedTuple):
    size: Pair | None
    scale_factor: tuple[float, float] | None  # Exactly one of the two is set.
    mode: UpsampleMode
    align_corners: bool | None


def _expand_to_pair(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value, value)


def _scale_size(size: Pair, factors: tuple[float, float]) -> Pair | None:
    """Returns None if a factor is rounded to a ratio of 1 or 2. Only some of ATen's kernels then
    use the rounded ratio, so its result depends on the layout."""
    height, width = (int(length * factor) for length, factor in zip(size, factors, strict=True))
    for length, scaled, factor in zip(size, (height, width), factors, strict=True):
        if factor not in (1, 2) and scaled in (length, 2 * length):
            return None
    return height, width


class Upsample(Float32OnGpuOp):
    name = "upsample"
    operand_names = ("x",)
    tensor_schema = "Tensor x"
    option_schema = "SymInt[]? size, float[]? scale_factor, str mode, bool? align_corners"
    problem_type = UpsampleProblem

    def parse_options(
        self,
        size: Any = None,
        scale_factor: Any = None,
        mode: Any = "nearest",
        align_corners: Any = None,
    ) -> UpsampleOptions | None:
        is_bilinear = mode == "bilinear" and (align_corners is None or type(align_corners) is bool)
        if not (is_bilinear or (mode == "nearest" and align_corners is None)):
            return None
        if scale_factor is None:
            pair = parse_pair(size) if len(_expand_to_pair(size)) == 2 else None
            return pair and UpsampleOptions(pair, None, mode, align_corners)
        factors = _expand_to_pair(scale_factor)
        if size is not None or len(factors) != 2:
            return None
        if not all(type(factor) in (float, int) and 0 < factor < math.inf for factor in factors):
            return None
        return UpsampleOptions(None, (float(factors[0]), float(factors[1])), mode, align_corners)

    def describe(
        self,
        x: TensorSpec,
        size: Pair | None,
        scale_factor: tuple[float, float] | None,
        mode: UpsampleMode,
        align_corners: bool | None,
        *,
        training: bool,
    ) -> UpsampleProblem | None:
        if len(x.shape) != 4 or not are_compatible(x) or mode not in ("nearest", "bilinear"):
            return None
        # In this mode, torch replaces its GPU kernel by a decomposition.
        is_gpu_bilinear = x.device.type != "cpu" and mode == "bilinear"
        if is_gpu_bilinear and torch.are_deterministic_algorithms_enabled():
            return None
        input_size = x.shape[2], x.shape[3]
        output_size = size if scale_factor is None else _scale_size(input_size, scale_factor)
        if output_size is None or not (is_in_range(input_size, 1) and is_in_range(output_size, 1)):
            return None
        height_factor, width_factor = scale_factor or (0.0, 0.0)
        return UpsampleProblem(
            device=x.device,
            dtype=x.dtype,
            batch_size=x.shape[0],
            training=training,
            channels=x.shape[1],
            input_size=input_size,
            output_size=output_size,
            mode=mode,
            align_corners=bool(align_corners),
            height_scale_factor=height_factor,
            width_scale_factor=width_factor,
            channels_last=x.is_channels_last,
        )

    def is_enabled(self) -> bool:
        return get_forced_backend() in (None, "cpu", "torch")

    def estimate_saved_ns(self, x: TensorSpec, *others: Any) -> float:
        return 4 * x.numel

    def get_gradient_specs(self, problem: Any, grad: TensorSpec) -> tuple[TensorSpec | None, ...]:
        return (problem.input.as_dense(grad.is_channels_last),)

    def run_fallback(self, x: Tensor, *options: Any) -> Tensor:
        return F.interpolate(x, *options)


UPSAMPLE = register_op(Upsample())


def upsample(
    x: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
) -> Tensor:
    arguments = size, scale_factor, mode, align_corners
    if not (is_plain_tensor(x) and (is_compiling() or UPSAMPLE.is_enabled())):
        return UPSAMPLE.run_fallback(x, *arguments)
    options = UPSAMPLE.parse_options(*arguments) if x.dim() == 4 else None
    if options is None:
        return check_fallback(UPSAMPLE.run_fallback(x, *arguments), "upsample with these options")
    return dispatch_op(UPSAMPLE, (x,), options)
