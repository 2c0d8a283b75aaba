"""Overrides backend selection, for a block of code or for the process."""

import contextlib
import contextvars
import os
from collections.abc import Iterator

import torch

from .. import backends


class BackendError(RuntimeError):
    """A forced backend cannot run a call."""


def _validate_name(name: str | None, source: str) -> str | None:
    if name is not None and name not in backends.BACKEND_NAMES:
        raise ValueError(
            f"{source}: no backend {name!r}; choose from {', '.join(backends.BACKEND_NAMES)}"
        )
    return name


_DEFAULT_BACKEND = _validate_name(os.environ.get("FASTCNN_BACKEND") or None, "FASTCNN_BACKEND")
_forced_backend = contextvars.ContextVar("fastcnn_backend", default=_DEFAULT_BACKEND)
get_forced_backend = _forced_backend.get


@contextlib.contextmanager
def use_backend(name: str | None) -> Iterator[None]:
    """Run this thread's calls on "cpu", "cuda", "triton" or "torch"; None chooses automatically.

    A call that the backend cannot run raises `BackendError`. A backward pass uses the backend of
    its forward pass, wherever it runs.
    """
    token = _forced_backend.set(_validate_name(name, "use_backend"))
    # Checkpointing and compiled graphs dispatch ops during backward, and autograd's per-device
    # worker threads do not inherit the context variable.
    is_multithreaded = name is None and torch.autograd.is_multithreading_enabled()
    try:
        with torch.autograd.set_multithreading_enabled(is_multithreaded):
            yield
    finally:
        _forced_backend.reset(token)


def make_backend_error(backend: str, description: object) -> BackendError:
    reason = (
        backends.load_backend(backend).get_unavailable_reason() or "it has no kernel for this call"
    )
    return BackendError(f"the {backend!r} backend cannot run {description}: {reason}")
