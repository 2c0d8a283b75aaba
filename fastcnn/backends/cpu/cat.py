"""Concatenation along the channels on the CPU."""

import math

from ...executor import Buffer, Buffers, ProgramBuilder, Routine
from ...problems import CatProblem
from .. import Kernel
from . import make_native_kernel


def forward(problem: CatProblem) -> list[Kernel]:
    """A strided output becomes a slice of the result: see `runtime/in_place_cat.py`."""
    pixel_count = math.prod(problem.input_size)
    channel_stride = 1 if problem.channels_last else pixel_count
    row_count = problem.batch_size * pixel_count // channel_stride
    row_stride = sum(problem.channel_counts) * channel_stride
    copies = {
        channels: make_native_kernel(
            "cat",
            problem,
            row_count=row_count,
            row_size=channels * channel_stride,
            row_stride=row_stride,
        )
        for channels in set(problem.channel_counts)
    }

    def emit(builder: ProgramBuilder, *inputs: Buffer) -> Buffers:
        output, offset = builder.allocate(problem.output, problem.slack_bytes), 0
        for buffer, channels in zip(inputs, problem.channel_counts, strict=True):
            if buffer.is_strided_output:
                buffer.base, buffer.offset = output, offset
            else:
                spec = output.spec._replace(shape=buffer.spec.shape)
                builder.launch(copies[channels], buffer, Buffer(spec, base=output, offset=offset))
            offset += channels * channel_stride * problem.dtype.itemsize
        return output, None

    return [Kernel("cpu/cat", Routine(problem.device, emit), is_batch_separable=True)]
