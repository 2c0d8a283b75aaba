"""The emulator detects each fault in injected_faults.cu."""

import shutil
import subprocess
import sys

import pytest

from . import emulator
from .build import build_library

pytestmark = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs the toolkit's headers")


def run_kernel(sanitizer, name):
    library = str(build_library(sanitizer))
    script = f"import ctypes; ctypes.CDLL({library!r}).run_kernel({name.encode()!r})"
    environment = emulator.make_environment(sanitizer)
    process = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    return process.stderr.decode()


@pytest.mark.parametrize(
    "sanitizer", ["none", "address", pytest.param("thread", marks=pytest.mark.slow)]
)
def test_correct_kernel_passes(sanitizer):
    assert run_kernel(sanitizer, "correct") == "result 64\n"


@pytest.mark.parametrize(
    ("sanitizer", "name", "expected_report"),
    [
        ("address", "global_overrun", "heap-buffer-overflow"),
        ("address", "static_shared_overrun", "global-buffer-overflow"),
        ("address", "dynamic_shared_overrun", "heap-buffer-overflow"),
        ("address", "misaligned_vector", "misaligned address"),
        ("address", "misaligned_predicated_load", "misaligned address"),
        pytest.param("thread", "missing_barrier", "data race", marks=pytest.mark.slow),
        pytest.param("thread", "non_atomic_add", "data race", marks=pytest.mark.slow),
        ("none", "early_return", "deadlock"),
        ("none", "missing_dependency_sync", "sync_grid_dependency"),
    ],
)
def test_fault_is_detected(sanitizer, name, expected_report):
    assert expected_report in run_kernel(sanitizer, name)
