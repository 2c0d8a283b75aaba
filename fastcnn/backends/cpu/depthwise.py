"""Depthwise convolution and convolution with small groups, with one channel per SIMD lane."""

from ...problems import BackwardConfig, ConvProblem
from .. import Kernel
from . import get_vector_width, make_native_kernel
from .launch import get_conv_format_key, make_backward_routine, make_separable_kernel

NAME = "cpu/depthwise"

# With fewer channels most lanes would be unused, and cpu/patches is faster.
_MIN_CHANNELS = 4


def is_supported(problem: ConvProblem) -> bool:
    if problem.in_channels != problem.out_channels or problem.in_channels < _MIN_CHANNELS:
        return False
    group_width = problem.in_channels // problem.groups
    # Larger groups repeat the depthwise microkernel, so they need a sliding-window one.
    return group_width == 1 or (
        group_width in (2, 4, 8)
        and group_width < get_vector_width() <= problem.in_channels
        and problem.kernel_size in ((3, 3), (5, 5), (7, 7))
        and problem.stride in ((1, 1), (2, 2))
        and problem.dilation == (1, 1)
    )


def forward(problem: ConvProblem, norm: str) -> list[Kernel]:
    return [
        make_separable_kernel(
            NAME,
            make_native_kernel("depthwise_forward", problem, norm=norm),
            problem,
            get_conv_format_key(problem),
        )
    ]


def backward(problem: ConvProblem, config: BackwardConfig) -> list[Kernel]:
    launch = make_native_kernel(
        "depthwise_backward", problem, grad_channels_last=config.grad.strides[1] == 1
    )
    return [Kernel(NAME, make_backward_routine(launch, problem, config))]
