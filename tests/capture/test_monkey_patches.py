"""A patch of a torch function sees each call that it would see without fastcnn."""

import functools
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fastcnn
from fastcnn import dispatch
from fastcnn.capture import fx_ops
from fastcnn.nn.monkey_patches import WATCHED_NAMES, find_patched_function
from tests.support.model_pairs import assert_close, list_planned_ops

from .support import LambdaModule, assert_same_step, make_images, make_model_pair

pytestmark = pytest.mark.no_launch_threshold


def make_sequential():
    layers = nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(36, 2))


def make_captured_model():
    return LambdaModule(lambda m, x: m.layers(x).relu(), layers=make_sequential())


def patch_function(patch, owner, name):
    """Adds 1 to each result. Returns the list that records the calls."""
    original, calls = getattr(owner, name), []

    @functools.wraps(original)
    def add_one(*args, **kwargs):
        calls.append(name)
        return original(*args, **kwargs) + 1

    patch.setattr(owner, name, add_one)
    return calls


@pytest.mark.parametrize("make_model", [make_sequential, make_captured_model])
def test_a_patch_runs_until_it_is_removed(make_model):
    reference, optimized = make_model_pair(make_model())
    assert_same_step(reference, optimized)
    functions = [(F, name) for name in ("conv2d", "batch_norm", "relu", "max_pool2d", "linear")]
    for owner, name in *functions, (torch, "batch_norm"), (torch, "relu"), (Tensor, "flatten"):
        with pytest.MonkeyPatch.context() as patch:
            calls = patch_function(patch, owner, name)
            assert_close(optimized(make_images()), reference(make_images()))
            assert len(calls) == 2
    assert_same_step(reference, optimized)


def test_a_patch_reaches_a_single_layer_and_is_explained(monkeypatch):
    reference, optimized = make_model_pair(nn.Conv2d(3, 4, 3))
    expected = reference(make_images()) + 1
    patch_function(monkeypatch, F, "conv2d")
    dispatch.clear()
    assert_close(optimized(make_images()), expected)
    assert not list_planned_ops()
    (reason,) = fastcnn.explain(optimized, make_images()).uncaptured
    assert reason.startswith("torch.nn.functional.conv2d is patched")


def test_one_of_torchs_functions_in_place_of_another(monkeypatch):
    assert find_patched_function() is None
    monkeypatch.setattr(F, "relu", F.silu)
    assert find_patched_function() == "torch.nn.functional.relu"


def test_each_converted_function_is_watched():
    watched = {getattr(owner, name) for owner, names in WATCHED_NAMES for name in names}
    for target in fx_ops._CONVERTERS:
        if isinstance(target, str):
            assert getattr(Tensor, target) in watched
        elif target.__module__.startswith("torch"):
            assert target in watched


@pytest.mark.slow
def test_a_patch_from_before_the_import():
    program = """
import functools, torch, torch.nn.functional as F
conv2d = F.conv2d
F.conv2d = functools.wraps(conv2d)(lambda *args: conv2d(*args) * 0)
import fastcnn
model = torch.nn.Sequential(torch.nn.Conv2d(3, 32, 3), torch.nn.ReLU())
for optimized in torch.compile(model, backend="fastcnn"), fastcnn.accelerate(model):
    assert not optimized(torch.randn(8, 3, 32, 32)).any()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
