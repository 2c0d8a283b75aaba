"""Merges the casts of a program's inputs into one launch, and those of its outputs into another.

Under autocast, these are the casts of the parameters and of their gradients.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from torch import Tensor

from .. import torch_private
from .buffer import Buffer, Buffers, Operation

# A larger tensor is cast alone, because merged casts keep all their tensors allocated at once.
_MAX_CAST_BYTES = 16 << 20


def _is_small_cast(operation: Operation) -> bool:
    """Whether it fills a buffer of its own from one that differs only in dtype."""
    if operation.target is not Tensor.copy_:
        return False
    destination, source = operation.arguments
    assert destination is not None and source is not None
    return (
        destination.is_allocated
        and destination.base is None
        and destination.spec.dtype != source.spec.dtype
        and destination.spec.shape == source.spec.shape
        and destination.spec.has_layout(source.spec.strides)
        and max(destination.spec.nbytes, source.spec.nbytes) <= _MAX_CAST_BYTES
    )


def _list_roots(buffers: Iterable[Buffer | None]) -> list[Buffer]:
    return [buffer.locate()[0] for buffer in buffers if buffer]


def _find_movable_casts(
    operations: Sequence[Operation], indices: Iterable[int], candidates: set[int]
) -> list[int]:
    """Returns the `candidates` whose memory no operation before them in `indices` may write or
    depend on. Any operation but a candidate may write all its arguments."""
    movable: list[int] = []
    written: set[Buffer] = set()
    read: set[Buffer] = set()
    for index in indices:
        roots = _list_roots(operations[index].arguments)
        if index in candidates:
            if written.isdisjoint(roots) and roots[0] not in read:
                movable.append(index)
            read.add(roots.pop())
        written.update(roots)
    return movable


def _copy_pairs(*tensors: Tensor) -> None:
    """`tensors` alternate between destinations and sources."""
    torch_private.foreach_copy(tensors[::2], tensors[1::2])


def _merge_by_dtype(
    operations: Sequence[Operation], indices: Iterable[int]
) -> tuple[list[Operation], set[int]]:
    """Returns the merged operations, and the indices of those that they replace.

    torch's multi-tensor kernel takes one source dtype and one destination dtype.
    """
    groups: dict[object, list[int]] = defaultdict(list)
    for index in indices:
        groups[tuple(each.spec.dtype for each in operations[index].arguments if each)].append(index)
    batches = [group for group in groups.values() if len(group) > 1]
    merged = [
        Operation(_copy_pairs, tuple(each for i in batch for each in operations[i].arguments))
        for batch in batches
    ]
    return merged, {index for batch in batches for index in batch}


def batch_casts(operations: list[Operation], inputs: Buffers, outputs: Buffers) -> list[Operation]:
    """Returns operations with the same results, which start and end with the merged casts."""
    casts = {i: _list_roots(op.arguments) for i, op in enumerate(operations) if _is_small_cast(op)}
    if len(casts) < 2:
        return operations
    indices, input_roots = range(len(operations)), set(_list_roots(inputs))
    input_casts = {index for index, (_, source) in casts.items() if source in input_roots}
    first, hoisted = _merge_by_dtype(
        operations, _find_movable_casts(operations, indices, input_casts)
    )
    output_roots = set(_list_roots(outputs))
    output_casts = {i for i, (destination, _) in casts.items() if destination in output_roots}
    last, deferred = _merge_by_dtype(
        operations, _find_movable_casts(operations, reversed(indices), output_casts - hoisted)
    )
    moved = hoisted | deferred
    return [*first, *(operations[index] for index in indices if index not in moved), *last]
