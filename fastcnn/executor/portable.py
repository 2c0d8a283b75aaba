"""The executor's guard and loop in Python, for an install without a C++ compiler.

Such an install has no native kernels, so its programs hold only callbacks.
"""

from collections.abc import Hashable
from typing import Any

import numpy as np
from torch import Size, Tensor, strided
from torch.nn import Parameter

from .. import torch_private
from .instructions import Callback, Program


def get_portable_signature(values: Any) -> Hashable | None:
    """As the native `get_signature`. It also covers sizes, NumPy scalars, and the meta and empty
    tensors that DLPack cannot describe."""
    kind: Any = type(values)
    if kind is list or kind is tuple or kind is Size:
        items = tuple(map(get_portable_signature, values))
        return None if None in items else items
    if kind is Tensor or kind is Parameter:
        is_strided = values.layout == strided and not values.is_nested
        if not (is_strided and torch_private.is_materialized(values)):
            return None
        return values.shape, values.stride(), values.dtype, values.device, values.requires_grad
    is_constant = kind in (bool, int, float, str) or issubclass(kind, np.number | np.bool_)
    return (kind, values) if is_constant or values is None else None


def run_callbacks(program: Program, inputs: list[Any]) -> tuple[Any, ...]:
    slots = dict(enumerate(inputs))
    inputs.clear()
    for callback, released in zip(program.instructions, program.released_slots, strict=True):
        assert isinstance(callback, Callback)
        result = callback.function(*map(slots.get, callback.argument_slots))
        if isinstance(callback.result_slots, int):
            result, result_slots = (result,), [callback.result_slots]
        else:
            result_slots = callback.result_slots
        slots.update(pair for pair in zip(result_slots, result, strict=False) if pair[0] >= 0)
        for slot in released:
            del slots[slot]
    return tuple(map(slots.get, program.output_slots))
