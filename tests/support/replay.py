"""Runs a scenario with and without automatic CUDA graphs."""

import collections
import contextlib
import os
from unittest import mock

import torch

from fastcnn import dispatch, nn
from fastcnn.runtime.replay import graph_cache
from fastcnn.runtime.replay.captured_program import CapturedProgram

WARM_UP_COUNT = 2


def make_net(device, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(
        *(nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU()),
        *(nn.Conv2d(4, 4, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 3)),
    ).to(device)


def draw_batch(device, batch_size=4):
    return torch.randn(batch_size, 2, 6, 6, device=device)


def list_gradients(net):
    return [parameter.grad for parameter in net.parameters()]


@contextlib.contextmanager
def count_replays():
    """Yields a counter of "forward" and "backward" replays, without those of validation."""
    counts, replay = collections.Counter(), CapturedProgram.replay

    def replay_counted(program, inputs):
        if hasattr(program, "results"):
            counts["backward" if inputs[1] is None else "forward"] += 1
        return replay(program, inputs)

    with mock.patch.object(CapturedProgram, "replay", replay_counted):
        yield counts


def run_scenario(scenario, is_enabled):
    dispatch.clear()
    graph_cache.empty_cache()
    torch.manual_seed(0)
    with (
        mock.patch.dict(os.environ, FASTCNN_CUDA_GRAPHS=str(int(is_enabled))),
        mock.patch.object(graph_cache, "MIN_CALL_COUNT", WARM_UP_COUNT),
        count_replays() as counts,
    ):
        return scenario(), counts


def compare_with_launch_loop(scenario):
    """Asserts that replays give the same bits. Returns the forward and backward replay counts."""
    expected, counts = run_scenario(scenario, is_enabled=False)
    assert not counts
    actual, counts = run_scenario(scenario, is_enabled=True)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    return counts["forward"], counts["backward"]


def train(net, draw_inputs, step_count=6):
    """Returns every step's output and gradients, and the final state."""
    optimizer, history = torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9), []
    for _ in range(step_count):
        optimizer.zero_grad()
        y = net(draw_inputs())
        y.float().square().mean().backward()
        optimizer.step()
        history.append([y, *list_gradients(net)])
    return history, net.state_dict()
