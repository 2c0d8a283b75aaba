"""Turns operations on buffers into instructions on slots."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from . import allocators
from .buffer import Buffer, Buffers, Operation, make_view
from .instructions import ADDRESS_SLOT, NO_SLOT, SCRATCH_SLOT, Callback, Launch, Program


def make_launch(operation: Operation, get_slot: Callable[[Buffer], int]) -> Launch:
    operands, constants = [], []
    for buffer in operation.arguments:
        root, offset = buffer.locate() if buffer else (None, 0)
        if root and root.constant and root.is_folded:
            constants.append(root.constant.tensor)
            operands.append((ADDRESS_SLOT, root.constant.tensor.data_ptr() + offset))
        else:
            operands.append((get_slot(root) if root else NO_SLOT, offset))
    return Launch(operation.target, operands, constants)


class Assembler:
    """Allocates each buffer at its first use, and releases it after its last.

    `scratch`, which only launches may use, is the calling thread's memory and not a tensor.
    """

    def __init__(self, inputs: Sequence[Buffer | None], scratch: Buffer | None) -> None:
        self.input_count = self.slot_count = len(inputs)
        self.slots = {buffer: slot for slot, buffer in enumerate(inputs) if buffer}
        self.scratch_bytes = scratch.spec.nbytes if scratch else 0
        if scratch:
            self.slots[scratch] = SCRATCH_SLOT
        self.instructions: list[Launch | Callback] = []
        self.last_uses: dict[int, int] = {}

    def add_slot(self, buffer: Buffer | None) -> int:
        if buffer is None:
            return NO_SLOT
        self.slots[buffer] = self.slot_count
        self.slot_count += 1
        return self.slots[buffer]

    def add_instruction(self, instruction: Launch | Callback, slots: Iterable[int]) -> None:
        self.last_uses.update(dict.fromkeys(slots, len(self.instructions)))
        self.instructions.append(instruction)

    def add_callback(self, function: Any, arguments: Buffers, results: Any) -> None:
        slots = [self.get_slot(buffer) for buffer in arguments]
        if isinstance(results, tuple):
            result_slots = [self.add_slot(buffer) for buffer in results]
            self.add_instruction(Callback(function, slots, result_slots), slots + result_slots)
        else:
            result_slot = self.add_slot(results)
            self.add_instruction(Callback(function, slots, result_slot), [*slots, result_slot])

    def get_slot(self, buffer: Buffer | None) -> int:
        """Returns the slot of a tensor for `buffer`, which is first allocated or viewed if new."""
        if buffer is None:
            return NO_SLOT
        if buffer not in self.slots:
            root, offset = buffer.locate()
            if buffer.constant:
                self.add_callback(itertools.repeat(buffer.constant.tensor).__next__, (), buffer)
            elif root is buffer:
                allocate = allocators.make_allocator(buffer.spec, buffer.slack_bytes)
                self.add_callback(allocate, (), buffer)
            else:
                view = functools.partial(make_view, buffer.spec, offset)
                self.add_callback(view, (root,), buffer)
        return self.slots[buffer]

    def add_operation(self, operation: Operation) -> None:
        if operation.is_native:
            launch = make_launch(operation, self.get_slot)
            self.add_instruction(launch, (slot for slot, _ in launch.operands))
        else:
            self.add_callback(operation.target, operation.arguments, operation.results)

    def finish(self, outputs: Buffers) -> Program:
        output_slots = [self.get_slot(buffer) for buffer in outputs]
        released_slots: list[list[int]] = [[] for _ in self.instructions]
        for slot in self.last_uses.keys() - {NO_SLOT, ADDRESS_SLOT, SCRATCH_SLOT, *output_slots}:
            released_slots[self.last_uses[slot]].append(slot)
        return Program(
            self.instructions,
            released_slots,
            self.slot_count,
            self.input_count,
            output_slots,
            self.scratch_bytes,
        )
