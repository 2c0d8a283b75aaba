"""Time and memory at ten times the batch, image area or data set: python -m tests.stress.scaling"""

import multiprocessing
import statistics
import time
from pathlib import Path

import torch

import fastcnn
import fastcnn.nn.functional as F

from .support import make_all_ops_model, make_batch, make_model, read_process_memory


def _make_step(batch, height, width):
    net, (x, labels) = make_model("sequential"), make_batch(batch, height, width)
    return lambda: F.cross_entropy(net(x), labels).backward()


def _make_epoch(count):
    images = torch.randint(256, (count, 3, 28, 28), dtype=torch.uint8)
    labels, net = (
        torch.arange(count) % 10,
        fastcnn.CNN(make_all_ops_model(fastcnn.nn), accelerate=False),
    )
    return lambda: net.fit(images, labels, verbose=False)


# Each takes a scale, and makes the data and the work to be done on it.
WORKLOADS = {
    "batch": lambda scale: _make_step(round(64 * scale), 64, 64),
    "image area": lambda scale: _make_step(64, round(64 * scale**0.5), round(64 * scale**0.5)),
    "data set": lambda scale: _make_epoch(round(6000 * scale)),
}


def _measure(name, scale, repeats):
    WORKLOADS[name](1 / 32)()  # Imports and threads are not part of it.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = read_process_memory("VmRSS")
    work, seconds = WORKLOADS[name](scale), []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds), read_process_memory("VmHWM") - before


def measure_workload(name, scale, repeats):
    """Seconds for the work, and the peak bytes of it and its data, in a new process."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_measure, (name, scale, repeats))


if __name__ == "__main__":
    for name in WORKLOADS:
        (seconds, size), (more_seconds, larger) = (
            measure_workload(name, scale, 7) for scale in (1, 10)
        )
        print(
            f"{name:10}  {seconds:.4f} s to {more_seconds:.4f} s ({more_seconds / seconds:.1f}×),"
            f"  {size >> 20} MiB to {larger >> 20} MiB ({larger / size:.1f}×)"
        )
