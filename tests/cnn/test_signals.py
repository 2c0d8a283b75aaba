"""Modules of 1-D layers, on signals."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fastcnn

from .support import have_same_weights, make_net

X = torch.randn(12, 2, 20, generator=torch.Generator().manual_seed(0)) * 300
Y = torch.arange(12) % 3
OPTIONS = {"optimizer": "sgd", "lr": 1e-6, "shuffle": False, "verbose": False}


def make_classifier(channels=2):
    torch.manual_seed(0)
    return fastcnn.nn.Sequential(
        fastcnn.nn.Conv1d(channels, 3, 3), nn.AdaptiveAvgPool1d(1), nn.Flatten()
    )


def fit_signals(*data, module=None, net_options=(), **options):
    net = make_net(module or make_classifier(), input_shape=None, **dict(net_options))
    net.fit(*data, **OPTIONS | options)
    return net


@pytest.mark.filterwarnings("error")
def test_signals_are_used_as_they_are(tmp_path):
    reference = make_classifier()
    F.cross_entropy(reference(X), Y).backward()
    torch.optim.SGD(reference.parameters(), 1e-6).step()
    fit_signals(X, Y).save(tmp_path / "net")
    net = fastcnn.load(tmp_path / "net", make_classifier(), device="cpu")
    assert net.input_shape == (2, 20)
    for x in (X, X[:, :, :9] / 1e4, X.short(), X.abs().byte()):
        expected = reference(x.float()).softmax(1).detach()
        np.testing.assert_allclose(net.predict_proba(x), expected, atol=1e-5)
    with pytest.raises(ValueError, match=r"takes signals of shape \(2, 20\)"):
        net.predict(X[:, :1])
    with pytest.raises(ValueError, match="not image files"):
        net.predict("a.png")


@pytest.mark.parametrize(
    "data",
    [
        (X.mT, Y),
        (list(X.numpy()), Y),
        (TensorDataset(X, Y),),
        (DataLoader(TensorDataset(X, Y), 12),),
    ],
    ids=["NLC", "list", "dataset", "loader"],
)
def test_signal_formats_give_identical_weights(data):
    options = {"net_options": {"normalize": True}, "lr": 0.1}
    assert have_same_weights(fit_signals(*data, **options), fit_signals(X, Y, **options))


def test_single_channel_needs_no_axis_and_summary_takes_a_signal_shape(capsys):
    nets = [fit_signals(x, Y, module=make_classifier(1)) for x in (X[:, 0], X[:, :1])]
    assert have_same_weights(*nets)
    make_net(make_classifier(), input_shape=(2, 20), accelerate=False).summary()
    assert "3x18" in capsys.readouterr().out


def test_module_that_reshapes_images_for_1d_layers_still_gets_images():
    net = fit_signals(X.abs().byte(), Y, module=nn.Sequential(nn.Flatten(1, 2), *make_classifier()))
    assert net.input_shape == (1, 2, 20)


@pytest.mark.parametrize("layout", ["NCL", "NLC"])
def test_signal_targets(layout):
    x = X.abs().byte() if layout == "NCL" else X.abs().byte().mT
    net = fit_signals(x, x, module=nn.Conv1d(2, 2, 1), net_options={"loss": "mse"})
    expected = net.module(X.abs().byte().float()).detach()
    np.testing.assert_allclose(
        net.predict(x), expected if layout == "NCL" else expected.mT, 1e-4, 1e-3
    )
    assert net.evaluate(x, x).loss == pytest.approx(
        np.square(net.predict(x) - x.numpy()).mean(), 1e-4
    )


def test_class_for_each_sample():
    net = fit_signals(X, (X[:, 0] > 0).long(), module=nn.Conv1d(2, 2, 1), lr=0.01, epochs=5)
    assert net.predict(X).shape == (12, 20) and net.evaluate(X, (X[:, 0] > 0).long()).mean_iou > 0.7
