"""A conv and batch norm whose input or output is deferred: see csrc/cpu/conv/deferred_norm.h."""

from typing import Any

from torch import Tensor

from ...executor import Buffer, Buffers, ProgramBuilder, Routine
from ...problems import BackwardConfig, DeferredNormProblem, NormProblem
from .. import Kernel
from . import conv, conv_bn_training, make_native_kernel


def _get_input_options(norm: NormProblem | None) -> dict[str, Any]:
    if norm is None:
        return {}
    names = "activation", "negative_slope"
    return {"input_deferred": True} | {name: getattr(norm, name) for name in names}


def forward(problem: DeferredNormProblem) -> list[Kernel]:
    plain = problem.plain
    name, conv_kernel = conv.make_deferring_kernel(
        plain.conv, None, **_get_input_options(problem.input_norm)
    )
    routine = conv_bn_training.make_forward_routine(problem, plain.norm, conv_kernel, True)
    return [Kernel(name, routine)]


def backward(problem: DeferredNormProblem, config: BackwardConfig) -> list[Kernel]:
    plain = problem.plain
    conv_config = BackwardConfig(config.output_mask[:3], plain.conv.output)
    options = _get_input_options(problem.input_norm) | {"output_deferred": problem.output_deferred}
    name, conv_kernel = conv.make_deferring_kernel(plain.conv, conv_config, **options)
    specs = problem.select_gradient_specs(config.output_mask)

    def emit_conv(builder: ProgramBuilder, *arguments: Buffer | None) -> Buffers:
        gradients = tuple(map(builder.allocate, specs[:3]))
        builder.launch(conv_kernel, *arguments, *gradients)
        return gradients

    if not problem.output_deferred:
        routine = Routine(problem.device, emit_conv)
        return [conv_bn_training.prepend_norm(plain, config, Kernel(name, routine))]
    norm_kernel = make_native_kernel("deferred_norm_backward", plain.norm)

    def emit(
        builder: ProgramBuilder, grad: Buffer, x: Buffer, weight: Buffer, z: Buffer, *saved: Buffer
    ) -> Buffers:
        # Both kernels overwrite the gradient. Only a second derivative passes one from autograd.
        if not grad.is_allocated or grad.may_be_aliased:
            grad = builder.call(Tensor.clone, grad, result=grad.spec)
        dscale, dshift = map(builder.allocate, specs[3:5])
        builder.launch(norm_kernel, grad, z, *saved, None, dscale, dshift)
        return *emit_conv(builder, grad, x, weight, z), dscale, dshift, None, None, None

    return [Kernel(name, Routine(problem.device, emit))]
