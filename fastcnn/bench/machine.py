"""The machine's description, and its measured roofline peaks."""

import os
import platform
import re
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from .. import backends, timing
from ..backends import cpu, gpu
from ..version import __version__


def describe_machine(device: torch.device) -> dict[str, Any]:
    return {
        "cpu": _get_cpu_name(),
        "isa": None if cpu.get_unavailable_reason() else cpu.get_isa(),
        "threads": torch.get_num_threads(),
        "gpu": gpu.get_properties(device).name if device.type == "cuda" else None,
        "backends": [
            name
            for name in backends.BACKEND_NAMES
            if not backends.load_backend(name).get_unavailable_reason()
        ],
        "versions": get_versions(),
        "commit": os.environ.get("FASTCNN_COMMIT") or _get_commit(),
    }


def get_versions() -> dict[str, object]:
    return {
        "fastcnn": __version__,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "triton": _get_package_version("triton"),
        "cuda": torch.version.cuda,
        "cudnn": torch.backends.cudnn.version() if gpu.is_available() else None,
    }


def _get_package_version(name: str) -> str | None:
    return next((package.version for package in metadata.distributions(name=name)), None)


def _get_cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return match[1] if match else platform.processor() or platform.machine()


def _get_commit() -> str | None:
    root = Path(__file__).parents[2]
    if not (root / ".git").exists():
        return None
    command = ["git", "-C", str(root), "describe", "--always", "--dirty"]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None


def measure_roofline_peaks(device: torch.device, dtype: torch.dtype) -> dict[str, float]:
    """Returns the copy bandwidth (bytes read plus written) and torch's peak FLOP rate.

    The rate is the higher of a GEMM's and a many-channel convolution's, because either library can
    be far from the peak. On a GPU it is the tensor cores' rate.
    """
    scale = 8 if device.type == "cuda" else 1

    def measure_rate(units_per_call: int, call: timing.Call) -> float:
        call()
        return units_per_call / min(timing.time_call(call, device, scale) for _ in range(5))

    source = torch.rand(scale * 2**25, device=device)
    target = torch.empty_like(source)
    matrix = torch.randn(1024 * scale, 1024 * scale, device=device, dtype=dtype)
    x, weight = (
        torch.randn(shape, device=device, dtype=dtype).to(memory_format=torch.channels_last)
        for shape in ((16 * scale, 256, 34, 34), (256, 256, 3, 3))
    )
    return {
        "bytes_per_second": measure_rate(2 * source.nbytes, lambda: target.copy_(source)),
        "flops_per_second": max(
            measure_rate(2 * len(matrix) ** 3, lambda: matrix @ matrix),
            measure_rate(2 * len(x) * 32 * 32 * weight.numel(), lambda: torch.conv2d(x, weight)),
        ),
    }
