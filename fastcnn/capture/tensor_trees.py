"""Traverses the tuples, lists and dictionaries in a module's arguments and results."""

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """Applies `function` to each tensor. A container is copied only if one of its items changes."""
    if isinstance(tree, Tensor):
        return function(tree)
    if not isinstance(tree, tuple | list | dict):
        return tree
    items = list(tree.items() if isinstance(tree, dict) else enumerate(tree))
    mapped = [map_tensors(function, value) for _, value in items]
    if all(new is old for new, (_, old) in zip(mapped, items, strict=True)):
        return tree
    if isinstance(tree, tuple):
        return getattr(type(tree), "_make", type(tree))(mapped)
    result = copy.copy(tree)
    for new, (key, _) in zip(mapped, items, strict=True):
        result[key] = new
    return result
