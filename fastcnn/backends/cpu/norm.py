"""Batch norm on the CPU."""

from ...executor import Buffer, Buffers, ProgramBuilder, Routine
from ...problems import BackwardConfig, NormProblem
from .. import Kernel
from . import make_native_kernel
from .launch import ForwardRoutine


def forward(problem: NormProblem) -> list[Kernel]:
    native_kernel = make_native_kernel("norm_forward", problem, has_precomputed_statistics=False)
    routine = ForwardRoutine(native_kernel, problem, result_index=len(problem.operands))
    return [Kernel("cpu/norm", routine, is_batch_separable=problem.statistics != "batch")]


def backward(
    problem: NormProblem, config: BackwardConfig, overwrites_x: bool = False
) -> list[Kernel]:
    native_kernel = make_native_kernel("norm_backward", problem)
    x_spec, weight_spec, bias_spec, residual_spec, *_ = problem.select_gradient_specs(
        config.output_mask
    )

    def emit(
        builder: ProgramBuilder, grad: Buffer, x: Buffer, *saved_tensors: Buffer | None
    ) -> Buffers:
        dx = x if overwrites_x else builder.allocate(x_spec)
        dweight, dbias = builder.allocate(weight_spec), builder.allocate(bias_spec)
        # The residual's gradient is written only if it cannot alias `grad` or `dx`.
        alias = grad if problem.activation == "none" else None
        alias = dx if problem.statistics == "none" else alias
        dresidual = None if alias else builder.allocate(residual_spec)
        builder.launch(native_kernel, grad, x, *saved_tensors, dx, dweight, dbias, dresidual)
        return dx, dweight, dbias, residual_spec and (dresidual or alias), None, None

    return [Kernel("cpu/norm", Routine(problem.device, emit))]
