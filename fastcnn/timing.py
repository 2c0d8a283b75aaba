"""Times calls: wall time for the benchmarks, and device and launch time for the autotuner."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from . import torch_private

Call = Callable[[], object]

ROUND_COUNT = 7
_GPU_ROUND_COUNT = 3
_CYCLES_PER_MICROSECOND = 2500  # No slower than any GPU's clock, so a stall is long enough.


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def time_call(call: Call, device: torch.device, repeats: int = 1) -> float:
    """Returns the wall time per call in seconds, including the device's work."""
    _synchronize(device)
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    _synchronize(device)
    return (time.perf_counter() - start) / repeats


class Candidate(NamedTuple):
    call: Call
    reset: Callable[[], None] = lambda: None  # Runs before each round, untimed.


def wait_until_idle(poll_interval: float = 0.01, max_polls: int = 100) -> None:
    """Waits until worker threads have stopped spinning after a call."""
    for _ in range(max_polls):
        before = time.process_time()
        time.sleep(poll_interval)
        if time.process_time() - before < poll_interval / 10:
            return


def time_interleaved(
    candidates: dict[str, Candidate],
    device: torch.device,
    budget: float,
    has_separate_thread_pools: bool = False,
) -> dict[str, float]:
    """Returns the median seconds per call. Interleaved rounds spread machine drift evenly.

    With `has_separate_thread_pools`, each round waits for the previous candidate's threads to
    sleep, and wakes its own with an untimed call.
    """
    repeats = {}
    for name, candidate in candidates.items():
        estimate = min(time_call(candidate.call, device) for _ in range(2))
        repeats[name] = max(1, round(budget / ROUND_COUNT / estimate))
    samples: dict[str, list[float]] = {name: [] for name in candidates}
    for _ in range(ROUND_COUNT):
        for name, candidate in candidates.items():
            candidate.reset()
            if has_separate_thread_pools:
                wait_until_idle()
                candidate.call()
            samples[name].append(time_call(candidate.call, device, repeats[name]))
    return {name: statistics.median(times) for name, times in samples.items()}


class Timing(NamedTuple):
    """Microseconds for one call."""

    device: float
    host: float

    def __str__(self) -> str:
        return f"{self.device:.1f} us on the device, {self.host:.1f} us to launch"


def _time_gpu_calls(call: Call, count: int, stall: float) -> Timing:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    # All launches queue up behind the stall, so the events see the device's time alone.
    torch_private.stall_stream(int(stall * _CYCLES_PER_MICROSECOND))
    start.record()
    start_time = time.perf_counter()
    for _ in range(count):
        call()
    host = time.perf_counter() - start_time
    end.record()
    end.synchronize()
    return Timing(start.elapsed_time(end) * 1e3 / count, host * 1e6 / count)


def time_gpu_call(call: Call) -> Timing:
    call()
    estimate = _time_gpu_calls(call, 1, stall=200)
    count = max(1, min(10, int(2000 / max(estimate.device, 1))))
    rounds = [
        _time_gpu_calls(call, count, stall=100 + estimate.host * count)
        for _ in range(_GPU_ROUND_COUNT)
    ]
    return Timing(min(r.device for r in rounds), min(r.host for r in rounds))
