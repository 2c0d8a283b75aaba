"""Convolution on the CPU: every algorithm that supports a problem, by estimated cost."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch

from ...executor import Buffer, Buffers, ProgramBuilder, Routine
from ...problems import BackwardConfig, ConvBnInferenceProblem, ConvProblem
from .. import Kernel
from . import conv_costs, depthwise, get_vector_width, make_native_kernel
from .conv_costs import Estimate, Passes
from .launch import get_conv_format_key, make_backward_routine, make_separable_kernel

# Each thread packs at least one output pixel's receptive field, with 32-bit offsets.
_MAX_PACKED_VECTORS = 1 << 22
# Each thread accumulates a private float64 copy of the weight gradient.
_MAX_POINTWISE_WEIGHTS = 1 << 18


# How a forward plan fuses a following batch norm: see csrc/cpu/conv/batch_norm_fusion.h.
Norm = Literal["none", "folded", "compute_statistics"]


class _Algorithm(NamedTuple):
    name: str
    estimate: Callable[[ConvProblem, Passes], Estimate]
    plan_prefix: str = "nhwc"  # Of its C++ plans. The default is csrc/cpu/conv/nhwc.
    variant: str | None = None
    tile: int = 0
    exact: bool = True

    def make_plan(self, direction: str, problem: ConvProblem, **options: object) -> Any:
        name = f"{self.plan_prefix}_{direction}"
        if self.plan_prefix == "linear":
            options["in_features"] = problem.in_channels * math.prod(problem.kernel_size)
            options |= {"out_features": problem.out_channels, "relu": problem.epilogue == "relu"}
        return make_native_kernel(name, problem, method=self.variant, tile=self.tile, **options)


def _make_winograd(name: str, tile: int, exact: bool) -> _Algorithm:
    estimate = functools.partial(conv_costs.estimate_winograd, tile)
    return _Algorithm(name, estimate, variant="winograd", tile=tile, exact=exact)


PATCHES = _Algorithm("cpu/patches", conv_costs.estimate_patches, "conv")  # One patch per lane.
_POINTWISE = _Algorithm("cpu/pointwise", conv_costs.estimate_pointwise, "pointwise")
_DENSE = _Algorithm("cpu/gemm", conv_costs.estimate_dense, "linear")
_DIRECT = _Algorithm("cpu/direct", conv_costs.estimate_direct, variant="direct")
_SPARSE = _Algorithm("cpu/sparse", conv_costs.estimate_sparse, variant="sparse")
_WINOGRAD = {
    (3, 3): [_make_winograd("cpu/winograd2", 2, True), _make_winograd("cpu/winograd4", 4, False)],
    (5, 5): [_make_winograd("cpu/winograd2x5", 2, False)],
    (1, 3): [
        _make_winograd("cpu/winograd2_row", 2, True),
        _make_winograd("cpu/winograd4_row", 4, False),
    ],
    (1, 5): [_make_winograd("cpu/winograd4x5_row", 4, False)],
    (1, 7): [_make_winograd("cpu/winograd2x7_row", 2, False)],
}
# These can neither compute batch statistics nor apply a folded batch norm.
WITHOUT_NORM = (PATCHES.name, _POINTWISE.name, _DENSE.name)
# Separate algorithms for the two gradients both read grad_output, so they must be this much faster.
_MAX_SPLIT_COST_RATIO = 0.85


def _supports_patches(problem: ConvProblem) -> bool:
    axes = zip(problem.kernel_size, problem.dilation, problem.stride, strict=True)
    receptive_field = math.prod(
        dilation * (kernel - 1) + 1 + (stride if problem.has_pool else 0)
        for kernel, dilation, stride in axes
    )
    return (
        problem.in_channels + 1
    ) * receptive_field + 4 * problem.out_channels <= _MAX_PACKED_VECTORS


def _supports_pointwise(problem: ConvProblem, grad_channels_last: bool) -> bool:
    is_1x1 = (problem.kernel_size, problem.padding) == ((1, 1), (0, 0))
    is_1x1 &= problem.stride in ((1, 1), (2, 2))
    is_nchw = not (
        problem.input_channels_last or problem.output_channels_last or grad_channels_last
    )
    fits_memory = problem.weight.numel <= _MAX_POINTWISE_WEIGHTS
    return is_1x1 and is_nchw and fits_memory and not problem.has_pool


def _is_dense(problem: ConvProblem) -> bool:
    """Return whether a filter has the size and layout of an image, as in a linear layer."""
    covers_input = (problem.kernel_size, problem.padding, problem.groups) == (
        problem.input_size,
        (0, 0),
        1,
    )
    is_layout_independent = problem.kernel_size == (1, 1) or problem.in_channels == 1
    return covers_input and (
        is_layout_independent or problem.input_channels_last == problem.weight_channels_last
    )


def _list_winograd_algorithms(problem: ConvProblem, passes: Passes) -> list[_Algorithm]:
    group_width = min(problem.in_channels, problem.out_channels) // problem.groups
    is_row = problem.kernel_size[0] == 1
    if (
        not problem.stride == problem.dilation == (1, 1)
        or (problem.groups > 1 and group_width == 1)
        or (is_row and problem.has_pool)  # A tile must hold whole pooling windows.
    ):
        return []
    # The large tiles round equal windows differently, which would break a max-pool's ties.
    allows_large_tiles = problem.allow_inexact_zeros or not (passes.forward and problem.training)
    # With a small image or few channels, their rounding error is large relative to the result.
    first_axis = 1 if is_row else 0
    allows_large_tiles &= min(problem.input_size[first_axis:]) > problem.kernel_size[1]
    allows_large_tiles &= min(*problem.conv_size[first_axis:], group_width) >= 4
    algorithms = _WINOGRAD.get(problem.kernel_size, ())
    return [algorithm for algorithm in algorithms if algorithm.exact or allows_large_tiles]


def _is_grad_channels_last(config: BackwardConfig) -> bool:
    return config.grad.strides[1] == 1


def _list_algorithms(
    problem: ConvProblem, passes: Passes, grad_channels_last: bool = False
) -> list[tuple[_Algorithm, Estimate]]:
    return _rank_algorithms(problem, passes, grad_channels_last, get_vector_width())


@functools.lru_cache(maxsize=256)  # Planning asks several times for each problem.
def _rank_algorithms(
    problem: ConvProblem, passes: Passes, grad_channels_last: bool, _vector_width: int
) -> list[tuple[_Algorithm, Estimate]]:
    """Sort the supported algorithms by cost, with those that are faster than ATen first."""
    algorithms = [_DIRECT]
    if _is_dense(problem):
        algorithms.append(_DENSE)
    if _supports_pointwise(problem, grad_channels_last):
        algorithms.append(_POINTWISE)
    if _supports_patches(problem):
        algorithms.append(PATCHES)
        if problem.epilogue == "max" and problem.groups == 1 and not passes.forward:
            algorithms.append(_SPARSE)
    algorithms += _list_winograd_algorithms(problem, passes)
    estimated = [(algorithm, algorithm.estimate(problem, passes)) for algorithm in algorithms]
    return sorted(estimated, key=lambda pair: (not pair[1].is_faster_than_aten, pair[1].cycles))


def _list_forward_algorithms(problem: ConvProblem, norm: Norm) -> list[tuple[_Algorithm, Estimate]]:
    algorithms = _list_algorithms(problem, Passes(forward=True))
    if norm != "folded":
        return algorithms
    # Those that cost more than the best one and a separate pass are not worth fusing.
    max_cycles = algorithms[0][1].cycles + conv_costs.estimate_affine_pass(problem)
    return [
        (algorithm, Estimate(cycles, is_faster and cycles <= max_cycles))
        for algorithm, (cycles, is_faster) in algorithms
        if algorithm.name not in WITHOUT_NORM
    ]


def has_faster_kernel(problem: ConvProblem, config: BackwardConfig | None = None) -> bool:
    """Whether `forward` or `backward` lists a kernel that beats ATen. This builds no plan."""
    if depthwise.is_supported(problem):
        return True
    if config is None:
        norm: Norm = "folded" if isinstance(problem, ConvBnInferenceProblem) else "none"
        algorithms = _list_forward_algorithms(problem, norm)
    else:
        passes = Passes(False, *config.output_mask[:2])
        algorithms = _list_algorithms(problem, passes, _is_grad_channels_last(config))
    return any(estimate.is_faster_than_aten for _, estimate in algorithms)


def forward(problem: ConvProblem, norm: Norm = "none") -> list[Kernel]:
    if depthwise.is_supported(problem):
        return depthwise.forward(problem, norm)

    def make_kernel(algorithm: _Algorithm, estimate: Estimate, pixel_stride: int = 0) -> Kernel:
        kernel = make_separable_kernel(
            algorithm.name,
            algorithm.make_plan("forward", problem, norm=norm, output_pixel_stride=pixel_stride),
            problem,
            None if algorithm in (_POINTWISE, _DENSE) else get_conv_format_key(problem),
            exact=algorithm.exact,
            is_faster_than_aten=estimate.is_faster_than_aten,
        )
        if algorithm.plan_prefix != "nhwc" or not _allows_strided_output(problem, norm):
            return kernel
        return kernel._replace(make_strided=lambda n: make_kernel(algorithm, estimate, n).run)

    return [make_kernel(*pair) for pair in _list_forward_algorithms(problem, norm)]


def _allows_strided_output(problem: ConvProblem, norm: Norm) -> bool:
    """A mask and a residual share the output's strides, and backward kernels read dense tensors."""
    has_mask = problem.training and problem.epilogue != "none"
    return not (has_mask or getattr(problem, "has_residual", False) or norm == "compute_statistics")


def get_backward_options(config: BackwardConfig) -> dict[str, bool]:
    names = "needs_dx", "needs_dweight", "needs_dbias"
    options = dict(zip(names, config.output_mask, strict=True))
    return options | {"grad_channels_last": _is_grad_channels_last(config)}


def _make_backward_kernel(
    problem: ConvProblem, config: BackwardConfig, algorithm: _Algorithm, estimate: Estimate
) -> Kernel:
    launch = algorithm.make_plan("backward", problem, **get_backward_options(config))
    run = make_backward_routine(launch, problem, config)
    return Kernel(algorithm.name, run, algorithm.exact, estimate.is_faster_than_aten)


def _list_split_kernels(
    problem: ConvProblem, config: BackwardConfig, baseline: Estimate
) -> list[Kernel]:
    """Combine the best algorithm of each gradient, if that is faster than one for both."""
    best_for_input = _list_algorithms(
        problem, Passes(input_gradient=True), _is_grad_channels_last(config)
    )[0]
    best_for_weight = _list_algorithms(
        problem, Passes(weight_gradient=True), _is_grad_channels_last(config)
    )[0]
    cycles = best_for_input[1].cycles + best_for_weight[1].cycles
    if (
        not (best_for_input[1].is_faster_than_aten and best_for_weight[1].is_faster_than_aten)
        or best_for_input[0] == best_for_weight[0]
    ):
        return []
    if baseline.is_faster_than_aten and cycles > _MAX_SPLIT_COST_RATIO * baseline.cycles:
        return []
    input_kernel = _make_backward_kernel(
        problem, config._replace(output_mask=(True, False, False)), *best_for_input
    )
    weight_request = config._replace(output_mask=(False, *config.output_mask[1:]))
    weight_kernel = _make_backward_kernel(problem, weight_request, *best_for_weight)

    def emit(builder: ProgramBuilder, *arguments: Buffer | None) -> Buffers:
        _, dweight, dbias = builder.run(weight_kernel.run, arguments, problem.operands)
        return builder.run(input_kernel.run, arguments, problem.operands)[0], dweight, dbias

    name = f"{input_kernel.name} & {weight_kernel.name}"
    return [Kernel(name, Routine(problem.device, emit), input_kernel.exact and weight_kernel.exact)]


def backward(problem: ConvProblem, config: BackwardConfig) -> list[Kernel]:
    if depthwise.is_supported(problem):
        return depthwise.backward(problem, config)
    needs_dx, needs_dweight, _ = config.output_mask
    algorithms = _list_algorithms(
        problem, Passes(False, needs_dx, needs_dweight), _is_grad_channels_last(config)
    )
    split_kernels = (
        _list_split_kernels(problem, config, algorithms[0][1]) if needs_dx and needs_dweight else []
    )
    return split_kernels + [_make_backward_kernel(problem, config, *pair) for pair in algorithms]


def supports_deferred_norms(problem: ConvProblem, output_mask: tuple[bool, ...]) -> bool:
    """Whether the fastest kernels of both passes can read and write deferred tensors."""
    if depthwise.is_supported(problem):
        return True
    both_passes = Passes(forward=True), Passes(False, *output_mask[:2])
    best = (_list_algorithms(problem, passes, True)[0][0] for passes in both_passes)
    return all(algorithm.plan_prefix == "nhwc" for algorithm in best)


def make_deferring_kernel(
    problem: ConvProblem, config: BackwardConfig | None, **options: object
) -> tuple[str, object]:
    """Return the name and the native kernel of the best algorithm for deferred tensors."""
    if config is None:
        direction, passes = "forward", Passes(forward=True)
        options["norm"] = "compute_statistics"
    else:
        direction, passes = "backward", Passes(False, *config.output_mask[:2])
        options |= get_backward_options(config)
    if depthwise.is_supported(problem):
        return depthwise.NAME, make_native_kernel(f"depthwise_{direction}", problem, **options)
    algorithms = (algorithm for algorithm, _ in _list_algorithms(problem, passes, True))
    algorithm = next(each for each in algorithms if each.plan_prefix == "nhwc")
    return algorithm.name, algorithm.make_plan(direction, problem, **options)


def supports_blocking(problem: ConvProblem) -> bool:
    return _supports_patches(problem) and not depthwise.is_supported(problem)


def estimate_step_cycles(
    problem: ConvProblem, output_mask: tuple[bool, ...], input_blocked: bool, output_blocked: bool
) -> float:
    """Return the cost of the forward and backward passes. It is infinite if unsupported."""
    needs_dx, needs_dweight, _ = output_mask
    both_passes = Passes(forward=True), Passes(False, needs_dx, needs_dweight)
    if not (input_blocked or output_blocked):
        best = (_list_algorithms(problem, passes)[0] for passes in both_passes)
        return sum(estimate.cycles for _, estimate in best)
    if not supports_blocking(problem):
        return math.inf
    estimates = [
        conv_costs.estimate_patches(problem, passes, input_blocked, output_blocked)
        for passes in both_passes
    ]
    if not all(estimate.is_faster_than_aten for estimate in estimates):
        return math.inf
    # Each thread takes whole blocks.
    images_per_round = torch.get_num_threads() * get_vector_width()
    padded_size = math.ceil(problem.batch_size / images_per_round) * images_per_round
    return sum(estimate.cycles for estimate in estimates) * padded_size / problem.batch_size
