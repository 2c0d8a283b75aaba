"""Records launches and callbacks on buffers, folds constants, and packs buffers into an arena."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..problems import TensorSpec
from . import allocators, native
from .assembler import Assembler, make_launch
from .buffer import Buffer, Buffers, Operation, make_view
from .cast_batching import batch_casts
from .constants import Constant
from .instructions import Launch
from .memory_plan import Allocation, assign_disjoint_offsets, assign_offsets

__all__ = ["Buffer", "Buffers", "ProgramBuilder", "Routine", "make_view"]


class ProgramBuilder:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._inputs: list[Buffer | None] = []
        self._operations: list[Operation] = []

    def add_input(self, spec: TensorSpec | None, constant: Constant | None = None) -> Any:
        """With `constant`, every run must pass its tensor."""
        self._inputs.append(None if spec is None else Buffer(spec, constant=constant))
        return self._inputs[-1]

    def allocate(self, spec: TensorSpec | None, slack_bytes: int = 0) -> Any:
        """Returns an uninitialised buffer, or None for no spec."""
        return None if spec is None else Buffer(spec, True, slack_bytes)

    def launch(self, kernel: object, *operands: Buffer | None) -> None:
        self._operations.append(Operation(kernel, operands, is_native=True))

    def call(
        self,
        function: Callable[..., Any],
        *arguments: Buffer | None,
        result: TensorSpec | None = None,
    ) -> Any:
        """Calls `function` on tensors. Returns a buffer for its result if that has a spec."""
        buffer = None if result is None else Buffer(result)
        self._operations.append(Operation(function, arguments, buffer))
        return buffer

    def run(
        self, function: Callable[..., Any], arguments: Buffers, results: Sequence[TensorSpec | None]
    ) -> tuple[Any, ...]:
        """Inlines a kernel's routine, or calls its Python function."""
        if isinstance(function, Routine):
            return function.emit(self, *arguments)
        for argument in filter(None, arguments):
            argument.locate()[0].may_be_aliased = True
        buffers = tuple(None if spec is None else Buffer(spec) for spec in results)
        self._operations.append(Operation(function, arguments, buffers))
        return buffers

    def convert(self, buffer: Buffer, spec: TensorSpec) -> Buffer:
        """Returns the buffer reshaped, cast and laid out as `spec`. It copies only if it must."""
        if buffer.spec.shape != spec.shape:
            row_major = self.convert(buffer, buffer.spec.as_dense())
            buffer = Buffer(buffer.spec.reshape(spec.shape), base=row_major)
        if buffer.spec.dtype == spec.dtype and spec.has_layout(buffer.spec.strides):
            return buffer
        return self.fold(_emit_copy, _emit_copy, spec, buffer)

    def fold(
        self, key: Hashable, emit: Callable[..., Any], spec: TensorSpec, *arguments: Buffer | None
    ) -> Buffer:
        """Returns a new buffer, for which `emit(builder, result, *arguments)` records the writes.

        If all `arguments` are constants, those writes run now, and the result is a constant too.
        All calls with the same `key`, `spec` and constants share it, also across programs.
        """
        locations = [buffer.locate() for buffer in arguments if buffer]
        constants = [root.constant for root, _ in locations if root.constant]
        if not constants or len(constants) < len(locations):
            result: Buffer = self.allocate(spec)
            emit(self, result, *arguments)
            return result

        def compute_result() -> Tensor:
            builder, tensor = ProgramBuilder(self.device), spec.empty()
            inputs = [
                builder.add_input(buffer.spec if buffer else None)
                for buffer in (Buffer(spec), *arguments)
            ]
            emit(builder, *inputs)
            builder.build(())([tensor, *map(_get_constant_tensor, arguments)])
            return tensor

        identities = tuple(map(_identify_constant, arguments))
        constant = constants[0].pool.get_or_compute((key, spec, identities), compute_result)
        return Buffer(spec, constant=constant, is_folded=True)

    def pack_arena(
        self, buffers: Iterable[Buffer], outputs: Buffers, max_bytes: float, is_scratch: bool
    ) -> Buffer | None:
        """Moves allocated buffers of up to `max_bytes` into one arena, and returns it.

        `outputs` and the arguments of callbacks stay tensors. Scratch buffers share memory where
        their lifetimes allow it, and other buffers all last to the end of the program.
        """
        first_uses: dict[Buffer, int] = {}
        last_uses: dict[Buffer, int] = {}
        tensors = {buffer.locate()[0] for buffer in outputs if buffer}
        for index, operation in enumerate(self._operations):
            for root in (buffer.locate()[0] for buffer in operation.arguments if buffer):
                first_uses.setdefault(root, index)
                last_uses[root] = index
                if not operation.is_native:
                    tensors.add(root)
        members = [
            root
            for root in dict.fromkeys(buffer.locate()[0] for buffer in buffers)
            if root.is_allocated and root not in tensors and root.spec.nbytes <= max_bytes
        ]
        if len(members) < 2:
            return members[0] if members else None
        offsets, size = (assign_offsets if is_scratch else assign_disjoint_offsets)(
            [Allocation(root.spec.nbytes, first_uses[root], last_uses[root]) for root in members]
        )
        slack_bytes = max(root.slack_bytes for root in members)
        arena: Buffer = self.allocate(
            TensorSpec((size,), (1,), torch.uint8, self.device), slack_bytes
        )
        for root, offset in zip(members, offsets, strict=True):
            root.base, root.offset = arena, offset
        return arena

    def _pack_scratch(self, outputs: Buffers, max_bytes: float) -> Buffer | None:
        used = (buffer for each in self._operations for buffer in each.arguments if buffer)
        return self.pack_arena(used, outputs, max_bytes, is_scratch=True)

    def build_launches(self) -> tuple[list[Launch], int]:
        """For a program of native kernels alone: its launches, and the bytes of scratch memory
        that they expect in the slot behind the inputs."""
        scratch = self._pack_scratch((), math.inf)
        slots = {buffer: slot for slot, buffer in enumerate((*self._inputs, scratch))}
        launches = [make_launch(operation, slots.__getitem__) for operation in self._operations]
        return launches, scratch.spec.nbytes if scratch else 0

    def build(self, outputs: Buffers, max_scratch_bytes: float = math.inf) -> native.RunProgram:
        """A buffer over `max_scratch_bytes` is a tensor of its own, freed after its last use."""
        self._operations = batch_casts(self._operations, tuple(self._inputs), outputs)
        arena = self._pack_scratch(outputs, max_scratch_bytes)
        # The tensor pool reuses a larger arena, and torch's allocator a GPU's.
        is_small = arena is not None and arena.spec.nbytes < allocators.MIN_POOLED_BYTES
        assembler = Assembler(
            self._inputs, arena if is_small and self.device.type == "cpu" else None
        )
        for operation in self._operations:
            assembler.add_operation(operation)
        return native.load_program(assembler.finish(outputs), self.device)


def _emit_copy(builder: ProgramBuilder, destination: Buffer, source: Buffer) -> None:
    builder.call(Tensor.copy_, destination, source)


def _get_constant_tensor(buffer: Buffer | None) -> Tensor | None:
    if buffer is None:
        return None
    root, offset = buffer.locate()
    assert root.constant is not None
    tensor = root.constant.tensor
    return tensor if root is buffer else make_view(buffer.spec, offset, tensor)


def _identify_constant(buffer: Buffer | None) -> Hashable:
    if buffer is None:
        return None
    root, offset = buffer.locate()
    assert root.constant is not None
    return id(root.constant.tensor), offset, buffer.spec


class Routine:
    """A kernel as data: `emit(builder, *arguments)` records its launches and returns its results.

    An execution plan inlines it. Called on tensors, it runs as a program of its own.
    """

    def __init__(self, device: torch.device, emit: Callable[..., tuple[Any, ...]]) -> None:
        self.device, self.emit = device, emit
        self._programs: dict[tuple[bool, ...], native.RunProgram] = {}

    def __call__(self, *tensors: Tensor | None) -> tuple[Any, ...]:
        key = tuple([tensor is None for tensor in tensors])
        if key not in self._programs:
            builder = ProgramBuilder(self.device)
            inputs = [
                builder.add_input(None if t is None else TensorSpec.from_tensor(t)) for t in tensors
            ]
            self._programs[key] = builder.build(self.emit(builder, *inputs))
        return self._programs[key](list(tensors))
