"""The global and thread-local state that decides how a call may run."""

from collections.abc import Hashable, Iterable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Parameter

from .. import torch_private
from ..backends import gpu
from ..dispatch import get_forced_backend

_PLAIN_TYPES = (Tensor, Parameter, *torch_private.TRACER_TENSORS)

# While `explain` runs, the observer that is told of each plan and node.
current_observer: ContextVar[Any] = ContextVar("fastcnn_observer", default=None)
_get_observer = current_observer.get


def get_mode(x: object) -> Hashable | None:
    """Returns the settings that a plan for the input `x` depends on, as part of a cache key.

    None if no plan may run: kernels take raw pointers, which no tracer, dispatch mode, function
    transform or tensor subclass can see.
    """
    if (type(x) is not Tensor and type(x) is not Parameter) or torch_private.is_intercepted():
        return None
    is_cuda = x.is_cuda
    device_type = "cuda" if is_cuda else "cpu"
    return (
        torch.is_grad_enabled(),
        torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type),
        torch_private.get_saved_tensors_hooks(False) is None,
        get_forced_backend(),
        _get_observer(),
        gpu.get_settings() if is_cuda else torch.get_num_threads(),
    )


def is_transform_active() -> bool:
    """Whether vmap, forward-mode AD or the like is active, which only ATen's operators support."""
    return torch_private.is_functorch_active() or torch_private.is_forward_ad_active()


def is_eager_mode() -> bool:
    """Whether calls run as they are made, with no tracer or dispatch mode recording them."""
    return not (is_compiling() or torch_private.is_dispatch_mode_active())


def is_plain_tensor(value: object) -> bool:
    """Whether an op may read this value's shape and reshape it, which a trace would freeze."""
    return (
        type(value) in _PLAIN_TYPES
        and value.layout == torch.strided  # type: ignore[attr-defined]
        and not value.is_nested  # type: ignore[attr-defined]
        and not (
            torch_private.is_capturing_for_fastcnn
            if is_compiling()
            else torch_private.is_jit_tracing
        )()
    )


def requires_gradient(values: Iterable[Any]) -> bool:
    if torch.is_grad_enabled():
        for value in values:
            if isinstance(value, Tensor) and value.requires_grad:
                return True
    return False
