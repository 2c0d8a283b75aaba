"""Strict parsers for options. They return None for an unsupported type, which torch validates."""

from typing import Any

import numpy as np
from torch import Size

from ..problems import Pair, TensorSpec

_INTEGERS = (int, np.int64, np.int32)


def parse_pair(value: Any) -> Pair | None:
    # Exact types only: 1.0 and True compare equal to 1, and would hit its cache entry.
    value_type = type(value)
    if value_type is int:
        return value, value
    if (value_type is tuple or value_type is list or value_type is Size) and 1 <= len(value) <= 2:
        first, last = value[0], value[-1]
        if type(first) is int and type(last) is int:
            return first, last
    elif value_type in _INTEGERS:
        first = last = value
    else:
        return None
    return (int(first), int(last)) if type(first) in _INTEGERS and type(last) in _INTEGERS else None


def is_in_range(values: Pair, minimum: int) -> bool:
    """Kernels multiply these values in 32-bit integers, so the upper limit prevents overflow."""
    return minimum <= values[0] < 2**15 and minimum <= values[1] < 2**15


def is_convolvable(
    x: TensorSpec,
    weight: TensorSpec,
    bias: TensorSpec | None,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
) -> bool:
    """Checks the preconditions that convolution and transposed convolution share."""
    return (
        len(x.shape) == 4
        and len(weight.shape) == 4
        and are_compatible(x, weight, bias)
        and is_in_range(stride, 1)
        and is_in_range(padding, 0)
        and is_in_range(dilation, 1)
    )


def are_compatible(first: TensorSpec, *others: TensorSpec | None) -> bool:
    """Whether all are non-empty and of one floating dtype, on one device."""
    for spec in (first, *others):
        if spec is None:
            continue
        if spec.dtype != first.dtype or spec.device != first.device:
            return False
        for size in spec.shape:
            if size == 0:
                return False
    return first.dtype.is_floating_point
