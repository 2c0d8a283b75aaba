"""Loads the extension module `fastcnn._executor`, whose source is in csrc/executor."""

import functools
import importlib
from collections.abc import Callable, Hashable
from typing import Any

import torch

from .. import torch_private
from . import portable
from .instructions import Program

# Takes the inputs, empties their list, and returns the outputs.
RunProgram = Callable[[list[Any]], tuple[Any, ...]]

# A cache key for nested lists of tensors and constants. None if one of them is of another kind,
# or is a tensor whose memory does not hold its values.
get_signature: Callable[[Any], Hashable | None]

try:
    extension: Any = importlib.import_module("fastcnn._executor")
except ModuleNotFoundError:
    extension, get_signature = None, portable.get_portable_signature
else:
    _EXCHANGE_API = torch.Tensor.__dlpack_c_exchange_api__
    get_signature = extension.Guard(_EXCHANGE_API, torch.Tensor, torch.nn.Parameter).get_signature


def load_program(program: Program, device: torch.device) -> RunProgram:
    if extension is None:
        return functools.partial(portable.run_callbacks, program)
    get_stream = None
    if device.type == "cuda":
        get_stream = functools.partial(torch_private.get_current_raw_stream, device.index or 0)
    *fields, scratch_bytes = program
    run: RunProgram = extension.Program(
        _EXCHANGE_API, *fields, torch.get_num_threads, get_stream, scratch_bytes
    ).run
    return run
