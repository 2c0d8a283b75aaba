"""Patches Triton's interpreter to match a GPU's semantics and to check memory accesses.

Unpatched, it computes on the bits of a bfloat16 as if they were an integer, lets any address be
read and written, reads a masked lane as 0, ignores TF32, and skips assertions.
"""

import dataclasses

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

from fastcnn.backends import triton as backend

# Where the running kernel's tensors begin and end.
_extents = []


def install(patch):
    """Applies the patches through a pytest.MonkeyPatch."""

    def wrap(owner, name, wrapper):
        original = getattr(owner, name)
        patch.setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))

    wrap(GridExecutor, "__call__", _launch)
    wrap(InterpreterBuilder, "create_masked_load", _load)
    wrap(InterpreterBuilder, "create_masked_store", _store)
    wrap(InterpreterBuilder, "cast_impl", _cast)
    wrap(InterpreterBuilder, "binary_op", _binary)
    wrap(InterpreterBuilder, "create_dot", _dot)
    wrap(interpreter, "_patch_lang_tensor", _patch_tensor)
    patch.setattr(backend, "_INTERPRETED_DTYPES", backend._DTYPES)
    patch.setattr(InterpreterBuilder, "get_bf16", _make_bfloat16_constant, raising=False)
    patch.setattr(interpreter.InterpretedFunction, "__call__", _call)
    patch.setattr(interpreter.interpreter_builder, "options", _make_options(debug=False))


def _make_options(debug):
    options = interpreter.interpreter_builder.options
    return dataclasses.replace(options, debug=debug, sanitize_overflow=False)


def _launch(original, executor, *args, **kwargs):
    tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
    _extents[:] = [(t.data_ptr(), t.data_ptr() + t.nbytes) for t in tensors]
    interpreter.interpreter_builder.options = _make_options(kwargs.get("debug", False))
    core = interpreter._patch_lang(tl.standard.zeros.fn)  # Triton's own functions see `tl.core`.
    try:
        with np.errstate(all="ignore"):
            return original(executor, *args, **kwargs)
    finally:
        core.restore()


def _call(function, *args, **kwargs):
    """The original patches the whole language again at each call, which takes most of the time."""
    return function.rewrite()(*args, **kwargs)


def _patch_tensor(original, tensor, scope):
    original(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


def _check_bounds(access, pointers, mask):
    addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
    if addresses.size:
        low, high = int(addresses.min()), int(addresses.max())
        if not any(begin <= low and high < end for begin, end in _extents):
            raise IndexError(f"a {access} is out of bounds")


def _load(original, builder, pointers, mask, other, *rest):
    _check_bounds("load", pointers, mask)
    if mask.data.size > 1:  # The interpreter takes a lone `other` of 0 for None.
        assert other is not None or mask.data.all(), "a masked lane is undefined without `other`"
    return original(builder, pointers, mask, other, *rest)


def _store(original, builder, pointers, value, mask, *rest):
    _check_bounds("store", pointers, mask)
    return original(builder, pointers, value, mask, *rest)


def _upcast_bfloat16(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _round_to_bfloat16(values):
    rounded = torch.from_numpy(np.array(values, np.float32)).bfloat16()
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _make_bfloat16_constant(builder, value):
    return _round_to_bfloat16([value])


def _cast(original, builder, source, dtype):
    source = _upcast_bfloat16(source)
    return (
        _round_to_bfloat16(source.data)
        if dtype.scalar == tl.bfloat16
        else original(builder, source, dtype)
    )


def _binary(original, builder, left, right, operation):
    result = original(builder, _upcast_bfloat16(left), _upcast_bfloat16(right), operation)
    rounds = left.dtype.scalar == tl.bfloat16 and result.data.dtype != bool
    return _round_to_bfloat16(result.data) if rounds else result


def _truncate_to_tf32(handle):
    return TensorHandle((handle.data.view(np.int32) & -0x2000).view(np.float32), tl.float32)


def _dot(original, builder, left, right, total, precision, *rest):
    read = (
        _truncate_to_tf32
        if precision.name == "TF32" and left.dtype == tl.float32
        else _upcast_bfloat16
    )
    return original(builder, read(left), read(right), total, precision, *rest)
