"""A mock Triton driver: launches on meta tensors are compiled and recorded, and need no GPU."""

import contextlib
import functools
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget

from fastcnn.backends import gpu

META = torch.device("meta")
H100 = gpu.DeviceProperties("H100", (9, 0), 132, 227 * 1024)


class Binary:
    """A compiled kernel, as the binary tools see it."""

    def __init__(self, name, cubin, shared):
        self.name, self.cubin, self.shared = name, cubin, shared
        self.ptx = None

    def _inspect(self, tool, *flags):
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(self.cubin)
            file.flush()
            command = [tool.path, *flags, file.name]
            return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    @functools.cached_property
    def resources(self):
        report = self._inspect(triton.knobs.nvidia.cuobjdump, "-res-usage")
        return {name: int(count) for name, count in re.findall(r"([A-Z]+):(\d+)", report)}

    @functools.cached_property
    def instructions(self):
        listing = self._inspect(triton.knobs.nvidia.nvdisasm, "-c", "-ndf")
        return re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)", listing)

    @property
    def spills(self):
        """A stack frame alone does not imply spills: the compiler sometimes leaves an unused
        one."""
        return self.resources["STACK"] > 0 and self.count("LDL|STL") > 0

    def count(self, pattern):
        return sum(bool(re.match(pattern, name)) for name in self.instructions)


class LaunchRecord(NamedTuple):
    binary: Binary
    grid: tuple[int, int, int]
    stream: int
    arguments: tuple


class Driver:
    def __init__(self, properties):
        self.properties = properties
        self.utils = self
        self.stream = 0
        self.launches = []

    def get_current_target(self):
        major, minor = self.properties.capability
        return GPUTarget("cuda", 10 * major + minor, 32)

    def get_current_device(self):
        return self.properties.capability  # Triton keeps its compiled kernels by this key.

    def get_current_stream(self, device):
        return self.stream

    def get_device_properties(self, device):
        return {"max_shared_mem": self.properties.shared_memory}

    def load_binary(self, name, cubin, shared, device):
        return name, Binary(name, cubin, shared), 0, 0, 1024

    def record_ptx(self, module, binary, name, files, key):
        binary.ptx = Path(files[f"{name}.ptx"]).read_text()

    def unload_module(self, module):
        pass

    def launcher_cls(self, source, metadata):
        def launch(x, y, z, stream, binary, packed, launch_metadata, enter, leave, *arguments):
            assert len(arguments) == len(source.signature)
            assert 0 < x < 2**31 and 0 < y < 2**16 and 0 < z < 2**16
            self.launches.append(LaunchRecord(binary, (x, y, z), stream, arguments))

        return launch

    def install(self, patch):
        triton.runtime.driver.set_active(self)
        patch.setattr(triton.knobs.runtime, "kernel_load_end_hook", self.record_ptx)
        patch.setattr(gpu, "get_properties", lambda device: self.properties)
        patch.setattr(gpu, "get_stream_handle", self.get_current_stream)
        patch.setattr(gpu, "is_current", lambda index: True)
        patch.setattr(gpu, "use_device", lambda device: contextlib.nullcontext())

    def record(self, kernel, arguments):
        self.launches.clear()
        kernel.run(*arguments)
        return list(self.launches)


def make_arguments(problem, config=None):
    """Meta tensors for a forward kernel or, given a BackwardConfig, for a backward one."""
    specs = problem.operands
    if config is not None:
        specs = (config.grad, *problem.select_saved_tensors(specs, problem.output, problem.saved))
    return [spec and spec.empty() for spec in specs]
