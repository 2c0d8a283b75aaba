"""Runs a callback once another package is imported, so that fastcnn never has to import it."""

import sys
from collections.abc import Callable, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Callback = Callable[[Any], None]


class _PostImportFinder(MetaPathFinder):
    """Finds one module through the other finders, and calls `callback` after it has executed."""

    def __init__(self, module_name: str, callback: Callback) -> None:
        self.module_name = module_name
        self.callback = callback
        self.is_searching = False  # Another finder may delegate to all of `sys.meta_path` too.

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self.module_name or self.is_searching:
            return None
        self.is_searching = True
        try:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path)
            spec = next(filter(None, specs), None)
        finally:
            self.is_searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _PostImportLoader(spec.loader, self.callback)  # type: ignore[assignment]
        return spec


class _PostImportLoader:
    def __init__(self, loader: Any, callback: Callback) -> None:
        self.loader = loader
        self.callback = callback

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        self.callback(module)


def call_after_import(module_name: str, callback: Callback) -> None:
    """Calls `callback(module)` now if the module is loaded, and otherwise when it is imported."""
    if (module := sys.modules.get(module_name)) is not None:
        callback(module)
    else:
        sys.meta_path.insert(0, _PostImportFinder(module_name, callback))
