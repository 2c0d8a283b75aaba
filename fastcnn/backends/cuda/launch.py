"""Describes the launch of a native CUDA kernel: its operands, and the buffers to allocate."""

import torch

from ...executor import Buffer, Buffers, ProgramBuilder, Routine
from ...problems import BackwardConfig, Problem, TensorSpec
from . import load_extension

_VECTOR_BYTES = 16


def make_native_kernel(name: str, problem: Problem, *structs: object) -> object:
    """Binds a launcher to its leading structs. The executor supplies addresses and the stream."""
    return getattr(load_extension(), name)(problem.device.index or 0, *structs)


def make_workspace_spec(
    problem: Problem, element_count: int, dtype: torch.dtype = torch.float32
) -> TensorSpec | None:
    """A workspace is uninitialised, and may share its memory with those of other launches."""
    return problem.make_spec(element_count, dtype=dtype) if element_count else None


def make_forward_routine(
    native_kernel: object, problem: Problem, *buffer_specs: TensorSpec | None
) -> Routine:
    """`native_kernel` takes the operands, the output, then a new buffer for each spec.

    If the problem has a saved tensor, that is the first of these buffers.
    """

    def emit(builder: ProgramBuilder, *operands: Buffer | None) -> Buffers:
        output, *buffers = map(builder.allocate, (problem.output, *buffer_specs))
        builder.launch(native_kernel, *operands, output, *buffers)
        return output, buffers[0] if problem.saved else None

    return Routine(problem.device, emit)


def make_layer_backward_routine(
    native_kernel: object, problem: Problem, config: BackwardConfig, workspace_floats: int
) -> Routine:
    """For a convolution or a linear layer, whose launchers take the same operands."""

    def emit(
        builder: ProgramBuilder, grad: Buffer, x: Buffer, weight: Buffer, mask: Buffer | None
    ) -> Buffers:
        gradients = tuple(map(builder.allocate, problem.select_gradient_specs(config.output_mask)))
        workspace = builder.allocate(make_workspace_spec(problem, workspace_floats))
        # The input gradient does not read `x`, which a transposed convolution then never allocates.
        required_x = x if any(config.output_mask[1:]) else None
        builder.launch(native_kernel, grad, mask, required_x, weight, *gradients, workspace)
        return gradients

    return Routine(problem.device, emit)


def align_buffer(builder: ProgramBuilder, buffer: Buffer) -> Buffer:
    """Returns `buffer` at an address that is a multiple of 16. It copies only if it must."""
    root, offset = buffer.locate()
    if offset % _VECTOR_BYTES:
        copy: Buffer = builder.allocate(buffer.spec)
        builder.call(torch.Tensor.copy_, copy, buffer)
        return copy
    if root.is_allocated:
        return buffer
    # The address of an input is known only at run time.
    aligned: Buffer = builder.call(load_extension().align_tensor, root, result=root.spec)
    return aligned if root is buffer else Buffer(buffer.spec, base=aligned, offset=offset)
