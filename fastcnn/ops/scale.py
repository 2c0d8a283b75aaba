"""A broadcast multiply and add, a residual and an activation in one op."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..activations import apply_activation, keeps_gradient_layout
from ..backends.torch.scale import apply_factors
from ..problems import Activation, ScaleProblem, Tensors, TensorSpec
from ..problems.affine import BIAS, RESIDUAL, X
from ..problems.scale import FactorAxes
from ..runtime.dispatcher import check_fallback
from ..runtime.library import register_op
from ..runtime.op import SavedArgument
from .affine import AffineOp, are_numbers, describe_images
from .arguments import are_compatible


class ScaleOptions(NamedTuple):
    activation: Activation
    negative_slope: float


def _get_factor_axes(factor: TensorSpec | None, x: TensorSpec) -> FactorAxes | None:
    if factor is None:
        return "none"
    if factor.shape == (x.shape[1],):
        return "channel"
    if factor.shape == x.shape[:2]:
        return "image_channel"
    return "image" if factor.shape == (x.shape[0], 1) else None


class Scale(AffineOp):
    name = "scale"
    operand_names = "x", "scale", "shift", "residual"
    tensor_schema = "Tensor x, Tensor? scale, Tensor? shift, Tensor? residual"
    option_schema = "str activation, float slope"
    problem_type = ScaleProblem

    def parse_options(
        self, activation: Activation = "none", negative_slope: Any = 0.0
    ) -> ScaleOptions | None:
        if not are_numbers(negative_slope):
            return None
        return ScaleOptions(activation, float(negative_slope))

    def describe(
        self,
        x: TensorSpec,
        scale: TensorSpec | None,
        shift: TensorSpec | None,
        residual: TensorSpec | None,
        activation: Activation,
        negative_slope: float,
        *,
        training: bool,
    ) -> ScaleProblem | None:
        fields = describe_images(x, residual, activation, negative_slope)
        if fields is None or not are_compatible(x, scale, shift):
            return None
        scale_axes, shift_axes = _get_factor_axes(scale, x), _get_factor_axes(shift, x)
        if scale_axes is None or shift_axes is None or not (scale or shift or residual):
            return None
        # torch's elementwise operators preserve any order of the dimensions.
        is_nchw = x.is_dense(channels_last=False)
        if not (is_nchw or x.is_dense(channels_last=True)):
            return None
        problem = ScaleProblem(
            **fields,
            training=training,
            channels_last=not is_nchw,
            scale_axes=scale_axes,
            shift_axes=shift_axes,
        )
        return problem if problem.supports_backward or not training else None

    def estimate_saved_ns(self, x: TensorSpec, *others: Any) -> float:
        """Each operand but the first spares torch a pass over x."""
        return x.numel * (sum(spec is not None for spec in others) - 0.5) / 2

    def has_unsaved_summand(self, tensors: Tensors) -> bool:
        shift = tensors[BIAS]
        return tensors[RESIDUAL] is not None or (shift is not None and shift.dim() > 1)

    def list_saved(self, problem: Any, output_mask: Sequence[bool]) -> list[SavedArgument | None]:
        x, scale, *others = super().list_saved(problem, output_mask)
        reads_x, reads_scale = problem.get_read_operands(output_mask)
        return [x if reads_x else None, scale if reads_scale else None, *others]

    def get_gradient_specs(self, problem: Any, grad: TensorSpec) -> tuple[TensorSpec | None, ...]:
        x, scale, shift, residual = problem.operands
        if keeps_gradient_layout(problem.activation):
            x = x.match_axis_order(grad)
        return x, scale, shift, residual and x

    def get_passthrough_index(self, problem: Any) -> int | None:
        if problem.activation != "none":
            return None
        return RESIDUAL if problem.scales_input else X

    def get_duplicate_index(self, problem: Any) -> int | None:
        return None if problem.scales_input else RESIDUAL

    def run_fallback(
        self, x: Tensor, scale: Any, shift: Any, residual: Tensor | None, *options: Any
    ) -> Tensor:
        z = apply_factors(x, scale, shift)
        return apply_activation(z if residual is None else z + residual, *options)


SCALE = register_op(Scale())


def scale(
    x: Tensor,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    activation: Activation = "none",
    negative_slope: float = 0.0,
    residual: Tensor | None = None,
) -> Tensor:
    """activation(x * scale + shift + residual), for `x` of shape (N, C, H, W).

    `scale` and `shift` each have shape (C,), (N, C) or (N, 1).
    """
    tensors = x, scale, shift, residual
    options = SCALE.parse_options(activation, negative_slope)
    if options is None:
        result = SCALE.run_fallback(*tensors, activation, negative_slope)
        return check_fallback(result, "a scale with these options")
    return SCALE.dispatch(tensors, options)
