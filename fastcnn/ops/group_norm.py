"""Group norm or instance norm, a residual and an activation in one op.

With `keeps_layout`, the result has the layout of x even where stock torch would change it.
"""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..activations import apply_activation
from ..problems import Activation, GroupNormProblem, Tensors, TensorSpec
from ..problems.affine import WEIGHT
from ..problems.group_norm import ImageNormProblem
from ..runtime.dispatcher import check_fallback
from ..runtime.layout import is_channels_last, to_layout
from ..runtime.library import register_op
from ..runtime.op import SavedArgument
from .affine import AffineOp, are_numbers, describe_images
from .arguments import are_compatible
from .autocast import Float32OnGpuOp
from .norm import match_gradient_to_output_layout


class ImageNormOptions(NamedTuple):
    eps: float
    activation: Activation
    negative_slope: float
    keeps_layout: bool
    groups: int  # 0 except in a group norm.


class ImageNorm(AffineOp):
    """A norm whose statistics are taken within an image."""

    option_schema = "float eps, str activation, float slope, bool keeps_layout, int groups"
    problem_type: ClassVar[type[ImageNormProblem]]
    allows_mixed_precision: ClassVar[bool] = False

    def is_stock_channels_last(self, x: TensorSpec) -> bool | None:
        """Whether stock torch's result is channels-last. None if that depends on its version."""
        raise NotImplementedError

    def describe_statistics(self, x: TensorSpec, groups: int) -> dict[str, Any] | None:
        """Returns the fields of this norm's own problem type, or None if torch would raise."""
        raise NotImplementedError

    def normalize(self, x: Tensor, weight: Any, bias: Any, eps: float, groups: int) -> Tensor:
        """Runs stock torch's norm."""
        raise NotImplementedError

    def parse_options(
        self,
        eps: Any,
        activation: Activation = "none",
        negative_slope: Any = 0.0,
        keeps_layout: bool = False,
        groups: Any = 0,
    ) -> ImageNormOptions | None:
        if not (are_numbers(eps, negative_slope) and type(groups) is int):
            return None
        return ImageNormOptions(float(eps), activation, float(negative_slope), keeps_layout, groups)

    def describe(
        self,
        x: TensorSpec,
        weight: TensorSpec | None,
        bias: TensorSpec | None,
        residual: TensorSpec | None,
        *options: Any,
        training: bool,
    ) -> ImageNormProblem | None:
        eps, activation, negative_slope, keeps_layout, groups = options
        fields = describe_images(x, residual, activation, negative_slope)
        if fields is None or (own_fields := self.describe_statistics(x, groups)) is None:
            return None
        channels_last = x.is_channels_last if keeps_layout else self.is_stock_channels_last(x)
        if channels_last is None:
            return None
        vectors = [spec for spec in (weight, bias) if spec is not None]
        is_mixed_precision = (
            self.allows_mixed_precision
            and x.dtype in (torch.float16, torch.bfloat16)
            and any(spec.dtype == torch.float32 for spec in vectors)
        )
        problem = self.problem_type(
            **fields,
            **own_fields,
            training=training,
            channels_last=channels_last,
            has_weight=weight is not None,
            has_bias=bias is not None,
            eps=eps,
            is_mixed_precision=is_mixed_precision,
        )
        # An elementwise operator would replace the size-1 strides of such a result.
        is_ambiguous = channels_last and x.is_layout_ambiguous and not keeps_layout
        is_valid = (
            eps > 0
            and are_compatible(problem.parameter, *vectors)
            and all(spec.shape == (problem.channels,) for spec in vectors)
            and (problem.supports_backward or not training)
            and not (is_ambiguous and (problem.has_residual or activation != "none"))
        )
        return problem if is_valid else None

    def run_fallback(
        self, x: Tensor, weight: Any, bias: Any, residual: Tensor | None, *options: Any
    ) -> Tensor:
        eps, activation, negative_slope, keeps_layout, groups = options
        z = self.normalize(x, weight, bias, eps, groups)
        if keeps_layout and x.dim() == 4:
            z = to_layout(z, is_channels_last(x))
        return apply_activation(z if residual is None else z + residual, activation, negative_slope)

    def run(self, tensors: Tensors, *arguments: Any) -> Tensor:
        """`arguments` are the unparsed options."""
        options = self.parse_options(*arguments)
        if options is None:
            result = self.run_fallback(*tensors, *arguments)  # type: ignore[arg-type]
            return check_fallback(result, f"{self.name} with these options")
        return self.dispatch(tensors, options)


class GroupNorm(Float32OnGpuOp, ImageNorm):
    name = "group_norm"
    problem_type = GroupNormProblem

    def is_stock_channels_last(self, x: TensorSpec) -> bool | None:
        return None if x.is_channels_last and x.device.type != "cpu" else x.is_channels_last

    def describe_statistics(self, x: TensorSpec, groups: int) -> dict[str, Any] | None:
        # torch requires more than one value per group in the whole batch.
        is_valid = groups > 0 and x.shape[1] % groups == 0 and x.numel > groups
        return {"groups": groups} if is_valid else None

    def normalize(self, x: Tensor, weight: Any, bias: Any, eps: float, groups: int) -> Tensor:
        return F.group_norm(x, groups, weight, bias, eps)


class InstanceNorm(ImageNorm):
    """A group norm with one channel per group. torch runs it as a batch norm of one NCHW image, so
    its layout, its errors and its autocast policy differ."""

    name = "instance_norm"
    problem_type = GroupNormProblem
    allows_mixed_precision = True

    def is_stock_channels_last(self, x: TensorSpec) -> bool:
        return False

    def describe_statistics(self, x: TensorSpec, groups: int) -> dict[str, Any] | None:
        return {"groups": x.shape[1]} if x.shape[2] * x.shape[3] > 1 else None

    def normalize(self, x: Tensor, weight: Any, bias: Any, eps: float, groups: int) -> Tensor:
        y = F.instance_norm(x, weight=weight, bias=bias, eps=eps)
        match_gradient_to_output_layout(y)
        return y

    def estimate_saved_ns(self, x: TensorSpec, *others: Any) -> float:
        return 4 * x.numel

    def list_saved(self, problem: Any, output_mask: Sequence[bool]) -> list[SavedArgument | None]:
        """torch saves a repeated copy of the weight, so a caller may overwrite the weight."""
        saved = super().list_saved(problem, output_mask)
        saved[WEIGHT] = saved[WEIGHT] and SavedArgument(WEIGHT, "snapshot")
        return saved


GROUP_NORM = register_op(GroupNorm())
INSTANCE_NORM = register_op(InstanceNorm())


def group_norm(
    x: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    activation: Activation = "none",
    negative_slope: float = 0.0,
    residual: Tensor | None = None,
    keeps_layout: bool = False,
) -> Tensor:
    """activation(group_norm(x) + residual)."""
    tensors = x, weight, bias, residual
    return GROUP_NORM.run(tensors, eps, activation, negative_slope, keeps_layout, groups)


def instance_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    activation: Activation = "none",
    negative_slope: float = 0.0,
    residual: Tensor | None = None,
    keeps_layout: bool = False,
) -> Tensor:
    """activation(instance_norm(x) + residual), without running statistics."""
    tensors = x, weight, bias, residual
    return INSTANCE_NORM.run(tensors, eps, activation, negative_slope, keeps_layout, 0)
