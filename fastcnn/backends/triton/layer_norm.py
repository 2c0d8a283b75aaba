"""Plans the launches of a layer norm."""

from typing import Any

from torch import Tensor

from ...problems import BackwardConfig, LayerNormProblem, Tensors
from ...triton_kernels import affine, layer_norm
from ...triton_kernels.channel_tiles import NormTile
from .. import Kernel
from .affine import WARPS, AffineLauncher, is_any_present, list_backward_kernels
from .launch import Launch, ceil_div, get_block_size

_PLANAR_TILE_PIXELS = 32  # In NCHW, a warp reads this many adjacent pixels of a channel.


def _make_pixel_launch(kernel: Any, launcher: AffineLauncher, *scalars: float) -> Launch:
    geometry, size = launcher.geometry, min(2 * launcher.count_elements_per_load(), 1024)
    min_pixels = get_block_size(geometry.inner, 1, _PLANAR_TILE_PIXELS)
    channels = get_block_size(geometry.channels, 1, size // min_pixels)
    pixels = get_block_size(geometry.pixels, 1, size // channels)
    grid = (launcher.problem.batch_size * ceil_div(geometry.pixels, pixels),)
    tile = NormTile(pixels, channels, pixels, 1, WARPS)
    return launcher.make_launch(kernel, grid, tile, *launcher.get_scalars(), *scalars)


def forward(problem: LayerNormProblem) -> list[Kernel]:
    launcher = AffineLauncher(problem, "pixel", problem.pixels)
    launch = _make_pixel_launch(layer_norm.forward, launcher, float(problem.eps))
    output_spec, saved_spec = problem.output, problem.saved

    def run(*operands: Tensor | None) -> Tensors:
        y, stats = output_spec.empty(), saved_spec.empty() if saved_spec else None
        launch(*operands, y, stats)
        return y, stats

    return [Kernel("triton/layer_norm", run)]


def backward(problem: LayerNormProblem, config: BackwardConfig) -> list[Kernel]:
    launcher = AffineLauncher(problem, "pixel", problem.pixels)
    write_dx = _make_pixel_launch(layer_norm.write_input_gradient, launcher)
    sum_gradients = launcher.make_pass(affine.sum_gradients, *launcher.get_scalars())
    reduce_to_parameters = launcher.make_parameter_reduction((0, 1))

    def run(*tensors: Tensor | None) -> None:
        *arguments, dx, dweight, dbias, dresidual = tensors
        if dx is not None:
            write_dx(*arguments, dx)
        partials = launcher.partials.empty() if is_any_present(dweight, dbias) else None
        if is_any_present(partials, dresidual):
            sum_gradients(*arguments, None, dresidual, partials)
        if partials is not None:
            reduce_to_parameters(partials, dweight, dbias)

    return list_backward_kernels(problem, config, run)
