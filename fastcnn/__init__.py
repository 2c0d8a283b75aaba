"""Faster drop-in layers for PyTorch CNNs."""

import importlib
from typing import TYPE_CHECKING

from . import nn, ops  # `ops` registers `torch.ops.fastcnn`, which exported programs call.
from .capture import accelerate, explain, freeze, restore
from .dispatch import BackendError, use_backend
from .runtime.replay.graph_cache import empty_cache
from .version import __version__

__all__ = [
    "CNN",
    "BackendError",
    "__version__",
    "accelerate",
    "data",
    "empty_cache",
    "explain",
    "freeze",
    "layers",
    "load",
    "nn",
    "ops",
    "restore",
    "use_backend",
]

if TYPE_CHECKING:
    from . import data, layers
    from .cnn import CNN, load
else:

    def __getattr__(name: str) -> object:
        """Loads the high-level API on first use, which keeps `import fastcnn` light."""
        if name in ("CNN", "load"):
            return getattr(importlib.import_module(".cnn", __name__), name)
        if name in ("data", "layers"):
            return importlib.import_module(f".{name}", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
