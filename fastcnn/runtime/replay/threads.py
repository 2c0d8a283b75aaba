"""Decides whether an automatic capture could disturb another thread.

During a capture, in any error mode, CUDA fails another thread's device synchronization, and
torch 2.11 fails its use of the device's generator.
"""

import sys
import threading
import traceback
from types import FrameType, ModuleType

from ... import torch_private


def _is_torch_module(name: object) -> bool:
    return isinstance(name, str) and name.partition(".")[0] == "torch"


def _may_call_torch(frame: FrameType) -> bool:
    """Whether a module on the stack imports torch. Those of torch itself do not count: its
    background threads, such as the one that pins a DataLoader's batches, make neither call."""
    return any(
        type(value) is ModuleType and _is_torch_module(vars(value).get("__name__"))
        for caller, _ in traceback.walk_stack(frame)
        if not _is_torch_module(caller.f_globals.get("__name__"))
        for value in list(caller.f_globals.values())
    )


def is_only_torch_thread() -> bool:
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    others = list(filter(_may_call_torch, frames.values()))
    if len(others) == 1 and torch_private.is_in_backward():
        # Autograd runs a GPU's nodes on a thread of its own, for which the caller waits.
        return torch_private.is_backward_entry_frame(others[0])
    return not others
