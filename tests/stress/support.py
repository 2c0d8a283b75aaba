"""Shared by the stress tests: a model with every op, and a subprocess runner."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fastcnn
from tests.support.calls import make_integers

from .sanitized import ROOT

_TIMEOUT_SECONDS = 1200

requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def make_all_ops_model(nn):
    """Takes images of 3 channels and any size from 4x4. `nn` is torch's or fastcnn's."""
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(16, 16, 3, padding=1, bias=False),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 16, 3, padding=1, groups=16),
        nn.MaxPool2d(3, 2, 1),
        nn.ConvTranspose2d(16, 16, 2, 2),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(16, 10),
    )


class CustomForwardSequential(torch.nn.Sequential):
    """Has a `forward` of its own, so `accelerate` captures it."""

    def forward(self, x):
        for layer in self:
            x = layer(x)
        return x


def make_model(kind):
    """`make_all_ops_model`, as "sequential" or "accelerated"."""
    torch.manual_seed(0)
    if kind == "sequential":
        return make_all_ops_model(fastcnn.nn)
    return fastcnn.accelerate(CustomForwardSequential(*make_all_ops_model(torch.nn)))


def make_batch(batch, height, width):
    return make_integers(batch, 3, height, width), torch.arange(batch) % 10


def read_process_memory(field):
    """Bytes: VmRSS now, VmHWM at the peak, or VmSize of address space."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))


def run_in_subprocess(function, *arguments):
    """Calls a function of a test module where a hang or a crash fails one test alone."""
    code = f"from {function.__module__} import {function.__name__} as run; run(*{arguments!r})"
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, start_new_session=True) as child:
        try:
            assert child.wait(_TIMEOUT_SECONDS) == 0
        finally:
            if child.returncode is None:
                os.killpg(child.pid, signal.SIGKILL)
