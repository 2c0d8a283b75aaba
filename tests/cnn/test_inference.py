"""Long predictions run on a snapshot of the current weights."""

import numpy as np
import pytest

from fastcnn import capture
from fastcnn.cnn import inference

from .support import DEVICES, STOCHASTIC_LAYERS, make_examples, make_net

X, Y = make_examples(inference.MIN_BATCHES_TO_FREEZE)


@pytest.fixture
def snapshots(monkeypatch):
    freeze, snapshots = capture.freeze, []
    monkeypatch.setattr(capture, "freeze", lambda m: snapshots.append(freeze(m)) or snapshots[-1])
    return snapshots


@pytest.mark.parametrize("device", DEVICES)
def test_many_batches_use_a_snapshot_that_is_never_stale(snapshots, device):
    net = make_net(STOCHASTIC_LAYERS, device=device)
    changes = [lambda: net.fit(X, Y, lr=0.05), lambda: net.module[0].weight.data.mul_(-2)]
    for count, change in enumerate(changes * 2, 1):
        change()
        tolerance = 1e-5 if device == "cpu" else 1e-2  # Convolutions use TF32 by default.
        actual, expected = (net.predict_proba(X, batch_size=size) for size in (1, 256))
        np.testing.assert_allclose(actual, expected, atol=tolerance)
        actual, expected = (net.evaluate(X, Y, batch_size=size).loss for size in (1, 256))
        assert actual == pytest.approx(expected, abs=tolerance) and len(snapshots) == 2 * count


def test_hooks_and_accelerate_false_keep_the_original_module(snapshots):
    make_net(accelerate=False).predict(X, batch_size=1)
    net, modules = make_net(), []
    net.module[0].register_forward_hook(lambda module, *_: modules.append(module))
    net.predict(X, batch_size=1)
    assert not snapshots and set(modules) == {net.module[0]}
