"""Runs each op on one backend, and compares outputs and gradients with torch's in float64."""

import contextlib
from typing import NamedTuple

import torch

from . import backends, dispatch
from .backends import cpu, gpu
from .bench import cases
from .bench.implementations import CaseData
from .bench.jobs import summarize_error
from .bench.verify import verify_case

CASES = (
    "conv:5x3x13x11,out=6,pad=1,pool=max",
    "conv:3x4x10x9,out=5,k=2,stride=2,nhwc",
    "maxpool:3x5x11x9,k=3,pad=1",
    "avgpool:3x5x8x10,nhwc",
    "globalpool:3x5x7x7",
    "norm:3x5x7x9,residual=1",
    "norm:3x19x4x5,act=silu,nhwc",
    "loss:19x37,smoothing=0.1",
    "linear:19x37,out=11",
    "dropout:19x37,p=0.3",
)


class Target(NamedTuple):
    backend: str
    device: torch.device
    isa: str | None = None

    def __str__(self) -> str:
        if self.device.type == "cuda":
            return f"{self.device} ({gpu.get_properties(self.device).name})"
        return self.isa or str(self.device)


class CheckResult(NamedTuple):
    errors: list[float]  # The relative error of each case that passed.
    failures: dict[str, str]


def list_targets(backend: str) -> list[Target]:
    """Returns each device or instruction set on this machine that `backend` supports."""
    host = torch.device("cpu")
    if backend == "cpu":
        return [Target(backend, host, isa) for isa in cpu.supported_isas()]
    gpus = range(torch.cuda.device_count() if gpu.is_available() else 0)
    devices = [host, *(torch.device("cuda", index) for index in gpus)]
    accepts = backends.load_backend(backend).accepts_tensors
    return [Target(backend, device) for device in devices if accepts(device, torch.float32)]


def check_target(target: Target) -> CheckResult:
    result = CheckResult([], {})
    with contextlib.ExitStack() as stack:
        if target.isa:
            stack.enter_context(cpu.use_isa(target.isa))
        stack.enter_context(dispatch.use_backend(target.backend))
        # Cached plans are bound to an instruction set.
        dispatch.clear()
        stack.callback(dispatch.clear)
        for name in CASES:
            case = cases.parse_case(name)
            try:
                data = CaseData.generate(case, target.device, torch.float32)
                result.errors.append(verify_case(case, data, torch.float32).error)
            except Exception as error:
                result.failures[name] = summarize_error(error)
    return result
