"""Forked and spawned workers that call fastcnn. A worker that hangs runs into a time limit."""

import itertools
import multiprocessing
import threading
import time

import pytest
import torch
from torch.utils.data import DataLoader, Dataset

import fastcnn
import fastcnn.nn.functional as F
from fastcnn import dispatch
from fastcnn.dispatch import cached_plans
from tests.support.model_pairs import (
    assert_close,
    list_planned_ops,
    list_planned_problems,
    make_conv_block,
)

from .support import CustomForwardSequential, make_batch, make_model, run_in_subprocess

TIMEOUT_SECONDS = 120


class Features(Dataset):
    """Each item has a result large enough for the pool that reuses memory, and a net's output."""

    def __init__(self, kind):
        self.net, self.weight = make_model(kind).eval(), torch.randn(16, 3, 3, 3)
        self.images = [make_batch(2, 96, 96 + index % 2)[0] for index in range(8)]

    def __len__(self):
        return len(self.images)

    @torch.no_grad()
    def __getitem__(self, index):
        x = self.images[index]
        results = F.conv2d(x, self.weight, padding=1), self.net(x)
        assert "conv_bn_inference" in {problem.op_name for problem in list_planned_problems()}
        return results


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork")
@pytest.mark.parametrize(
    ("method", "kind"),
    [
        ("fork", "sequential"),
        pytest.param("fork", "accelerated", marks=pytest.mark.stress),
        pytest.param("spawn", "sequential", marks=pytest.mark.stress),
        pytest.param("spawn", "accelerated", marks=pytest.mark.stress),
    ],
)
def test_loader_workers_call_the_ops(set_threads, method, kind):
    set_threads(3)  # The parent has started OpenMP threads, which a forked child lacks.
    features = Features(kind)
    expected = [features[index] for index in range(len(features))]
    options = {"multiprocessing_context": method, "timeout": TIMEOUT_SECONDS}
    results = []
    for item in DataLoader(features, batch_size=None, num_workers=2, **options):
        results.append(item)
        features[0]  # The parent runs kernels too, while it holds the workers' results.
    for actual, expected_tensor in zip(
        itertools.chain(*results), itertools.chain(*expected), strict=True
    ):
        assert_close(actual, expected_tensor)


def assert_runs_in_a_fork(function):
    def run_worker():
        torch.set_num_threads(1)  # As a DataLoader does. Stock torch hangs without it.
        function()

    child = multiprocessing.get_context("fork").Process(target=run_worker, daemon=True)
    child.start()
    child.join(TIMEOUT_SECONDS)
    child.kill()
    assert child.exitcode == 0


def run_conv(size):
    y = F.conv2d(torch.ones(1, 1, size, size), torch.ones(2, 1, 3, 3))
    assert (y == 9).all()


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_a_fork_while_another_thread_stores_a_plan():
    storing = threading.Event()

    class SlowKey:
        def __hash__(self):
            storing.set()
            time.sleep(0.2)
            return 0

    dispatch.clear()
    thread = threading.Thread(target=cached_plans.add, args=(SlowKey(), None))
    thread.start()
    storing.wait()
    try:
        assert_runs_in_a_fork(lambda: run_conv(8))
    finally:
        thread.join()
        dispatch.clear()


def fork_while_a_thread_runs_kernels(forks):
    """The child repeats the call that the other thread was running at the fork."""
    size, stop = 200, False

    def run_worker():
        nonlocal size
        while not stop:
            dispatch.clear()
            size = 200 + (size + 1) % 50
            run_conv(size)

    thread = threading.Thread(target=run_worker, daemon=True)
    thread.start()
    for _ in range(forks):
        assert_runs_in_a_fork(lambda: run_conv(size))
    stop = True
    thread.join()


@pytest.mark.stress
def test_forks_while_another_thread_runs_new_shapes():
    run_in_subprocess(fork_while_a_thread_runs_kernels, 200)


def fork_during_a_capture():
    net, (x, _) = make_model("accelerated"), make_batch(2, 8, 8)
    capturing = threading.Event()
    torch._dynamo.on_compile_start(lambda *_: (capturing.set(), time.sleep(0.5)))
    thread = threading.Thread(target=net, args=(x,))
    thread.start()
    capturing.wait()

    def capture_another():
        dispatch.clear()
        fastcnn.accelerate(CustomForwardSequential(*make_conv_block(torch.nn)))(x)
        assert list_planned_ops() == ["conv+max"]

    assert_runs_in_a_fork(capture_another)
    thread.join()


@pytest.mark.stress
def test_a_fork_while_another_thread_captures_a_model():
    run_in_subprocess(fork_during_a_capture)
