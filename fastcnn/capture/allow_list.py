"""The constructs that a captured call may use: those whose behaviour a graph is known to preserve.

A graph replays tensor operations and nothing else. So the Python around them must be a pure
function of the arguments and of attributes that the guards check. Dynamo also traces much that is
not, such as `random`, NumPy, `lru_cache` and `autograd.Function`, and changes what it does.
Anything that is not listed here is rejected, including what later Dynamo versions can trace.
"""

import abc
import builtins
import collections
import enum
import functools
import itertools
import math
import operator
import os
import sys
import types
import typing
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Node
from torch.overrides import (
    has_torch_function,
    has_torch_function_unary,
    has_torch_function_variadic,
)

from ..torch_private import ASSERT_FUNCTION, DYNAMO_PACKAGE, TELEMETRY_FUNCTION

# Local computation, control flow, calls, generators and imports. There is no raise, handler, `with`
# or assignment to a global. Sets cannot be built, because Dynamo iterates them in another order.
_OPCODE_PREFIXES = (
    *("LOAD_FAST", "STORE_FAST", "POP_JUMP_", "JUMP_", "BINARY_", "UNARY_", "UNPACK_"),
    *("CALL", "RETURN_", "FORMAT_"),
)
_OPCODES = frozenset(
    """
    LOAD_ATTR LOAD_CLOSURE LOAD_CONST LOAD_DEREF LOAD_GLOBAL LOAD_SMALL_INT LOAD_SUPER_ATTR
    STORE_ATTR STORE_DEREF STORE_SLICE STORE_SUBSCR DELETE_FAST DELETE_SUBSCR
    COMPARE_OP CONTAINS_OP IS_OP TO_BOOL CONVERT_VALUE GET_LEN
    GET_ITER FOR_ITER END_FOR POP_ITER YIELD_VALUE
    BUILD_TUPLE BUILD_LIST BUILD_MAP BUILD_CONST_KEY_MAP BUILD_SLICE BUILD_STRING
    LIST_APPEND LIST_EXTEND MAP_ADD DICT_MERGE DICT_UPDATE IMPORT_NAME IMPORT_FROM
    MATCH_CLASS MATCH_KEYS MATCH_MAPPING MATCH_SEQUENCE LOAD_COMMON_CONSTANT
    MAKE_CELL MAKE_FUNCTION SET_FUNCTION_ATTRIBUTE COPY_FREE_VARS KW_NAMES
    COPY SWAP POP_TOP PUSH_NULL NOP NOT_TAKEN RESUME EXTENDED_ARG
    """.split()  # noqa: SIM905
)
_OPCODE_DESCRIPTIONS = {
    "PUSH_EXC_INFO": "a `try` or `with` statement",
    "BEFORE_WITH": "a `with` statement",
    "LOAD_SPECIAL": "a `with` statement",
    "RAISE_VARARGS": "a `raise` statement",
    "BUILD_SET": "a set",
    "STORE_GLOBAL": "an assignment to a global",
}

_CONTAINERS = tuple, list, dict, collections.OrderedDict
_SETS = set, frozenset
_CONSTRUCTORS = frozenset(
    {
        *_CONTAINERS,
        *(bool, int, float, complex, str, slice, range, type, super, object),
        *(enumerate, zip, reversed, map, filter, functools.partial),
        *(itertools.chain, itertools.islice, itertools.zip_longest),
        *(torch.Size, torch.device, torch.finfo, torch.iinfo),
    }
)
_TYPES = _CONSTRUCTORS | {
    *_SETS,
    *(types.NoneType, types.EllipsisType, types.NotImplementedType, types.UnionType),
    *(types.ModuleType, types.CodeType, types.FunctionType, types.MethodType, types.GeneratorType),
    *(types.BuiltinFunctionType, types.MethodWrapperType, types.SimpleNamespace),
    *(types.MappingProxyType, staticmethod, classmethod),
    *(Tensor, nn.Parameter, torch.SymInt, torch.SymFloat, torch.SymBool),
    *(torch.dtype, torch.layout, torch.memory_format),
    *(enum.Enum, enum.IntEnum, enum.StrEnum, enum.ReprEnum, abc.ABC, typing.Generic),
    *(type(iter(container())) for container in _CONTAINERS),
    *(type(iter(range(0))), type(reversed([]))),
    *(
        view_type
        for mapping in (dict[int, int](), collections.OrderedDict[int, int]())
        for view in (mapping.keys(), mapping.values(), mapping.items())
        for view_type in (type(view), type(iter(view)))
    ),
}

_BUILTINS = """
    abs all any callable divmod getattr hasattr isinstance issubclass iter len max min next pow
    round sorted sum
"""
_FUNCTIONS = frozenset(
    {
        *(getattr(builtins, name) for name in _BUILTINS.split()),
        *filter(callable, vars(math).values()),
        *(f for f in vars(operator).values() if isinstance(f, types.BuiltinFunctionType)),
        *(functools.reduce, typing.cast),
        *(torch.is_tensor, torch.is_grad_enabled, torch.is_autocast_enabled),
        *(torch.get_default_dtype, torch.get_autocast_dtype),
        *(torch.jit.is_scripting, torch.jit.is_tracing, torch.jit.annotate),
        *(
            torch.onnx.is_in_onnx_export,
            torch.are_deterministic_algorithms_enabled,
            has_torch_function,
        ),
        *(has_torch_function_unary, has_torch_function_variadic),
        # Earlier versions of Dynamo trace this as True.
        *([torch.compiler.is_exporting] if torch.__version__ >= "2.16" else []),
    }
)

# Tensor operations that have no ATen operator of the same name.
_TORCH_FUNCTIONS = frozenset({"as_tensor", ASSERT_FUNCTION})
_TENSOR_ATTRIBUTES = frozenset(
    """
    shape ndim dtype device layout is_cuda is_cpu is_nested is_sparse is_quantized requires_grad
    T mT ndimension nelement new type float double half bfloat16 int long bool byte cpu cuda
    """.split()  # noqa: SIM905
)
# ATen operators that expose Python values, autograd state or storage, which fusion changes.
_STATEFUL_OPERATORS = frozenset(
    """
    item tolist data grad backward retain_grad retains_grad requires_grad_ detach_ is_leaf output_nr
    stride storage_offset set_ resize_ resize_as_ record_stream manual_seed seed initial_seed
    set_grad_enabled save
    """.split()  # noqa: SIM905
)

# Dynamo substitutes its own implementation for functions and classes of these packages.
_EMULATED_PACKAGES = sys.stdlib_module_names | {"torch", "numpy", "triton", "optree"}
_TRUSTED_PATHS = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    *(
        os.path.join(os.path.dirname(torch.__file__), *path)
        for path in (
            ("nn", "modules", "module.py"),
            ("nn", "modules", "container.py"),
            ("utils", "_device.py"),  # The mode behind `torch.set_default_device`.
            (DYNAMO_PACKAGE,),
        )
    ),
)
# By source file, the functions that construct Hugging Face's result classes. They copy dataclass
# fields into the dictionary, and repeat the pytree registration from the class's definition.
_TRUSTED_FUNCTIONS = {
    os.path.join("transformers", "utils", "generic.py"): (
        "ModelOutput.__post_init__",
        "ModelOutput.__setattr__",
        "_register_model_output_pytree_node",
    ),
    os.path.join("diffusers", "utils", "outputs.py"): ("BaseOutput.__post_init__",),
}


def is_trusted(code: types.CodeType) -> bool:
    """Whether `code` is written for tracing. It still may not mutate, nor add any graph node."""
    for path, names in _TRUSTED_FUNCTIONS.items():
        if code.co_filename.endswith(path):
            return code.co_qualname.startswith(names)
    return code.co_filename.startswith(_TRUSTED_PATHS)


def get_opcode_violation(opname: str) -> str | None:
    if opname in _OPCODES or opname.startswith(_OPCODE_PREFIXES):
        return None
    return f"uses {_OPCODE_DESCRIPTIONS.get(opname, f'the instruction {opname}')}"


def get_value_violation(value: Any) -> str | None:
    if isinstance(value, types.MethodType):
        return get_value_violation(value.__func__)
    if isinstance(value, functools.partial):
        return get_value_violation(value.func)
    if isinstance(value, type):
        return None if _is_allowed_class(value) else f"uses {_get_name(value)}"
    if isinstance(value, types.FunctionType | types.BuiltinFunctionType):
        return None if _is_allowed_function(value) else f"uses {_get_name(value)}"
    return get_type_violation(type(value))


def get_type_violation(value_type: type) -> str | None:
    return None if _is_allowed_type(value_type) else f"uses a {_get_name(value_type)}"


def get_tensor_attribute_violation(name: str) -> str | None:
    return None if name in _TENSOR_ATTRIBUTES or _is_operator(name) else f"uses Tensor.{name}"


def get_node_violation(node: Node) -> str | None:
    if node.op == "call_method":
        is_arithmetic = str(node.target).strip("_") in vars(operator)
        return None if is_arithmetic else get_tensor_attribute_violation(str(node.target))
    if node.op == "call_function" and not _is_allowed_target(node.target):
        return f"uses {_get_name(node.target)}"
    return None


def _get_package(value: Any) -> str:
    return (getattr(value, "__module__", None) or "builtins").partition(".")[0]


def _get_name(value: Any) -> str:
    package, name = _get_package(value), getattr(value, "__name__", type(value).__name__)
    return name if package == "builtins" else f"{package}.{name}"


def _is_operator(name: str) -> bool:
    return (
        name not in _STATEFUL_OPERATORS
        and not name.startswith("_")
        and callable(getattr(torch.ops.aten, name, None))
    )


def _is_allowed_type(value_type: type) -> bool:
    """Dynamo inlines the methods of third-party Python classes, so those are checked as well."""
    if value_type in _TYPES or issubclass(value_type, nn.Module):
        return True
    if value_type.__module__ == "torch.return_types":
        return True
    return not issubclass(value_type, Tensor) and all(
        base in _TYPES or _get_package(base) not in _EMULATED_PACKAGES
        for base in value_type.__mro__
    )


def _is_allowed_class(value: type) -> bool:
    """Classes are constructed, or passed to `isinstance`. A constructor's result is checked too."""
    if value in _SETS:
        return False
    return (
        _is_allowed_type(value) or value.__module__ == "collections.abc" or value is torch.fx.Proxy
    )


def _is_allowed_function(function: Any) -> bool:
    if function in _FUNCTIONS or _is_torch_operation(function):
        return True
    if isinstance(function, types.BuiltinFunctionType):
        # A method of a container or a string. Mutation of one that outlives the call is rejected.
        return (
            type(function.__self__) in (*_CONTAINERS, str)
            or function is tuple.__new__  # In a named tuple's constructor.
            or function.__name__ == "from_iterable"
        )
    # `__module__` can be a wrapped function's, so this reads where the code was defined.
    module = function.__globals__.get("__name__", "")
    return module.partition(".")[0] not in _EMULATED_PACKAGES or module.startswith("torch.nn.")


def _is_torch_operation(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    if _get_package(function) != "torch":
        return False
    return (
        getattr(F, name, None) is function
        or name in _TORCH_FUNCTIONS
        or name.startswith("sym_")  # Arithmetic on symbolic sizes.
        or _is_operator(name)
        or name == TELEMETRY_FUNCTION
    )


def _is_allowed_target(target: Any) -> bool:
    if isinstance(target, types.FunctionType | types.BuiltinFunctionType) and target in _FUNCTIONS:
        return True
    name = getattr(target, "__name__", "")
    return _is_torch_operation(target) or name == "_are_functorch_transforms_active"
