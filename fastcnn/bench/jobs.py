"""The jobs that a benchmark worker process runs. Each returns JSON-serializable data."""

import contextlib
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from .. import dispatch, timing
from . import machine, measurement
from .cases import Case
from .implementations import FASTCNN, RUNTIMES, CaseData, Implementation, is_baseline_applicable
from .verify import verify_case

Record = dict[str, Any]


@dataclass(frozen=True)
class Settings:
    device: torch.device
    dtype: torch.dtype
    threads: int
    peers: tuple[str, ...]  # The baselines. The field names are keys of the JSON output.
    modes: tuple[str, ...]  # "eager" and, on a GPU, "graph".
    budget: float  # Seconds of timing per implementation and mode.

    def list_implementations(self, case: Case) -> list[str]:
        return [
            FASTCNN,
            *(baseline for baseline in self.peers if is_baseline_applicable(baseline, case)),
        ]

    @property
    def uses_freeze(self) -> bool:
        """A runtime prepares its copy of the weights once, so beside one fastcnn does too."""
        return not RUNTIMES.keys().isdisjoint(self.peers)

    def apply(self) -> None:
        torch.set_num_threads(self.threads)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device.index or 0)
            torch.backends.cudnn.benchmark = True


def summarize_error(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0] if lines else ''}"


@contextlib.contextmanager
def _record_errors(record: Record, error_key: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        record["errors"][error_key] = summarize_error(error)
        record["tracebacks"][error_key] = traceback.format_exc()


def collect_machine_info(settings: Settings) -> Record:
    return machine.describe_machine(settings.device) | machine.measure_roofline_peaks(
        settings.device, settings.dtype
    )


def check_device(settings: Settings) -> None:
    """Raises if a fault, or a failed graph capture, has left the device unusable."""
    torch.rand(1, device=settings.device).item()


def run_benchmark(case: Case, settings: Settings) -> Record:
    """Verifies and times a case. A wrong result is not timed, and a failing baseline is omitted."""
    record: Record = {"seconds": {}, "peak_memory": {}, "errors": {}, "tracebacks": {}}
    torch.compiler.reset()
    dispatch.clear()
    with _record_errors(record, FASTCNN):
        data = CaseData.generate(case, settings.device, settings.dtype)
        record |= verify_case(case, data, settings.dtype, settings.uses_freeze)._asdict()
        implementations = {
            name: Implementation(name, case, data, settings.dtype, settings.uses_freeze)
            for name in settings.list_implementations(case)
        }
        for mode in settings.modes:
            record["seconds"][mode] = _time_implementations(implementations, mode, settings, record)
    record["kernels"] = [
        {"problem": str(plan.problem), "kernels": list(plan.kernel_names)}
        for plan in dispatch.plans()
    ]
    return record


def _time_implementations(
    implementations: dict[str, Implementation], mode: str, settings: Settings, record: Record
) -> Record:
    candidates = {}
    for name, implementation in implementations.items():
        with _record_errors(record, f"{name}, {mode} mode"):
            call = measurement.warm_up(implementation.make_timed_call(capturable=mode == "graph"))
            if name not in record["peak_memory"]:
                record["peak_memory"][name] = measurement.measure_peak_memory(call, settings.device)
            timed_call = measurement.capture_cuda_graph(call) if mode == "graph" else call
            candidates[name] = timing.Candidate(timed_call, implementation.reset)
    return timing.time_interleaved(
        candidates, settings.device, settings.budget, not RUNTIMES.keys().isdisjoint(candidates)
    )


def _make_timed_call(name: str, case: Case, settings: Settings) -> timing.Call:
    data = CaseData.generate(case, settings.device, settings.dtype)
    return Implementation(name, case, data, settings.dtype, settings.uses_freeze).make_timed_call()


def profile_case(case: Case, settings: Settings) -> Record:
    call = measurement.warm_up(_make_timed_call(FASTCNN, case, settings))
    return {"profile": measurement.profile_kernels(call, settings.device)}


def compile_implementation(name: str, case: Case, settings: Settings) -> None:
    """Runs an implementation once, to populate Inductor's and Triton's caches."""
    torch.compiler.reset()
    _make_timed_call(name, case, settings)()
    torch.cuda.empty_cache()
