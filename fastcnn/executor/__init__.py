"""Builds programs of kernel launches and callbacks, which the native executor runs."""

from .allocators import empty_cache
from .builder import Buffer, Buffers, ProgramBuilder, Routine
from .constants import Constant, ConstantPool
from .native import RunProgram, get_signature
from .portable import get_portable_signature

__all__ = [
    "Buffer",
    "Buffers",
    "Constant",
    "ConstantPool",
    "ProgramBuilder",
    "Routine",
    "RunProgram",
    "empty_cache",
    "get_portable_signature",
    "get_signature",
]
