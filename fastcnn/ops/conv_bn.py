"""activation(batch_norm(conv(x)) + residual) as one op, for inference and for training."""

import dataclasses
from typing import Any, NamedTuple

from torch import Tensor

from .. import backends
from ..backends.cpu import conv as cpu_conv
from ..dispatch import get_forced_backend
from ..problems import (
    ACTIVATIONS,
    Activation,
    BackwardConfig,
    ConvBnInferenceProblem,
    ConvBnTrainingProblem,
    ConvProblem,
    TensorSpec,
)
from ..runtime.dispatcher import dispatch_op
from ..runtime.guards import is_eager_mode
from ..runtime.op import Op, Options
from .arguments import are_compatible
from .conv import CONV, conv, get_conv_gradient_specs, parse_geometry
from .norm import NORM, activate, batch_norm
from .scale import scale as scale_channels


class ConvBnOptions(NamedTuple):
    stride: Any
    padding: Any
    dilation: Any
    groups: Any
    training: Any  # The batch norm uses the batch's statistics.
    momentum: Any
    eps: Any
    activation: Activation = "none"
    negative_slope: float = 0.0
    output_channels_last: bool | None = None
    has_norm: bool = True  # If not, `scale` and `shift` are those of `ops.scale`.


class ConvBn(Op):
    """Eager calls only, so it is not registered: tracers see the two ops."""

    tf32_setting = "conv"
    is_composite = True

    def parse_options(self, **arguments: Any) -> Options | None:
        raw = ConvBnOptions(**arguments)
        geometry = parse_geometry(raw.stride, raw.padding, raw.dilation, raw.groups)
        norm = NORM.parse_options(
            raw.training, raw.momentum, raw.eps, raw.activation, raw.negative_slope
        )
        if geometry is None or norm is None:
            return None
        numbers = norm.momentum, norm.eps, norm.activation, norm.negative_slope
        others = raw.output_channels_last, raw.has_norm
        return (ConvBnOptions(*geometry, raw.training, *numbers, *others),)

    def describe_conv(
        self,
        x: TensorSpec,
        weight: TensorSpec,
        bias: TensorSpec | None,
        options: ConvBnOptions,
        training: bool,
    ) -> ConvProblem | None:
        geometry = options.stride, options.padding, options.dilation, options.groups
        x, weight, bias = CONV.cast_specs((x, weight, bias))  # type: ignore[assignment]
        return CONV.describe(
            *(x, weight, bias, *geometry, "none", options.output_channels_last, options.training),
            training=training,
        )

    def run_fallback(self, *arguments: Any) -> Tensor:
        *tensors, options = arguments
        operands = dict(zip(self.operand_names, tensors, strict=True))
        geometry = options.stride, options.padding, options.dilation, options.groups
        y = conv(
            *(operands["x"], operands["weight"], operands["bias"], *geometry),
            output_channels_last=options.output_channels_last,
            allow_inexact_zeros=options.training is True,
        )
        if not options.has_norm:
            factors, residual = (operands["scale"], operands["shift"]), operands["residual"]
            activation = options.activation, options.negative_slope
            if all(factor is None for factor in factors):
                return activate(y, *activation, residual)
            return scale_channels(y, *factors, *activation, residual)
        return batch_norm(
            y,
            running_mean=operands["running_mean"],
            running_var=operands["running_var"],
            weight=operands["scale"],
            bias=operands["shift"],
            training=options.training,
            momentum=options.momentum,
            eps=options.eps,
            residual=operands["residual"],
            activation=options.activation,
            negative_slope=options.negative_slope,
        )

    def __call__(self, **arguments: Any) -> Tensor:
        """Takes the operands and the fields of `ConvBnOptions` by name."""
        tensors = tuple(arguments.pop(name, None) for name in self.operand_names)
        options = self.parse_options(**arguments) if is_eager_mode() else None
        if options is None:
            return self.run_fallback(*tensors, ConvBnOptions(**arguments))
        return dispatch_op(self, tensors, options)


def _has_faster_kernel(problem: ConvProblem, config: BackwardConfig | None = None) -> bool:
    backend = problem.device.type
    if backend not in ("cpu", "cuda") or get_forced_backend() not in (None, backend):
        return False
    if backend == "cpu" and backends.is_supported(backend, problem.device, problem.dtype):
        return cpu_conv.has_faster_kernel(problem, config)
    kernels = backends.list_kernels(backend, problem, config)
    return any(kernel.is_faster_than_aten for kernel in kernels)


class ConvBnInference(ConvBn):
    """The conv's epilogue applies any running statistics. It has no backward pass."""

    name = "conv_bn_inference"
    operand_names = (
        *("x", "weight", "bias", "running_mean", "running_var"),
        *("scale", "shift", "residual"),
    )
    problem_type = ConvBnInferenceProblem

    def describe(
        self,
        x: TensorSpec,
        weight: TensorSpec,
        bias: TensorSpec | None,
        running_mean: TensorSpec | None,
        running_var: TensorSpec | None,
        scale: TensorSpec | None,
        shift: TensorSpec | None,
        residual: TensorSpec | None,
        options: ConvBnOptions,
        *,
        training: bool,
    ) -> ConvBnInferenceProblem | None:
        conv_problem = self.describe_conv(x, weight, bias, options, training=False)
        if training or conv_problem is None:
            return None
        if options.has_norm and (running_mean is None or running_var is None or options.eps <= 0):
            return None
        if conv_problem.output_channels_last and conv_problem.output.is_layout_ambiguous:
            # torch's batch norm gives such a result NCHW strides.
            conv_problem = dataclasses.replace(conv_problem, output_channels_last=False)
        vectors = [spec for spec in (running_mean, running_var, scale, shift) if spec]
        if not (
            are_compatible(conv_problem.output, *vectors, residual)
            and all(spec.shape == (conv_problem.out_channels,) for spec in vectors)
            and (residual is None or residual.shape == conv_problem.output.shape)
            and options.activation in ACTIVATIONS
        ):
            return None
        problem = ConvBnInferenceProblem(
            **vars(conv_problem),
            eps=options.eps,
            has_statistics=options.has_norm,
            has_scale=scale is not None,
            has_shift=shift is not None,
            has_residual=residual is not None,
            activation=options.activation,
            negative_slope=options.negative_slope,
        )
        return problem if _has_faster_kernel(problem) else None


class ConvBnTraining(ConvBn):
    """The conv computes batch statistics as it stores its output. It runs on the CPU only."""

    name = "conv_bn_training"
    operand_names = (
        *("x", "weight", "bias", "scale", "shift", "residual"),
        *("running_mean", "running_var"),
    )
    problem_type = ConvBnTrainingProblem

    def describe(
        self,
        x: TensorSpec,
        weight: TensorSpec,
        bias: TensorSpec | None,
        scale: TensorSpec | None,
        shift: TensorSpec | None,
        residual: TensorSpec | None,
        running_mean: TensorSpec | None,
        running_var: TensorSpec | None,
        options: ConvBnOptions,
        *,
        training: bool,
    ) -> ConvBnTrainingProblem | None:
        conv_problem = self.describe_conv(x, weight, bias, options, training)
        if conv_problem is None or x.device.type != "cpu":
            return None
        norm_problem = NORM.describe(
            *(conv_problem.output, scale, shift, residual, running_mean, running_var, "batch"),
            *(options.momentum, options.eps, options.activation, options.negative_slope),
            training=training,
        )
        if norm_problem is None or not _has_faster_kernel(conv_problem):
            return None
        backward_config = BackwardConfig((True, True, conv_problem.has_bias), conv_problem.output)
        if training and not _has_faster_kernel(conv_problem, backward_config):
            return None
        shared = {
            name: getattr(conv_problem, name)
            for name in ("device", "dtype", "batch_size", "training")
        }
        return ConvBnTrainingProblem(**shared, conv=conv_problem, norm=norm_problem)

    def is_differentiable(self, output_mask: tuple[bool, ...]) -> bool:
        needs_dx, needs_dweight, _, *norm_mask = output_mask
        # If neither x nor weight requires a gradient, ATen does not save x.
        saves_input = needs_dx or needs_dweight or not any(output_mask)
        return saves_input and NORM.is_differentiable((True, *norm_mask))

    def get_gradient_specs(self, problem: Any, grad: TensorSpec) -> tuple[TensorSpec | None, ...]:
        return *get_conv_gradient_specs(problem.conv), *problem.norm.operands[1:]

    def get_passthrough_index(self, problem: Any) -> int | None:
        return self.operand_names.index("residual") if problem.norm.activation == "none" else None


conv_bn_inference, conv_bn_training = ConvBnInference(), ConvBnTraining()
