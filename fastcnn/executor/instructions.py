"""The instructions of a program. Each refers to its tensors by slot index."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

NO_SLOT = -1  # An absent operand, or a discarded result.
ADDRESS_SLOT = -2  # The operand's offset is the address of a folded constant.
SCRATCH_SLOT = -3  # The operand is in the calling thread's scratch memory.


class Launch(NamedTuple):
    kernel: object  # A capsule from the CPU or the CUDA module.
    operands: list[tuple[int, int]]  # Each is a slot and a byte offset.
    constants: Sequence[Any] = ()  # Keeps alive the tensors whose addresses `operands` holds.


class Callback(NamedTuple):
    function: Callable[..., Any]
    argument_slots: list[int]
    result_slots: int | list[int]  # A list if the function returns a tuple.


class Program(NamedTuple):
    """The inputs take the first slots."""

    instructions: list[Launch | Callback]
    released_slots: list[list[int]]  # For each instruction, the slots that it is the last to use.
    slot_count: int
    input_count: int
    output_slots: list[int]
    scratch_bytes: int = 0  # See SCRATCH_SLOT.
