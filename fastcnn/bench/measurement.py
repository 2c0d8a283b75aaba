"""Warms a call up, and measures its peak memory and its time per kernel."""

import itertools
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from ..runtime.replay.graph_cache import MIN_CALL_COUNT, empty_cache
from ..timing import Call, time_call

WARM_UP_CALL_COUNT = 3


def warm_up(call: Call) -> Call:
    """On a GPU, this includes the calls before a plan captures its CUDA graph."""
    for _ in range(WARM_UP_CALL_COUNT + MIN_CALL_COUNT * torch.cuda.is_initialized()):
        call()
    return call


def capture_cuda_graph(call: Call) -> Call:
    """Captures `call` in a CUDA graph, and returns a function that replays it."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        warm_up(call)
        with torch.cuda.graph(graph, stream=stream):
            call()

    # The graph uses the call's tensors, such as optimizer state, without owning them.
    def replay(_keep_alive: Call = call) -> None:
        graph.replay()

    return warm_up(replay)


def measure_peak_memory(call: Call, device: torch.device) -> int:
    """Returns the peak number of bytes that `call` holds from torch's allocator."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    empty_cache()  # Blocks that the CPU backend has cached would otherwise not be counted.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    events: list[Any] = profile.kineto_results.events() if profile.kineto_results else []
    allocations = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    return max(itertools.accumulate(byte_count for _, byte_count in allocations), default=0)


def profile_kernels(call: Call, device: torch.device, call_count: int = 5) -> list[dict[str, Any]]:
    """Returns the time and count per call of each GPU kernel or CPU op, slowest first."""
    on_gpu = device.type == "cuda"
    activity = ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU
    with torch.profiler.profile(activities=[activity], acc_events=True) as profile:
        time_call(call, device, call_count)
    rows = []
    for event in profile.key_averages():
        microseconds = event.self_device_time_total if on_gpu else event.self_cpu_time_total
        if microseconds:
            seconds_per_call = microseconds / 1e6 / call_count
            rows.append(
                {"name": event.key, "seconds": seconds_per_call, "count": event.count / call_count}
            )
    return sorted(rows, key=lambda row: -row["seconds"])
