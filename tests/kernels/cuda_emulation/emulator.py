"""Replaces the extension module by an emulated build, and the GPU by a fake one."""

import contextlib
import importlib.util
import os
import subprocess
import sys

_RUNTIMES = {"none": [], "address": ["libasan.so", "libstdc++.so"], "thread": ["libtsan.so"]}


def make_environment(sanitizer):
    """Returns the environment of a process that loads this sanitizer's build."""
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in _RUNTIMES[sanitizer]
    ]
    return os.environ | {
        "LD_PRELOAD": " ".join(runtimes),
        "OMP_NUM_THREADS": "1",
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:malloc_context_size=0",
        "TSAN_OPTIONS": "halt_on_error=1:ignore_noninstrumented_modules=1:history_size=0",
    }


def install_library(library):
    """From here on, this process's "cuda" backend takes CPU tensors."""
    spec = importlib.util.spec_from_file_location("fastcnn._cuda", library)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])

    from fastcnn.backends import cuda, gpu

    cuda.DEVICE_TYPE = "cpu"
    # Matches shim/device.cpp.
    properties = gpu.DeviceProperties(
        "emulator", (9, 0), multiprocessors=2, shared_memory=227 * 1024
    )
    gpu.is_available = lambda: True
    gpu.get_properties = lambda device: properties
    gpu.get_stream_handle = lambda device_index: 0
    gpu.is_current = lambda device_index: True
    gpu.use_device = lambda device: contextlib.nullcontext()
    gpu.is_capturing = lambda: False
