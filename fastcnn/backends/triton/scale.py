"""Plans the launches of the broadcast multiply and add."""

from torch import Tensor

from ...problems import BackwardConfig, ScaleProblem, Tensors
from ...triton_kernels import affine
from .. import Kernel
from .affine import AffineLauncher, is_any_present, list_backward_kernels


def forward(problem: ScaleProblem) -> list[Kernel]:
    launcher = AffineLauncher(problem, "none", 0, *problem.factor_strides)
    launch = launcher.make_pass(affine.write_output, *launcher.get_scalars())
    output_spec = problem.output

    def run(*operands: Tensor | None) -> Tensors:
        y = output_spec.empty()
        launch(*operands, y, None)
        return y, None

    return [Kernel("triton/scale", run)]


def backward(problem: ScaleProblem, config: BackwardConfig) -> list[Kernel]:
    launcher = AffineLauncher(problem, "none", 0, *problem.factor_strides)
    sum_gradients = launcher.make_pass(affine.sum_gradients, *launcher.get_scalars())
    reduce_to_scale, reduce_to_shift = map(
        launcher.make_parameter_reduction, problem.factor_strides
    )
    reads_x, reads_scale = problem.get_read_operands(config.output_mask)

    def run(grad: Tensor, x: Tensor | None, scale: Tensor | None, *others: Tensor | None) -> None:
        *saved, dx, dscale, dshift, dresidual = others
        partials = launcher.partials.empty() if is_any_present(dscale, dshift) else None
        # A launch must get None at the same indices on every call.
        x, scale = x if reads_x else None, scale if reads_scale else None
        sum_gradients(grad, x, scale, *saved, dx, dresidual, partials)
        if dscale is not None:
            reduce_to_scale(partials, dscale, None)
        if dshift is not None:
            reduce_to_shift(partials, None, dshift)

    return list_backward_kernels(problem, config, run)
