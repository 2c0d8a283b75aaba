"""Plans the launches of a group norm."""

from typing import Any

from torch import Tensor

from ...problems import BackwardConfig, GroupNormProblem, Tensors
from ...triton_kernels import affine, group_norm
from ...triton_kernels.channel_tiles import NormTile
from .. import Kernel
from .affine import AffineLauncher, is_any_present, list_backward_kernels
from .launch import Launch, get_block_size


def _make_group_launch(
    kernel: Any, launcher: AffineLauncher, problem: GroupNormProblem, *scalars: float
) -> Launch:
    """One warp combines the sums of each group."""
    channels = get_block_size(problem.channels // problem.groups, 1, 64)
    tile = NormTile(1, channels, 1, 128 // channels, warps=1)
    grid = (problem.batch_size * problem.groups,)
    return launcher.make_launch(kernel, grid, tile, launcher.split_count, *scalars)


def forward(problem: GroupNormProblem) -> list[Kernel]:
    launcher = AffineLauncher(problem, "group", problem.groups)
    sum_moments = launcher.make_pass(group_norm.sum_channel_moments)
    combine = _make_group_launch(group_norm.combine_moments, launcher, problem, float(problem.eps))
    write_output = launcher.make_pass(affine.write_output, *launcher.get_scalars())
    output_spec, stats_spec = problem.output, problem.stats

    def run(x: Tensor, *others: Tensor | None) -> Tensors:
        partials, y, stats = launcher.partials.empty(), output_spec.empty(), stats_spec.empty()
        sum_moments(x, partials)
        combine(x, partials, stats)
        write_output(x, *others, y, stats)
        return y, stats if problem.training else None

    return [Kernel("triton/group_norm", run)]


def backward(problem: GroupNormProblem, config: BackwardConfig) -> list[Kernel]:
    launcher = AffineLauncher(problem, "group", problem.groups)
    sum_gradients = launcher.make_pass(affine.sum_gradients, *launcher.get_scalars())
    combine = _make_group_launch(group_norm.combine_gradient_sums, launcher, problem)
    write_dx = launcher.make_pass(group_norm.write_input_gradient, *launcher.get_scalars())
    reduce_to_parameters = launcher.make_parameter_reduction((0, 1))
    means_spec = problem.stats

    def run(*tensors: Tensor | None) -> None:
        *arguments, dx, dweight, dbias, dresidual = tensors
        _grad, _x, weight, *_ = arguments
        partials = launcher.partials.empty()
        sum_gradients(*arguments, None, dresidual, partials)
        if dx is not None:
            means = means_spec.empty()
            combine(weight, partials, means)
            write_dx(*arguments, means, dx)
        if is_any_present(dweight, dbias):
            reduce_to_parameters(partials, dweight, dbias)

    return list_backward_kernels(problem, config, run)
