"""The CPU kernels under GCC's AddressSanitizer and UndefinedBehaviorSanitizer.

They are built in a directory of their own, so the ordinary module and its objects stay as they are.
"""

import ctypes
import functools
import importlib.util
import os
import shlex
import subprocess
import sys
from pathlib import Path

from fastcnn.backends import cpu

ROOT = Path(__file__).parents[2]
BUILD_DIRECTORY = ROOT / "build" / "sanitized"
COMPILER = shlex.split(os.environ.get("CXX", "g++"))
SANITIZERS = "-fsanitize=address,undefined,float-cast-overflow"
FLAGS = [
    SANITIZERS,
    "-fno-sanitize-recover=all",
    "-D_GLIBCXX_ASSERTIONS",
    "-O1",
    "-g1",
    # Both cut the compile time of unrolled kernels.
    "--param=asan-instrumentation-with-call-threshold=0",
    "-fno-sanitize-address-use-after-scope",
    f"-include{Path(__file__).with_name('masked_accesses.h')}",
]
_FAILING_ALLOCATIONS = (
    "-Wl,--wrap=aligned_alloc,--wrap=_Znwm",
    "-fPIC",
    str(Path(__file__).with_name("failing_allocations.cpp")),
)
_ASAN_OPTIONS = (
    "detect_leaks=0",  # Python and torch keep memory until they exit.
    "malloc_context_size=0",
    "quarantine_size_mb=16",
    "redzone=128",
    "malloc_fill_byte=255",  # Scratch memory starts as NaN.
    f"max_malloc_fill_size={1 << 30}",
)


@functools.cache
def build_module():
    """Returns the module's path."""
    BUILD_DIRECTORY.mkdir(parents=True, exist_ok=True)
    for entry in ROOT.iterdir():
        link = BUILD_DIRECTORY / entry.name
        if entry.name != "build" and not link.is_symlink():
            link.symlink_to(entry)
    settings = {
        "FASTCNN_BUILD": "cpu",
        "CXX": shlex.join(COMPILER),
        "CXXFLAGS": shlex.join(FLAGS),
        "LDFLAGS": shlex.join([SANITIZERS, *_FAILING_ALLOCATIONS]),
    }
    command = [sys.executable, "setup.py", "--quiet", "build_ext", "--build-lib", "lib"]
    subprocess.run(command, cwd=BUILD_DIRECTORY, env=os.environ | settings, check=True)
    (module,) = BUILD_DIRECTORY.glob(f"lib/fastcnn/_cpu.{sys.implementation.cache_tag}*.so")
    return module


def make_environment():
    """For a Python process that loads sanitized code."""
    # ASan must come first, and it looks for the C++ library's `throw` as it starts.
    libraries = (
        subprocess.check_output([*COMPILER, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    )
    return os.environ | {
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": ":".join(_ASAN_OPTIONS),
        "UBSAN_OPTIONS": "print_stacktrace=1",
    }


def load_module(path):
    """Replaces `fastcnn._cpu` by the module at `path`. Call it before any kernel is loaded."""
    spec = importlib.util.spec_from_file_location("fastcnn._cpu", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    assert cpu.load_extension().__file__ == path and hasattr(
        ctypes.CDLL(path), "allocations_until_failure"
    )
