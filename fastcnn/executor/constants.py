"""Tensors that never change, and the results of the instructions that depend on them alone."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor


class ConstantPool:
    """Holds the results of constant folding, which the programs for all input sizes share."""

    def __init__(self) -> None:
        self._results: dict[Hashable, Tensor] = {}

    def __len__(self) -> int:
        return len(self._results)

    def get_or_compute(self, key: Hashable, compute: Callable[[], Tensor]) -> "Constant":
        """Threads may compute one result at the same time. All of them then use the first."""
        if key not in self._results:
            result = compute()
            if result.is_cuda:  # Later calls may run on other streams.
                torch.cuda.current_stream(result.device).synchronize()
            self._results.setdefault(key, result)
        return Constant(self._results[key], self)


class Constant(NamedTuple):
    """The tensor's id is part of the pool's keys, so it must live while the pool is in use."""

    tensor: Tensor
    pool: ConstantPool
