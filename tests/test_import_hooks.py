"""`call_after_import` runs its callback once, whichever import comes first."""

import importlib
import importlib.util
import sys

import pytest

from fastcnn.import_hooks import call_after_import


@pytest.fixture
def module_name(tmp_path, monkeypatch):
    (tmp_path / "hooked_module.py").write_text("VALUE = 1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path])
    yield "hooked_module"
    del sys.modules["hooked_module"]


def test_callbacks_run_after_a_later_import(module_name):
    values = []
    for _ in range(2):
        call_after_import(module_name, lambda module: values.append(module.VALUE))
    assert importlib.util.find_spec(module_name) is not None
    assert values == []
    module = importlib.import_module(module_name)
    assert values == [1, 1]
    assert isinstance(module.__loader__, importlib.machinery.SourceFileLoader)


def test_callback_runs_immediately_for_a_loaded_module(module_name):
    module, modules = importlib.import_module(module_name), []
    call_after_import(module_name, modules.append)
    assert modules == [module]
