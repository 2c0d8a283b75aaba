"""Cuts a list of nodes into partitions, each of which can run as one autograd node.

Only a partition's last value is used outside it. A second output would hide from its tensor hooks,
and from `autograd.grad`, the part of its gradient that arises inside the partition.
"""

from collections.abc import Iterable, Sequence

from .ir import Node, Value, find_users

# A partition returns all its gradients at once. Until then DistributedDataParallel cannot reduce
# them, and gradient accumulation cannot free them.
MAX_GRADIENT_BYTES = 16 << 20


def partition(
    nodes: Sequence[Node], outputs: Iterable[Value], gradient_bytes: Sequence[int | None]
) -> list[range]:
    """Returns consecutive ranges of indices that cover `nodes`.

    `gradient_bytes` is the size of each node's parameter gradients, or None if it must run alone.
    """
    users = find_users(nodes, outputs)
    # An unused value counts as an output, because no backward pass may depend on its node.
    last_uses = [max(users[node.output], default=len(nodes)) for node in nodes]
    partitions: list[range] = []
    start = 0
    while start < len(nodes):
        stop, total_bytes, last_use = start + 1, 0, start
        for index in range(start, len(nodes)):
            size = gradient_bytes[index]
            if size is None or last_use == len(nodes):
                break
            total_bytes += size
            if total_bytes > MAX_GRADIENT_BYTES and stop > start + 1:
                break
            if last_use <= index:
                stop = index + 1
            last_use = max(last_use, last_uses[index])
        partitions.append(range(start, stop))
        start = stop
    return partitions
