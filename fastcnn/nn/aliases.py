"""Makes `fastcnn.nn.utils` and similar names import torch's own modules."""

import importlib
import importlib.util
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

_FASTCNN_PREFIX, _TORCH_PREFIX = "fastcnn.nn.", "torch.nn."


class TorchSubmoduleFinder(MetaPathFinder, Loader):
    """Entries in `sys.modules` are not enough: Python would then find `fastcnn.nn.utils.prune`
    in torch's directory, execute it a second time, and replace torch's module with that copy.
    """

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not name.startswith(_FASTCNN_PREFIX):
            return None
        if name.count(".") == 2 and PathFinder.find_spec(name, path):
            return None
        return ModuleSpec(name, self) if importlib.util.find_spec(_get_torch_name(name)) else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_get_torch_name(module.__name__))


def _get_torch_name(name: str) -> str:
    return _TORCH_PREFIX + name.removeprefix(_FASTCNN_PREFIX)
