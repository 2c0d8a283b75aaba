"""Detects monkey patches of the torch functions whose calls fusion removes.

A fused op calls none of them, so it would bypass a patch. That includes the functions that they
call in turn, as `F.relu` calls `torch.relu`.
"""

import operator
import types
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_FUNCTIONAL_NAMES = """
    conv1d conv2d conv_transpose1d conv_transpose2d linear pad interpolate dropout dropout2d
    max_pool1d max_pool2d avg_pool1d avg_pool2d adaptive_avg_pool1d adaptive_avg_pool2d
    batch_norm group_norm instance_norm layer_norm log_softmax nll_loss cross_entropy
    relu relu6 hardtanh hardtanh_ leaky_relu leaky_relu_ silu gelu hardswish hardsigmoid
    sigmoid tanh mish
""".split()  # noqa: SIM905
_TORCH_NAMES = """
    batch_norm group_norm instance_norm layer_norm max_pool1d max_pool2d log_softmax
    relu relu_ sigmoid sigmoid_ tanh tanh_ add mul mean cat concat flatten
""".split()  # noqa: SIM905
_METHOD_NAMES = """
    relu relu_ sigmoid sigmoid_ tanh tanh_ log_softmax add add_ mul mul_ mean flatten
    __add__ __iadd__ __mul__
""".split()  # noqa: SIM905
WATCHED_NAMES: tuple[tuple[Any, list[str]], ...] = (
    (F, _FUNCTIONAL_NAMES),
    (torch, _TORCH_NAMES),
    (Tensor, _METHOD_NAMES),
)

_NATIVE_TYPES = types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType
# The modules that define torch's own Python functions. `F.max_pool2d` is a closure from the second.
_TORCH_MODULES = F.__name__, torch.jit.export.__module__

_functional_namespace, _torch_namespace = vars(F), vars(torch)
_get_functional = operator.itemgetter(*_FUNCTIONAL_NAMES)
_get_torch_functions = operator.itemgetter(*_TORCH_NAMES)
_get_methods = operator.attrgetter(*_METHOD_NAMES)
_last_check: tuple[object, str | None] = None, None  # The functions, and the result for them.


def find_patched_function() -> str | None:
    """Returns the name of a function that is patched now, even from before fastcnn's import."""
    global _last_check
    functions = (
        _get_functional(_functional_namespace),
        _get_torch_functions(_torch_namespace),
        _get_methods(Tensor),
    )
    checked_functions, patched_name = _last_check
    if functions != checked_functions:
        patched_names = (
            f"{owner.__name__}.{name}"
            for (owner, names), values in zip(WATCHED_NAMES, functions, strict=True)
            for name, value in zip(names, values, strict=True)
            if not _is_original(value, name)
        )
        patched_name = next(patched_names, None)
        _last_check = functions, patched_name
    return patched_name


def _is_original(function: object, name: str) -> bool:
    """Reads `__globals__`, which `functools.wraps` does not copy."""
    if isinstance(function, types.FunctionType):
        return function.__globals__.get("__name__") in _TORCH_MODULES and function.__name__ == name
    return isinstance(function, _NATIVE_TYPES) and function.__name__ == name
