"""Converts the sliding window of a convolution or a pool to the kernels' `Axis`."""

from ...problems import ConvProblem, Pair, PoolProblem
from ...triton_kernels.indexing import Axis


def make_axes(problem: ConvProblem | PoolProblem, output_size: Pair) -> tuple[Axis, Axis]:
    pairs = (problem.input_size, output_size, problem.kernel_size, problem.stride, problem.padding)
    h, w = (Axis(*values) for values in zip(*pairs, problem.dilation, strict=True))
    return h, w
