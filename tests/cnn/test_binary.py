"""Binary and multi-label classification, with a sigmoid on each output."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fastcnn
from fastcnn.layers import Conv, Dense

from .support import DEVICES, have_same_weights, make_examples, make_net, write_photos

X, Y = make_examples()
IS_RED = (Y == 0).long()
ROWS = torch.stack([Y == 0, Y != 1, Y == 2], 1).long()
BCE = "binary_cross_entropy"
OPTIONS = {"epochs": 3, "optimizer": "sgd", "lr": 0.05, "shuffle": False, "verbose": False}


def train_reference(net, targets, **loss_options):
    weight, bias = (p.detach().cpu().clone().requires_grad_() for p in net.module.parameters())
    optimizer = torch.optim.SGD([weight, bias], 0.05)
    for _ in range(3):
        optimizer.zero_grad()
        logits = F.linear(X.flatten(1) / 255, weight, bias)
        F.binary_cross_entropy_with_logits(logits, targets.float(), **loss_options).backward()
        optimizer.step()
    return F.linear(X.flatten(1) / 255, weight, bias).detach().sigmoid()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("activation", ["sigmoid", None])
@pytest.mark.parametrize(
    "labels", [IS_RED, IS_RED[:, None].float(), IS_RED.bool(), np.array(["no", "yes"])[IS_RED]]
)
def test_two_classes_match_torch(labels, activation, device, tmp_path):
    net = make_net([Dense(1, activation)], loss="binary_crossentropy", device=device)
    expected = train_reference(net, IS_RED[:, None])
    net.fit(X, labels, **OPTIONS)
    net.save(tmp_path / "net")
    net = fastcnn.load(tmp_path / "net", device=device)
    np.testing.assert_allclose(
        net.predict_proba(X), torch.cat([1 - expected, expected], 1), atol=1e-5
    )
    is_positive = (expected[:, 0] > 0.5).long()
    assert net.predict(X).tolist() == [net.classes[index] for index in is_positive]
    report = net.evaluate(X, labels)
    assert report.accuracy == pytest.approx((is_positive == IS_RED).float().mean().item())
    assert report.loss == pytest.approx(
        F.binary_cross_entropy(expected[:, 0], IS_RED.float()).item(), 1e-4
    )
    assert report.support.tolist() == [14, 7] and "precision" in str(report)


def test_class_directories(tmp_path):
    net = make_net([Dense(1, "sigmoid")], loss=BCE)
    history = net.fit(write_photos(tmp_path, ("red", "blue")), epochs=8, lr=0.01, validation=0.2)
    assert history[-1].train.accuracy == history[-1].validation.accuracy == 1
    assert net.predict(tmp_path / "red").tolist() == ["red"] * 5


@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: DataLoader(data, 21)])
def test_multi_label_matches_torch_and_scikit_learn(wrap):
    metrics = pytest.importorskip("sklearn.metrics")
    net = make_net([Dense(3, "sigmoid")], loss=BCE, classes=["a", "b", "c"])
    expected = train_reference(net, ROWS)
    history = net.fit(data := wrap(TensorDataset(X, ROWS)), validation=data, **OPTIONS)
    np.testing.assert_allclose(net.predict_proba(X), expected, atol=1e-5)
    np.testing.assert_array_equal(predictions := net.predict(X), expected > 0.5)
    report = net.evaluate(data)
    np.testing.assert_allclose(
        (report.precision, report.recall, report.f1, report.support),
        metrics.precision_recall_fscore_support(ROWS, predictions, average=None, zero_division=0),
    )
    assert report.score == history[-1].validation and "\nc " in str(report)
    assert report.accuracy == pytest.approx(1 - metrics.hamming_loss(ROWS, predictions))


@pytest.mark.parametrize(
    ("targets", "class_weight", "loss_options"),
    [
        (IS_RED[:, None], {1: 3}, {"weight": 1.0 + 2 * IS_RED[:, None]}),
        (IS_RED[:, None], "balanced", {"weight": torch.tensor([0.75, 1.5])[IS_RED[:, None]]}),
        (ROWS, "balanced", {"pos_weight": torch.tensor([2, 0.5, 2])}),
    ],
)
def test_class_weight(targets, class_weight, loss_options):
    net = make_net([Dense(targets.shape[1])], loss=BCE)
    expected = train_reference(net, targets, **loss_options)
    net.fit(X, targets, class_weight=class_weight, **OPTIONS)
    np.testing.assert_allclose(net.predict_proba(X)[:, -1], expected[:, -1], atol=1e-5)


class Head(nn.Module):
    """Its first logits are all within [0, 1], like probabilities."""

    def __init__(self, sigmoid_modes):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.norm = nn.Conv2d(3, 1, (8, 7)), nn.BatchNorm2d(1)
        self.norm.weight.data.fill_(0.1)
        self.norm.bias.data.fill_(0.5)
        self.sigmoid_modes = sigmoid_modes

    def forward(self, x):
        logits = self.norm(self.conv(x * x.mean((2, 3), True).sigmoid()))
        return (logits.sigmoid() if self.training in self.sigmoid_modes else logits).view(-1)


@pytest.mark.parametrize("sigmoid_modes", [(), (False,), (False, True)])
def test_module_sigmoid_is_applied_once(sigmoid_modes):
    net, reference = make_net(Head(sigmoid_modes), loss=BCE), Head(())
    net.fit(X, IS_RED, **OPTIONS)
    optimizer = torch.optim.SGD(reference.parameters(), 0.05)
    for _ in range(3):
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(reference(X / 255), IS_RED.float()).backward()
        optimizer.step()
    expected = reference.eval()(X / 255).sigmoid().detach()
    with torch.inference_mode():
        np.testing.assert_allclose(net.predict_proba(X)[:, 1], expected, atol=1e-4)


@pytest.mark.parametrize(
    "loss", [nn.BCEWithLogitsLoss(), nn.BCELoss(), lambda o, t: nn.BCEWithLogitsLoss()(o, t)]
)
def test_callable_loss_with_the_binary_task(loss):
    nets = [make_net([Dense(1, "sigmoid")], loss=each, task="binary") for each in (loss, BCE)]
    for net in nets:
        net.fit(X, IS_RED, **OPTIONS)
    np.testing.assert_allclose(*(net.predict_proba(X) for net in nets), atol=1e-5)


def test_autoencoder_with_binary_cross_entropy():
    net = make_net([Conv(3, 1, activation="sigmoid")], loss=BCE, task="regression")
    net.fit(images := X.permute(0, 2, 3, 1), images, **OPTIONS)
    expected = net.module(X / 255).detach().sigmoid()
    np.testing.assert_allclose(net.predict(images), expected.permute(0, 2, 3, 1) * 255, rtol=1e-5)
    loss = F.binary_cross_entropy(expected, X / 255)
    assert net.evaluate(images, images).loss == pytest.approx(loss.item(), rel=1e-5)


@pytest.mark.parametrize(
    ("layer", "labels", "cause"),
    [
        (Dense(1), Y, "two classes, but there are 3"),
        (Dense(1), IS_RED * 0.9, "not a class"),
        (Dense(2), IS_RED, r"end with Dense\(1\)"),
        (Dense(3), ROWS * 0.9, "must be 0 or 1"),
        (Conv(3, 1), X, 'task="regression"'),
        (Conv(1, 1), X[:, 0], 'task="regression"'),
    ],
)
def test_invalid_labels_raise(layer, labels, cause):
    net = make_net([layer], loss=BCE)
    with pytest.raises(ValueError, match=cause):
        net.fit(X, labels)
    assert have_same_weights(net, make_net([layer], loss=BCE))


def test_default_loss_suggests_the_binary_one():
    for layer, labels in ((Dense(1, "sigmoid"), IS_RED), (Dense(3), ROWS)):
        with pytest.raises(ValueError, match='loss="binary_cross_entropy"'):
            make_net([layer]).fit(X, labels)


@pytest.mark.parametrize(
    "make_tail",
    [
        lambda nn: [nn.Sigmoid(), nn.AdaptiveAvgPool2d(1)],
        lambda nn: [nn.BatchNorm2d(1), nn.Sigmoid(), nn.MaxPool2d((8, 7))],
        lambda nn: [nn.Flatten(), nn.Linear(56, 1), nn.Sigmoid()],
        lambda nn: [nn.Flatten(), nn.Linear(56, 1), nn.Hardsigmoid()],
        lambda nn: [nn.Sigmoid(), nn.Flatten(), nn.Linear(56, 1)],
    ],
)
@pytest.mark.parametrize("library", [nn, fastcnn.nn])
def test_fused_sigmoid_is_applied_once(make_tail, library):
    torch.manual_seed(0)
    module = library.Sequential(library.Conv2d(3, 1, 1), *make_tail(library))
    reference = nn.Sequential(nn.Conv2d(3, 1, 1), *make_tail(nn), nn.Flatten(0))
    if isinstance(module[-1], nn.Linear):  # Its logits lie within [0, 1].
        module[-1].weight.data.fill_(0.01)
        module[-1].bias.data.zero_()
        reference.append(nn.Sigmoid())
    reference.load_state_dict(module.state_dict())
    net = make_net(module, loss=BCE)
    history = net.fit(X, IS_RED, lr=0.0, verbose=False)
    expected_loss = F.binary_cross_entropy(reference(X / 255), IS_RED.float()).item()
    assert history[0].train.loss == pytest.approx(expected_loss, rel=1e-5)
    expected = reference.eval()(X / 255).detach()
    np.testing.assert_allclose(net.predict_proba(X)[:, 1], expected, atol=1e-5)
