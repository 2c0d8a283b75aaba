"""Memory stays flat over a long run, grows in proportion to the work, and may run out."""

import gc
import random
import resource
import sys

import pytest
import torch

import fastcnn
import fastcnn.nn.functional as F
from fastcnn import dispatch
from fastcnn.dispatch import cache
from tests.support.calls import (
    Call,
    assert_close,
    make_integers,
    run_forward_backward,
    to_channels_last,
)

from . import scaling
from .support import make_batch, make_model, read_process_memory, requires_linux, run_in_subprocess

pytestmark = requires_linux

MIB = 1 << 20


def train_on_changing_shapes(kind, steps, plans):
    """Compares the second quarter of the run, when all caches are full, with the last."""
    torch.set_num_threads(2)
    cache.CAPACITY = plans
    net, rng = make_model(kind), random.Random(0)
    optimizer = torch.optim.SGD(net.parameters(), lr=1e-3, momentum=0.9)
    resident, blocks = [], []
    for quarter in range(4):
        peak_bytes = 0
        for step in range(steps // 4):
            # Large results go to the pool that reuses memory, and the first steps fill it.
            large = step % 250 == 0 or (quarter == 0 and step < 20)
            batches, sizes = ((16, 20), (64, 72)) if large else ((2, 6), (4, 24))
            x, labels = make_batch(rng.randint(*batches), rng.randint(*sizes), rng.randint(*sizes))
            optimizer.zero_grad()
            loss = F.cross_entropy(F.dropout(net(x), 0.1), labels)
            loss.backward()
            optimizer.step()
            if step % 25 == 0:
                peak_bytes = max(peak_bytes, read_process_memory("VmRSS"))
        gc.collect()
        resident.append(peak_bytes)
        blocks.append(sys.getallocatedblocks())
    print(f"MiB by quarter: {[size // MIB for size in resident]}; Python objects: {blocks}")
    assert loss.isfinite() and len(dispatch.cached_plans) == plans
    assert blocks[3] - blocks[1] < min(steps / 4, 2000)  # One for each step would be steps / 2.
    assert resident[3] - resident[1] < 16 * MIB


@pytest.mark.parametrize(
    ("kind", "steps", "plans"),
    [
        ("sequential", 1200, 16),
        pytest.param("sequential", 100_000, cache.CAPACITY, marks=pytest.mark.stress),
        pytest.param("accelerated", 10_000, cache.CAPACITY, marks=pytest.mark.stress),
    ],
)
def test_memory_is_flat_while_shapes_change(kind, steps, plans):
    run_in_subprocess(train_on_changing_shapes, kind, steps, plans)


@pytest.mark.stress
@pytest.mark.parametrize("name", scaling.WORKLOADS)
def test_memory_grows_in_proportion(name):
    (_, usual), (_, tenfold) = (
        scaling.measure_workload(name, scale, repeats=2) for scale in (1, 10)
    )
    print(f"{name}: {usual // MIB} MiB, then {tenfold // MIB} MiB")
    assert 2 * usual < tenfold < 11 * usual


def _list_calls():
    x, ones = make_integers(24, 16, 64, 64), torch.ones(16)
    rows = x.view(-1, 256)
    return [
        Call("conv2d_relu_pool", x[:, :3].contiguous(), make_integers(32, 3, 5, 5)),
        Call("conv2d", to_channels_last(x), make_integers(16, 16, 3, 3), ones),
        Call("conv2d_relu", x, make_integers(64, 16, 1, 1)),
        Call("conv2d", x, make_integers(16, 1, 3, 3), groups=16),
        Call("conv_transpose2d", x, make_integers(16, 4, 2, 2), stride=2),
        Call("max_pool2d", x, 3, 1),
        Call("avg_pool2d", to_channels_last(x), 2),
        Call("adaptive_avg_pool2d", x, 1),
        Call("batch_norm", x, None, None, ones, ones, True),
        Call("linear_relu", rows, make_integers(256, 256)),
        Call("dropout", x),
        Call("cross_entropy", rows, torch.arange(len(rows)) % 256),
    ]


def run_out_of_memory():
    """Raises the limit on address space until each call completes, forward and backward."""
    torch.set_num_threads(3)
    unlimited = resource.getrlimit(resource.RLIMIT_AS)
    for call in _list_calls():
        function, inputs = call.bind_fastcnn("cpu"), call.make_inputs("cpu")

        def run_call(function=function, inputs=inputs):
            torch.default_generator.manual_seed(0)
            return run_forward_backward(function, inputs)

        expected, actual, failures = run_call(), None, 0
        while actual is None:
            fastcnn.empty_cache()
            limit = read_process_memory("VmSize") + round(MIB / 2 * 1.3**failures)
            resource.setrlimit(resource.RLIMIT_AS, (limit, unlimited[1]))
            try:
                actual = run_call()
            except (MemoryError, RuntimeError) as error:
                assert isinstance(error, MemoryError) or "allocate memory" in str(error)
                failures += 1
            finally:
                resource.setrlimit(resource.RLIMIT_AS, unlimited)
        assert failures, f"{call} never ran out"
        assert_close(actual, expected)


def test_running_out_of_memory_raises_and_the_next_call_works(monkeypatch):
    # Otherwise malloc would serve the calls from its free lists.
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")
    monkeypatch.setenv("MALLOC_ARENA_MAX", "1")
    run_in_subprocess(run_out_of_memory)
