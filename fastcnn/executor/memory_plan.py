"""Assigns arena offsets, so that buffers whose lifetimes do not overlap share memory."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

# What cudaMalloc guarantees, and a multiple of a CPU's cache line.
ALIGNMENT_BYTES = 256


class Allocation(NamedTuple):
    byte_count: int
    first_use: int  # Instruction indices, both inclusive.
    last_use: int


def assign_offsets(allocations: Sequence[Allocation]) -> tuple[list[int], int]:
    """Returns each allocation's offset and the arena's size in bytes.

    Largest first, each takes the lowest offset that is free throughout its lifetime.
    """
    offsets, arena_bytes = [0] * len(allocations), 0
    live_ranges: dict[int, list[tuple[int, int]]] = defaultdict(list)  # By instruction index.
    for index in sorted(range(len(allocations)), key=lambda i: -allocations[i].byte_count):
        byte_count, first_use, last_use = allocations[index]
        size, offset = _align(byte_count), 0
        lifetime = [live_ranges[use] for use in range(first_use, last_use + 1)]
        for begin, end in sorted(set().union(*lifetime)):
            if offset + size <= begin:
                break
            offset = max(offset, end)
        for ranges in lifetime:
            ranges.append((offset, offset + size))
        offsets[index], arena_bytes = offset, max(arena_bytes, offset + size)
    return offsets, arena_bytes


def assign_disjoint_offsets(allocations: Sequence[Allocation]) -> tuple[list[int], int]:
    """As `assign_offsets`, for allocations that must all outlive the program."""
    *offsets, arena_bytes = accumulate((_align(each.byte_count) for each in allocations), initial=0)
    return offsets, arena_bytes


def _align(byte_count: int) -> int:
    return -(-byte_count // ALIGNMENT_BYTES) * ALIGNMENT_BYTES
