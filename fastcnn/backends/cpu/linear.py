"""Linear layers on the CPU."""

from ...problems import BackwardConfig, ConvProblem, LinearProblem
from .. import Kernel
from . import conv_costs, make_native_kernel
from .launch import make_backward_routine, make_separable_kernel


def _make_packed_kernel(problem: LinearProblem) -> Kernel:
    """The rows are the pixels of a 1x1 conv, whose kernel can pack its weights in advance."""
    conv = ConvProblem(
        device=problem.device,
        dtype=problem.dtype,
        batch_size=1,
        training=False,
        in_channels=problem.in_features,
        input_size=(1, problem.batch_size),
        out_channels=problem.out_features,
        kernel_size=(1, 1),
        has_bias=problem.has_bias,
        epilogue="relu" if problem.relu else "none",
        input_channels_last=True,
        output_channels_last=True,
    )
    native_kernel = make_native_kernel("nhwc_forward", conv, method="direct", norm="none")
    return make_separable_kernel("cpu/direct", native_kernel, problem, format_key="linear")


def forward(problem: LinearProblem) -> list[Kernel]:
    gemm = make_separable_kernel("cpu/gemm", make_native_kernel("linear_forward", problem), problem)
    if problem.has_constant_weights and conv_costs.is_packed_linear_faster(problem):
        return [_make_packed_kernel(problem), gemm]
    return [gemm]


def backward(problem: LinearProblem, config: BackwardConfig) -> list[Kernel]:
    routine = make_backward_routine(make_native_kernel("linear_backward", problem), problem, config)
    return [Kernel("cpu/gemm", routine)]
