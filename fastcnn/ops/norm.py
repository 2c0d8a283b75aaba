"""Batch norm, a residual and an activation in one op."""

import math
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from .. import torch_private
from ..activations import apply_activation, keeps_gradient_layout
from ..backends.torch.norm import apply_bessel_correction, update_running_stat
from ..dispatch import get_forced_backend
from ..problems import ACTIVATIONS, Activation, NormProblem, Statistics, Tensors, TensorSpec
from ..problems.norm import NORM_OPERAND_NAMES
from ..runtime.dispatcher import check_fallback, dispatch_op
from ..runtime.guards import is_eager_mode, is_plain_tensor, is_transform_active, requires_gradient
from ..runtime.layout import get_memory_format, has_strides, is_channels_last, set_gradient_layout
from ..runtime.library import register_op
from ..runtime.op import Op, Options
from .arguments import are_compatible
from .views import view_as_result

_HALF_DTYPES = (torch.float16, torch.bfloat16)


def _is_output_channels_last(x: TensorSpec, statistics: Statistics) -> bool | None:
    """None if ATen's output has neither layout: an activation preserves any dimension order."""
    for channels_last in (False, True):
        if x.is_dense(channels_last):
            return channels_last
    return None if statistics == "none" else x.is_channels_last


class NormOptions(NamedTuple):
    statistics: Statistics
    momentum: float
    eps: float
    activation: Activation
    negative_slope: float


def make_activation_options(activation: Activation, negative_slope: float) -> NormOptions:
    return NormOptions("none", 0.0, 0.0, activation, float(negative_slope))


def _is_constant_momentum(momentum: float) -> bool:
    """Guesses from its digit count whether `momentum` is constant, and so worth a cached plan."""
    return math.isclose(momentum, round(momentum, 4), rel_tol=1e-9)


class Norm(Op):
    name = "norm"
    operand_names = NORM_OPERAND_NAMES
    tensor_schema = (
        "Tensor x, Tensor? weight, Tensor? bias, Tensor? residual, "
        "Tensor? running_mean, Tensor? running_var"
    )
    option_schema = "str statistics, float momentum, float eps, str activation, float slope"
    problem_type = NormProblem

    def parse_options(
        self,
        training: Any,
        momentum: Any,
        eps: Any,
        activation: Activation = "none",
        negative_slope: Any = 0.0,
    ) -> NormOptions | None:
        if type(training) is not bool:
            return None
        if not all(type(number) in (float, int) for number in (momentum, eps, negative_slope)):
            return None
        if not 0 <= momentum <= 1 or (
            training and not (is_compiling() or _is_constant_momentum(momentum))
        ):
            return None
        statistics: Statistics = "batch" if training else "running"
        momentum = float(momentum) if training else 0.0
        return NormOptions(statistics, momentum, float(eps), activation, float(negative_slope))

    def describe(
        self,
        x: TensorSpec,
        weight: TensorSpec | None,
        bias: TensorSpec | None,
        residual: TensorSpec | None,
        mean: TensorSpec | None,
        variance: TensorSpec | None,
        statistics: Statistics,
        momentum: float,
        eps: float,
        activation: Activation,
        negative_slope: float,
        *,
        training: bool,
    ) -> NormProblem | None:
        if len(x.shape) != 4 or not are_compatible(x, residual) or activation not in ACTIVATIONS:
            return None
        channels_last = _is_output_channels_last(x, statistics)
        if channels_last is None:
            return None
        vectors = [spec for spec in (weight, bias, mean, variance) if spec is not None]
        is_mixed_precision = (
            x.dtype in _HALF_DTYPES and len(vectors) > 0 and vectors[0].dtype == torch.float32
        )
        problem = NormProblem(
            device=x.device,
            dtype=x.dtype,
            batch_size=x.shape[0],
            training=training,
            channels=x.shape[1],
            input_size=(x.shape[2], x.shape[3]),
            statistics=statistics,
            has_weight=weight is not None,
            has_bias=bias is not None,
            has_residual=residual is not None,
            has_running_stats=mean is not None,
            activation=activation,
            negative_slope=negative_slope,
            eps=eps,
            momentum=momentum,
            is_mixed_precision=is_mixed_precision,
            channels_last=channels_last,
        )
        if statistics == "batch":
            # A strided running statistic would be copied, and only the copy would be updated.
            is_valid = all(s is None or s.strides == (1,) for s in (mean, variance))
            is_valid = is_valid and problem.reduction_size > 1 and eps > 0
        elif statistics == "running":
            is_valid = mean is not None and eps > 0
        else:
            is_valid = statistics == "none" and len(vectors) == 0 and activation != "none"
        parameter = problem.parameter
        is_valid = (
            is_valid
            and (mean is None) == (variance is None)
            and are_compatible(parameter, *vectors)
            and all(spec.shape == parameter.shape for spec in vectors)
            and (residual is None or residual.shape == x.shape)
            and (problem.supports_backward or not training)
        )
        return problem if is_valid else None

    def estimate_saved_ns(self, x: TensorSpec, *others: Any) -> float:
        return 4 * x.numel

    def is_differentiable(self, output_mask: tuple[bool, ...]) -> bool:
        *_, needs_dmean, needs_dvar = output_mask
        return not (needs_dmean or needs_dvar)

    def get_gradient_specs(self, problem: Any, grad: TensorSpec) -> tuple[TensorSpec | None, ...]:
        x, *others = problem.operands
        if problem.statistics == "none" and keeps_gradient_layout(problem.activation):
            x = x.match_axis_order(grad)
        return x, *others

    def get_passthrough_index(self, problem: Any) -> int | None:
        return self.operand_names.index("residual") if problem.activation == "none" else None

    def get_duplicate_index(self, problem: Any) -> int | None:
        return self.operand_names.index("residual") if problem.statistics == "none" else None

    def run_fallback(
        self,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        mean: Tensor | None,
        variance: Tensor | None,
        *options: Any,
    ) -> Tensor:
        statistics, momentum, eps, activation, negative_slope = options
        if statistics != "none":
            x = F.batch_norm(x, mean, variance, weight, bias, statistics == "batch", momentum, eps)
            match_gradient_to_output_layout(x)
        z = x if residual is None else x + residual
        return apply_activation(z, activation, negative_slope)

    def call_registered(self, problem: Any, tensors: Tensors, options: Options) -> Tensor:
        """The registered operator is functional, so the running statistics are updated after it."""
        if not problem.mutated_indices:
            return super().call_registered(problem, tensors, tuple(options))
        *others, running_mean, running_var = tensors
        statistics, momentum, *other_options = options
        y, stats = torch.ops.fastcnn.norm.default(
            *others, None, None, statistics, 0.0, *other_options, problem.training
        )
        mean, _, variance = stats.unbind()
        _update_running_stats(
            running_mean,
            running_var,
            mean,
            apply_bessel_correction(variance, problem.reduction_size),
            momentum,
        )
        return y


NORM = register_op(Norm())


def match_gradient_to_output_layout(y: Tensor) -> None:
    """Converts the gradient of the result of torch's batch norm to that result's layout.

    At batch size 1, torch's CPU kernel reads a channels-last gradient as NCHW if it is a view whose
    batch stride is not the size of an image. Reshaping an input that is not 4-D makes such views.
    """
    is_eager = is_eager_mode() and is_plain_tensor(y) and not is_transform_active()
    if is_eager and y.requires_grad and y.is_cpu and y.dim() == 4 and len(y) == 1:
        set_gradient_layout(y, is_channels_last(y))


def _update_running_stats(
    running_mean: Any, running_var: Any, mean: Tensor, variance: Tensor, momentum: float
) -> None:
    for running, new in ((running_mean, mean), (running_var, variance)):
        # `.data` leaves the version counter unchanged, as ATen does. A tracer needs the buffer.
        is_traced = is_compiling() or torch_private.is_dispatch_mode_active()
        update_running_stat(running if is_traced else running.data, new, momentum)


def _reshape_to_4d(t: Tensor) -> Tensor:
    return t.flatten(3) if t.dim() > 4 else t[(..., *[None] * (4 - t.dim()))]


def has_nchw_gradient(x: TensorSpec) -> bool:
    """Whether x is dense in channels-last, but its size-1 strides say NCHW, as do those of
    `hwc.permute(2, 0, 1).unsqueeze(0)`. torch's result follows the former, and its gradient the
    latter."""
    if len(x.shape) != 4 or 1 not in x.shape or x.is_channels_last:
        return False
    return x.is_dense(channels_last=True) and not x.is_dense(channels_last=False)


def has_ambiguous_gradient(x: TensorSpec) -> bool:
    """Whether torch's CPU kernel chooses the size-1 strides of x's gradient by the incoming one."""
    is_ambiguous = x.device.type == "cpu" and x.is_layout_ambiguous and x.is_channels_last
    return is_ambiguous and get_forced_backend() is None


def _run_with_nchw_gradient(tensors: tuple[Any, ...], options: NormOptions) -> Tensor:
    """For an x of `has_nchw_gradient`. If the incoming gradient is dense and its strides say NCHW
    too, torch's CPU kernel returns a channels-last one."""
    x, channels_last = tensors[0].clone(), False

    def select_layout(gradients: Tensors) -> None:
        nonlocal channels_last
        if (grad := gradients[0]) is not None and has_strides(grad):
            spec = TensorSpec.from_tensor(grad)
            is_dense = spec.is_dense(channels_last=False) or spec.is_dense(channels_last=True)
            channels_last = is_dense and not spec.is_channels_last

    def convert_gradient(grad: Tensor | None) -> Tensor | None:
        if grad is None or not has_strides(grad):
            return grad
        return grad.clone(memory_format=get_memory_format(channels_last))

    x.register_hook(convert_gradient)
    y: Any = dispatch_op(NORM, (x, *tensors[1:]), options)
    if x.is_cpu and options.activation == "none":
        y.grad_fn.register_prehook(select_layout)
    return y


def _run_fused(tensors: tuple[Any, ...], options: NormOptions) -> Tensor:
    x, weight, bias, residual, mean, variance = tensors
    if residual is not None and x.dim() != 4 and requires_gradient([residual]):
        # Through views, the two summands would get different tensors over one gradient's memory.
        if options.statistics != "none":
            tensors = x, weight, bias, None, mean, variance
            x = _run_fused(tensors, NormOptions(*options[:3], "none", 0.0))
        return activate(x + residual, options.activation, options.negative_slope)
    needs_sum = residual is not None and options.activation not in ("none", "relu")
    if needs_sum and requires_gradient(tensors):
        if options.statistics == "none":
            z = x + residual
        else:
            z = _run_fused(
                tensors, NormOptions(options.statistics, options.momentum, options.eps, "none", 0.0)
            )
        return activate(z, options.activation, options.negative_slope)
    if (
        isinstance(x, Tensor)
        and x.dim() != 4
        and is_plain_tensor(x)
        and x.dim() > 1
        and x.is_contiguous()
        and (options.statistics != "batch" or x.numel() > x.shape[1])  # Its error names the shape.
        and (residual is None or (is_plain_tensor(residual) and residual.shape == x.shape))
    ):
        residual = None if residual is None else _reshape_to_4d(residual)
        images = _reshape_to_4d(x), weight, bias, residual, mean, variance
        return view_as_result(dispatch_op(NORM, images, options), x.shape)
    if (
        options.statistics != "none"
        and not (is_compiling() or is_transform_active())
        and is_plain_tensor(x)
        and requires_gradient([x])
    ):
        spec = TensorSpec.from_tensor(x)
        if has_ambiguous_gradient(spec):
            return NORM.run_fallback(*tensors, *options)
        if has_nchw_gradient(spec):
            return _run_with_nchw_gradient(tensors, options)
    return dispatch_op(NORM, tensors, options)


def batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    residual: Tensor | None = None,
    activation: Activation = "none",
    negative_slope: float = 0.0,
) -> Tensor:
    """activation(batch_norm(x) + residual), which updates the running statistics as torch does."""
    statistics = running_mean, running_var
    if not any(getattr(t, "requires_grad", False) for t in statistics):
        options = NORM.parse_options(training, momentum, eps, activation, negative_slope)
        if options is not None:
            return _run_fused((x, weight, bias, residual, *statistics), options)
        # A momentum that changes each step is applied afterwards, so that steps share one plan.
        options = NORM.parse_options(training, 1.0, eps, activation, negative_slope)
        if options is not None and type(momentum) is float and 0 <= momentum <= 1:
            if running_mean is None and running_var is None:
                return _run_fused((x, weight, bias, residual, None, None), options)
            are_plain = all(is_plain_tensor(t) for t in (x, *statistics))
            if are_plain and x.numel() and not is_transform_active():
                mean, variance = (torch.zeros_like(cast(Tensor, t)) for t in statistics)
                y = _run_fused((x, weight, bias, residual, mean, variance), options)
                _update_running_stats(running_mean, running_var, mean, variance, momentum)
                return y
    z = F.batch_norm(x, running_mean, running_var, weight, bias, training, momentum, eps)
    y = apply_activation(z if residual is None else z + residual, activation, negative_slope)
    return check_fallback(y, "a batch norm with these arguments")


def activate(
    x: Tensor, activation: Activation, negative_slope: float = 0.0, residual: Tensor | None = None
) -> Tensor:
    """activation(x + residual)."""
    if activation == "none":
        return x if residual is None else x + residual
    tensors = x, None, None, residual, None, None
    return _run_fused(tensors, make_activation_options(activation, negative_slope))
