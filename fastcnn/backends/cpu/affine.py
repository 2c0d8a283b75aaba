"""Lists the kernels of an op with a `SeparableAffineProblem`, from its two native plans."""

from ...executor import Buffer, ProgramBuilder
from ...problems import BackwardConfig
from ...problems.affine import SeparableAffineProblem
from .. import Kernel, norm_plans
from . import make_native_kernel
from .launch import ForwardRoutine


def list_forward_kernels(problem: SeparableAffineProblem, **options: object) -> list[Kernel]:
    native_kernel = make_native_kernel(f"{problem.op_name}_forward", problem, **options)
    routine = ForwardRoutine(native_kernel, problem, result_index=len(problem.operands))
    return [Kernel(f"cpu/{problem.op_name}", routine, is_batch_separable=True)]


def list_backward_kernels(
    problem: SeparableAffineProblem, config: BackwardConfig, **options: object
) -> list[Kernel]:
    native_kernel = make_native_kernel(f"{problem.op_name}_backward", problem, **options)

    def emit_launch(builder: ProgramBuilder, *buffers: Buffer | None) -> None:
        builder.launch(native_kernel, *buffers)

    routine = norm_plans.make_backward_routine(problem, config, emit_launch)
    return [Kernel(f"cpu/{problem.op_name}", routine)]
