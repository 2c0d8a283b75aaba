"""Transposed convolution on any backend's conv kernels.

Its forward pass is the adjoint conv's input gradient, and its input gradient is that conv's forward
pass. Its weight gradient is that conv's, with the input and the incoming gradient swapped.
"""

import functools
import operator

import torch
from torch import Tensor

from ..executor import Buffer, Buffers, ProgramBuilder, Routine
from ..problems import BackwardConfig, ConvTransposeProblem
from . import Kernel, list_kernels


def forward(backend: str, problem: ConvTransposeProblem) -> list[Kernel]:
    adjoint = problem.make_adjoint_conv()
    config = BackwardConfig((True, False, False), adjoint.output)

    def adapt_kernel(kernel: Kernel) -> Kernel:
        def emit(
            builder: ProgramBuilder, x: Buffer, weight: Buffer, bias: Buffer | None
        ) -> Buffers:
            # The adjoint's input is not read, but cuDNN takes its shape from a tensor.
            placeholder = builder.allocate(None if backend == "cpu" else problem.output)
            specs = adjoint.select_gradient_specs(config.output_mask)
            y = builder.run(kernel.run, (x, placeholder, weight, None), specs)[0]
            if bias is not None:
                spec = bias.spec.reshape((*bias.spec.shape, 1, 1))
                column = builder.call(operator.methodcaller("view", spec.shape), bias, result=spec)
                builder.call(Tensor.add_, y, column)
            return y, None

        return kernel._replace(run=Routine(problem.device, emit))

    candidates = list_kernels(backend, adjoint, config)
    if backend == "cpu" and problem.training:
        # Inexact kernels round equal windows differently, which would break a max-pool's ties.
        candidates = [kernel for kernel in candidates if kernel.exact]
    return [adapt_kernel(kernel) for kernel in candidates]


def backward(backend: str, problem: ConvTransposeProblem, config: BackwardConfig) -> list[Kernel]:
    dx_spec, dweight_spec, dbias_spec = problem.select_gradient_specs(config.output_mask)
    adjoint = problem.make_adjoint_conv()
    # Without `dtype`, autocast would return float32.
    sum_per_channel = functools.partial(torch.sum, dim=(0, 2, 3), dtype=problem.dtype)

    def combine_kernels(dx_kernel: Kernel, dweight_kernel: Kernel) -> Kernel:
        def emit(builder: ProgramBuilder, grad: Buffer, x: Buffer, weight: Buffer) -> Buffers:
            dx = dweight = dbias = None
            if dx_spec:
                dx, _ = builder.run(dx_kernel.run, (grad, weight, None), (dx_spec, None))
            if dweight_spec:
                specs = None, dweight_spec, None
                _, dweight, _ = builder.run(dweight_kernel.run, (x, grad, weight, None), specs)
            if dbias_spec:
                dbias = builder.call(sum_per_channel, grad, result=dbias_spec)
            return dx, dweight, dbias

        return Kernel(
            " & ".join(dict.fromkeys((dx_kernel.name, dweight_kernel.name))),
            Routine(problem.device, emit),
            dx_kernel.exact and dweight_kernel.exact,
            dx_kernel.is_faster_than_aten and dweight_kernel.is_faster_than_aten,
        )

    passes = []
    if dx_spec or not dweight_spec:
        passes.append(list_kernels(backend, problem.make_adjoint_conv(training=False)))
    if dweight_spec:
        passes.append(
            list_kernels(backend, adjoint, BackwardConfig((False, True, False), adjoint.output))
        )
    ranked = [sorted(each, key=lambda kernel: not kernel.is_faster_than_aten) for each in passes]
    return [combine_kernels(pair[0], pair[-1]) for pair in zip(*ranked, strict=False)]
