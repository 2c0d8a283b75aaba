"""A convolution with an eval-mode batch norm in the direct kernel's epilogue.

There is no cuDNN variant: it would launch the same kernels as the two separate ops.
"""

from typing import Any

from ...problems import ConvBnInferenceProblem
from .. import Kernel
from . import load_extension, make_struct
from .conv import list_forward_plans
from .launch import make_forward_routine, make_native_kernel


def _make_kernel(name: str, problem: ConvBnInferenceProblem, plan: Any) -> Kernel:
    activation = getattr(load_extension().Activation, problem.activation)
    options = make_struct(
        "FoldedNorm", eps=problem.eps, activation=activation, negative_slope=problem.negative_slope
    )
    native_kernel = make_native_kernel("conv_bn_inference_forward", problem, plan, options)
    return Kernel(name, make_forward_routine(native_kernel, problem))


def forward(problem: ConvBnInferenceProblem) -> list[Kernel]:
    plans = list_forward_plans(problem) if problem.has_statistics else {}
    return [_make_kernel(name, problem, plan) for name, plan in plans.items()]
