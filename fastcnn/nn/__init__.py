"""All of `torch.nn`, faster where fastcnn has a kernel. Other names are torch's own objects."""

import sys as _sys
from typing import TYPE_CHECKING

import torch.nn as _torch_nn

from . import eager_quantization as _eager_quantization  # noqa: F401
from . import functional as functional
from . import integrations as _integrations  # noqa: F401
from . import scripting as _scripting  # noqa: F401
from .aliases import TorchSubmoduleFinder as _TorchSubmoduleFinder
from .layers import AdaptiveAvgPool2d as AdaptiveAvgPool2d
from .layers import AvgPool2d as AvgPool2d
from .layers import BatchNorm2d as BatchNorm2d
from .layers import Conv2d as Conv2d
from .layers import ConvReLU2d as ConvReLU2d
from .layers import ConvTranspose2d as ConvTranspose2d
from .layers import CrossEntropyLoss as CrossEntropyLoss
from .layers import Dropout as Dropout
from .layers import GroupNorm as GroupNorm
from .layers import InstanceNorm2d as InstanceNorm2d
from .layers import Linear as Linear
from .layers import MaxPool2d as MaxPool2d
from .layers import SumPool2d as SumPool2d
from .layers_1d import AdaptiveAvgPool1d as AdaptiveAvgPool1d
from .layers_1d import AvgPool1d as AvgPool1d
from .layers_1d import BatchNorm1d as BatchNorm1d
from .layers_1d import Conv1d as Conv1d
from .layers_1d import ConvTranspose1d as ConvTranspose1d
from .layers_1d import MaxPool1d as MaxPool1d
from .sequential import Sequential as Sequential

_sys.meta_path.insert(0, _TorchSubmoduleFinder())

if TYPE_CHECKING:
    from torch.nn import *  # type: ignore[assignment, no-redef]  # noqa: F403

    # torch.nn exports `functional` too. mypy keeps a name's first binding, and pyright its last.
    from . import functional as functional
else:
    _names = [name for name in vars(_torch_nn) if not name.startswith("_")]
    globals().update({name: getattr(_torch_nn, name) for name in _names if name not in globals()})
    __all__ = [*_names, "ConvReLU2d", "SumPool2d"]

    def __getattr__(name: str) -> object:
        """torch.nn gains a name whenever one of its submodules is first imported."""
        if name.startswith("__") or not hasattr(_torch_nn, name):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(_torch_nn, name)
