"""A linear layer runs as a 1x1 convolution of 1x1 images, which has the same memory."""

from ...problems import BackwardConfig, ConvProblem, LinearProblem
from .. import Kernel
from . import conv


def forward(problem: LinearProblem) -> list[Kernel]:
    return conv.list_forward_kernels(_to_conv_problem(problem), problem.output)


def backward(problem: LinearProblem, config: BackwardConfig) -> list[Kernel]:
    pointwise = _to_conv_problem(problem)
    config = config._replace(grad=pointwise.output)
    return conv.list_backward_kernels(pointwise, config, problem.input, problem.weight)


def _to_conv_problem(problem: LinearProblem) -> ConvProblem:
    return ConvProblem(
        device=problem.device,
        dtype=problem.dtype,
        batch_size=problem.batch_size,
        training=problem.training,
        in_channels=problem.in_features,
        input_size=(1, 1),
        out_channels=problem.out_features,
        kernel_size=(1, 1),
        has_bias=problem.has_bias,
        epilogue="relu" if problem.relu else "none",
        tf32=problem.tf32,
    )
