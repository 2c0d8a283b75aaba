"""Passes batch statistics from a conv's epilogue to the batch norm that follows it in a program.

The two ops stay separate problems, so each keeps its own candidates and autotuning result. The conv
gathers the statistics only if the norm's kernel requests them.
"""

from dataclasses import dataclass
from typing import Any

import torch

from ...executor import Buffer, Buffers, ProgramBuilder, Routine
from ...problems import ConvProblem, Tensors
from ...problems.norm import NORM_OPERAND_NAMES
from .. import Kernel

_FLOATS_PER_MOMENTS = 4  # See csrc/cuda/common/moments.cuh.


@dataclass(eq=False, slots=True)
class MomentsBuffer(Buffer):
    """It has a row for each of the conv's blocks. Unless requested, it is a null operand."""

    is_requested: bool = False

    def __bool__(self) -> bool:
        return self.is_requested


@dataclass(eq=False, slots=True, kw_only=True)
class BufferWithMoments(Buffer):
    moments: MomentsBuffer


def feeds_batch_norm(problem: ConvProblem) -> bool:
    return problem.allow_inexact_zeros and problem.epilogue == "none"


def can_gather(problem: ConvProblem, kernel: Kernel) -> bool:
    """Whether the forward kernel's output is a `BufferWithMoments`."""
    is_direct = kernel.name.startswith("cuda/direct")
    return is_direct and problem.op_name == "conv" and feeds_batch_norm(problem)


def allocate_with_moments(problem: ConvProblem, moments_per_channel: int) -> BufferWithMoments:
    """Returns the conv's output."""
    shape = moments_per_channel, problem.out_channels, _FLOATS_PER_MOMENTS
    moments = MomentsBuffer(problem.make_spec(*shape, dtype=torch.float32), is_allocated=True)
    return BufferWithMoments(problem.output, is_allocated=True, moments=moments)


def request_moments(x: Buffer | None) -> Buffer | None:
    """Returns the moments of `x`, if the kernel that writes `x` can gather them."""
    if not isinstance(x, BufferWithMoments):
        return None
    x.moments.is_requested = True
    return x.moments


def run_conv_and_norm(conv: Kernel, norm: Kernel, operands: Tensors) -> tuple[Any, ...]:
    """Runs both in one program. `norm` has no parameters, residual or running statistics.

    Returns the conv's output, the norm's results, and whether the conv gathered moments.
    """
    assert isinstance(conv.run, Routine)
    outputs = []

    def emit(builder: ProgramBuilder, *buffers: Buffer | None) -> Buffers:
        outputs.append(builder.run(conv.run, buffers, ())[0])
        arguments = outputs[0], *[None] * (len(NORM_OPERAND_NAMES) - 1)
        return outputs[0], *builder.run(norm.run, arguments, ())

    return *Routine(conv.run.device, emit)(*operands), outputs[0].moments.is_requested
