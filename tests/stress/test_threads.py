"""Python threads in one model, and thread counts that change."""

import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fastcnn.nn.functional as F
from fastcnn import dispatch
from fastcnn.dispatch import cache
from fastcnn.runtime import dispatcher
from tests.support import calls
from tests.support.model_pairs import assert_close, list_planned_problems

from .support import make_all_ops_model, make_batch, make_model, run_in_subprocess

THREADS = 8
# The last has results large enough for the pool that reuses memory.
SHAPES = [(2, 8, 8), (3, 9, 12), (5, 16, 10), (17, 8, 8), (18, 64, 64)]


def run_step(net, x, labels, between_passes=lambda: None):
    loss = F.cross_entropy(net(x), labels)
    between_passes()
    return loss.detach(), *torch.autograd.grad(loss, list(net.parameters()))


def run_inference(net, x, _):
    with torch.no_grad():
        return (net(x),)


def share_a_model(kind, rounds):
    """Each thread's results must be bitwise equal to a single-threaded run's."""
    torch.set_num_threads(2)
    sys.setswitchinterval(1e-5)
    cache.CAPACITY = 40  # So that threads drop plans that others are using.
    dispatcher.LAUNCH_NANOSECONDS = 0  # Otherwise the small linear layer would fall back to ATen.
    net, batches = make_model(kind).eval(), [make_batch(*shape) for shape in SHAPES]
    tasks = list(itertools.product((run_step, run_inference), batches))
    barrier = threading.Barrier(THREADS, timeout=600)

    def run_thread(thread):
        results = []
        for call_index in range(rounds * len(tasks)):
            if call_index in (0, len(tasks)):
                barrier.wait()  # All threads race on the first calls, which plan and capture.
            run, batch = tasks[(thread + call_index) % len(tasks)]
            results.append(run(net, *batch))
        return results

    with ThreadPoolExecutor(THREADS) as pool:
        results = list(pool.map(run_thread, range(THREADS)))
    expected = [run(net, *batch) for run, batch in tasks]
    assert {"conv", "conv_bn_inference", "conv_transpose", "pool", "linear"} <= {
        p.op_name for p in list_planned_problems()
    }
    for thread, call_index in itertools.product(range(THREADS), range(rounds * len(tasks))):
        actual, expected_result = (
            results[thread][call_index],
            expected[(thread + call_index) % len(tasks)],
        )
        # While one thread captures a graph, the others' calls are stock torch's.
        may_round_differently = kind == "accelerated" and call_index < len(tasks)
        (calls.assert_close if may_round_differently else calls.assert_same_bits)(
            actual, expected_result
        )


@pytest.mark.parametrize(
    ("kind", "rounds"),
    [
        ("sequential", 1),
        pytest.param("sequential", 10, marks=pytest.mark.stress),
        pytest.param("accelerated", 10, marks=pytest.mark.stress),
    ],
)
def test_eight_threads_share_a_model(kind, rounds):
    run_in_subprocess(share_a_model, kind, rounds)


def accumulate_gradients(kind):
    """In training mode, where every thread also updates the batch norm's buffers."""
    net, (x, labels) = make_model(kind), make_batch(6, 12, 12)
    _, *expected = run_step(net, x, labels)
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(lambda _: F.cross_entropy(net(x), labels).backward(), range(32)))
    for parameter, gradient in zip(net.parameters(), expected, strict=True):
        assert_close(parameter.grad, 32 * gradient)


@pytest.mark.stress
@pytest.mark.parametrize("kind", ["sequential", "accelerated"])
def test_eight_threads_add_up_their_gradients(kind):
    run_in_subprocess(accumulate_gradients, kind)


@pytest.mark.parametrize(
    "kind", ["sequential", pytest.param("accelerated", marks=pytest.mark.stress)]
)
def test_the_thread_count_changes_between_passes(set_threads, kind):
    net, reference = make_model(kind), make_all_ops_model(torch.nn).double()
    reference.load_state_dict(net.state_dict())
    x, labels = make_batch(19, 24, 20)
    expected = run_step(reference, x.double(), labels)
    dispatch.clear()
    for forward, backward in itertools.product((1, 2, 5, 17), repeat=2):
        set_threads(forward)
        results = run_step(net, x, labels, lambda count=backward: set_threads(count))
        for actual, expected_tensor in zip(results, expected, strict=True):
            assert_close(actual, expected_tensor.float())
    assert {"conv", "conv_bn_training", "pool", "linear", "loss"} <= {
        p.op_name for p in list_planned_problems()
    }


def change_thread_count_concurrently():
    net, (x, labels) = make_model("sequential"), make_batch(19, 24, 20)
    expected = run_step(net, x, labels)

    def run_thread(thread):
        for call_index in range(20):
            results = run_step(
                net, x, labels, lambda n=thread + call_index: torch.set_num_threads(1 + n % 7)
            )
            for actual, expected_tensor in zip(results, expected, strict=True):
                assert_close(actual, expected_tensor)

    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(run_thread, range(THREADS)))


@pytest.mark.stress
def test_threads_change_the_count_while_others_run():
    run_in_subprocess(change_thread_count_concurrently)
