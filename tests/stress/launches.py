"""Intercepts each launch of a native kernel."""

import contextlib
from unittest import mock

import torch

from fastcnn import dispatch
from fastcnn.executor import ProgramBuilder, Routine


@contextlib.contextmanager
def wrap_launches(wrapper):
    """Programs built in this block call `wrapper(launch)` where they would call `launch()`."""
    record_launch, build_launches = ProgramBuilder.launch, ProgramBuilder.build_launches

    def record_wrapped(builder, kernel, *operands):
        routine = Routine(builder.device, lambda inner, *b: record_launch(inner, kernel, *b) or ())

        def run_wrapped(*tensors):
            wrapper(lambda: routine(*tensors))

        run_wrapped.kernel = kernel
        builder.call(run_wrapped, *operands)

    def build_unwrapped(builder):
        """The launches inside a batch-tiled kernel cannot be callbacks."""
        builder._operations = [
            operation._replace(target=operation.target.kernel, is_native=True)
            for operation in builder._operations
        ]
        return build_launches(builder)

    dispatch.clear()
    with (
        mock.patch.object(ProgramBuilder, "launch", record_wrapped),
        mock.patch.object(ProgramBuilder, "build_launches", build_unwrapped),
    ):
        yield
    dispatch.clear()


def use_kernel_threads(thread_count):
    """Leaves torch's own thread count alone, which keeps the float64 references quick."""
    return mock.patch.object(torch, "get_num_threads", lambda: thread_count)
