"""A class for each pixel."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fastcnn
from fastcnn.cnn import accumulator
from fastcnn.data import Augment, datasets
from fastcnn.layers import Conv

from .support import DEVICES, have_same_weights, make_net

MASKS = torch.randint(3, (12, 8, 7), generator=torch.Generator().manual_seed(0))
X = (F.one_hot(MASKS).permute(0, 3, 1, 2) * 255).byte()
LAYERS = (Conv(3, 1, activation="softmax"),)
OPTIONS = {"epochs": 2, "batch_size": 6, "lr": 0.2, "shuffle": False, "verbose": False}


def fit_segmenter(*data, model=LAYERS, net_options=(), **options):
    net = make_net(model, **dict(net_options))
    return net, net.fit(*data, **OPTIONS | options)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("void", [False, True])
def test_training_and_report_match_torch(void, device, monkeypatch):
    masks, weight = MASKS.clone(), torch.tensor([1.0, 4, 1])
    if void:
        masks[0], masks[:, :2] = 255, 255
    loss = fastcnn.nn.CrossEntropyLoss(ignore_index=255) if void else "cross_entropy"
    net, reference = make_net(LAYERS, loss=loss, device=device), nn.Conv2d(3, 3, 1)
    reference.load_state_dict(net.module[0].state_dict())
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        net.fit(X, masks.byte(), optimizer="sgd", class_weight={1: 4}, **OPTIONS)
        monkeypatch.setattr(accumulator.EvaluationAccumulator, "MAX_QUEUED_ELEMENTS", 1)
        report, probabilities = net.evaluate(X, masks, batch_size=1), net.predict_proba(X)
    optimizer = torch.optim.SGD(reference.parameters(), 0.2)
    for rows in torch.arange(12).repeat(2).split(6):
        optimizer.zero_grad()
        F.cross_entropy(reference(X[rows] / 255), masks[rows], weight, ignore_index=255).backward()
        optimizer.step()
    logits = reference(X / 255).detach()
    np.testing.assert_allclose(probabilities, logits.softmax(1), atol=1e-5)
    np.testing.assert_array_equal(net.predict(X), logits.argmax(1))
    assert report.loss == pytest.approx(
        F.cross_entropy(logits, masks, ignore_index=255).item(), 1e-5
    )
    actual, expected = logits.argmax(1)[masks != 255], masks[masks != 255]
    ious = [
        ((actual == c) & (expected == c)).sum() / ((actual == c) | (expected == c)).sum()
        for c in range(3)
    ]
    np.testing.assert_allclose((*report.iou, report.mean_iou), (*ious, np.mean(ious)), rtol=1e-6)
    assert report.accuracy == pytest.approx((actual == expected).float().mean().item())
    assert "mean IoU" in str(report) and "pixels" in str(report)


def test_loss_runs_on_the_fused_kernel():
    fastcnn.dispatch.clear()
    net = fastcnn.CNN([Conv(3, 1)], device="cpu")
    net.fit(X.repeat(1, 1, 8, 8), MASKS.repeat(1, 8, 8), verbose=False)
    plans = [plan for plan in fastcnn.dispatch.plans() if plan.problem.op_name == "loss"]
    assert plans and all(plan.kernel_names[0].startswith("cpu/") for plan in plans)


@pytest.mark.parametrize(
    "masks",
    [
        MASKS[:, None].byte(),
        MASKS[..., None].float(),
        MASKS.numpy() * 127,
        MASKS + 1,
        F.one_hot(MASKS),
        F.one_hot(MASKS).permute(0, 3, 1, 2),
    ],
    ids=["N1HW", "NHW1 floats", "sparse", "from 1", "one-hot last", "one-hot first"],
)
def test_mask_formats_give_identical_weights_and_round_trip(masks, tmp_path):
    net, history = fit_segmenter(X, masks, epochs=6)
    assert have_same_weights(net, fit_segmenter(X, MASKS, epochs=6)[0])
    net.save(tmp_path / "net")
    expected = MASKS if np.size(np.asarray(masks)) > MASKS.numel() else masks.reshape(MASKS.shape)
    np.testing.assert_array_equal(fastcnn.load(tmp_path / "net").predict(X), expected)
    assert history[-1].train.accuracy == 1


@pytest.mark.parametrize("source", ["dataset", "uncached dataset", "loader"])
def test_datasets_and_loaders(source, monkeypatch):
    if source == "uncached dataset":
        monkeypatch.setattr(datasets, "_MAX_CACHED_LABEL_BYTES", 1000)
    data = TensorDataset(X, MASKS)
    data = DataLoader(data, 6) if source == "loader" else data
    actual, history = fit_segmenter(data, validation=data, class_weight="balanced")
    expected = fit_segmenter(X, MASKS, class_weight="balanced")[0]
    assert have_same_weights(actual, expected)
    assert history[-1].validation == pytest.approx(expected.evaluate(X, MASKS).score)


def test_binary_masks_of_0_and_255():
    masks = (MASKS == 1).byte() * 255
    options = {"model": [Conv(1, 1)], "net_options": {"loss": "binary_cross_entropy"}}
    net, _ = fit_segmenter(X, masks, epochs=8, validation=0.2, **options)
    np.testing.assert_array_equal(net.predict(X), masks)
    assert net.predict_proba(X).shape == (12, 2, 8, 7) and net.evaluate(X, masks).mean_iou == 1


class DictSegmenter(nn.Conv2d):
    def forward(self, x):
        return {"out": super().forward(x).softmax(1)}


def test_module_with_softmax_and_other_image_sizes():
    module = DictSegmenter(3, 3, 1)
    module.load_state_dict(make_net(LAYERS).module[0].state_dict())
    sizes = [(X[0, :, :size], MASKS[0, :size]) for size in (4, 6)]
    options = {"net_options": {"accelerate": False}, "validation": DataLoader(sizes, 1)}
    net, history = fit_segmenter(X, MASKS, model=module, **options)
    expected = fit_segmenter(X, MASKS)[0].predict_proba(X)
    np.testing.assert_allclose(net.predict_proba(X[:, :, :5]), expected[:, :, :5], atol=1e-5)
    assert net.evaluate(X[:, :, :5], MASKS[:, :5]).support.sum() == 12 * 5 * 7
    assert history[-1].validation.accuracy > 0.5
    with pytest.raises(ValueError, match="each image size separately"):
        net.predict(DataLoader(sizes, 1))


def make_torchvision_flip():
    return pytest.importorskip("torchvision.transforms.v2").RandomHorizontalFlip(1)


@pytest.mark.parametrize(
    "make_augment",
    [
        lambda: Augment(flip=True, flip_vertical=True),
        lambda: lambda images, masks: (images.flip(3), masks.flip(2)),
        make_torchvision_flip,
    ],
)
def test_augment_moves_the_mask_and_the_accuracy_follows(make_augment):
    net = make_net(LAYERS)
    net.module[0].load_state_dict({"weight": torch.eye(3).view(3, 3, 1, 1), "bias": torch.zeros(3)})
    seen = []
    net.module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    (epoch,) = net.fit(X, MASKS, augment=make_augment(), lr=0, optimizer="sgd", shuffle=False)
    assert epoch.train.accuracy == 1 and not torch.equal(seen[-1], X / 255)


def test_rotated_masks_keep_their_labels_and_stay_aligned():
    masks = F.interpolate(MASKS[:, None].float() * 100, scale_factor=8)[:, 0].long()
    images, moved = Augment(rotate=40, zoom=0.2).transform_with_masks(masks[:, None] * 1.0, masks)
    assert moved.unique().tolist() == [0, 100, 200] and not torch.equal(moved, masks)
    assert ((images[:, 0] - moved).abs() < 50).float().mean() > 0.9


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"y": MASKS[:, :4]}, r"mask of shape \(8, 7\)"),
        ({"y": MASKS / 255}, "nearest-neighbor"),
        (
            {"y": torch.where(X[:, 0] > 0, MASKS, MASKS * 255 // 2) + (MASKS[:1] == 0)},
            "ignore_index",
        ),
        ({"y": X}, 'loss="mse"'),
        ({"validation": (X, MASKS + 1)}, "no class 3"),
        ({"augment": lambda images: images.flip(3)}, r"takes \(images, masks\)"),
        ({"augment": lambda *inputs: inputs[0]}, r"takes \(images, masks\)"),
    ],
)
def test_invalid_masks_raise(options, cause):
    net = make_net(LAYERS)
    before = copy.deepcopy(net)
    with pytest.raises((ValueError, TypeError), match=cause):
        net.fit(**{"x": X, "y": MASKS} | options)
    assert have_same_weights(net, before)


@pytest.mark.parametrize("class_weight", [None, {1: 3.0}])
def test_binary_loss_skips_unlabelled_pixels(class_weight):
    masks = torch.where(MASKS == 2, -100, MASKS)
    masks[:6, :5] = -100
    net = make_net([Conv(1, 1)], loss="binary_cross_entropy")
    history = net.fit(X, masks, **OPTIONS | {"lr": 0.0}, class_weight=class_weight)
    logits, targets = net.module(X / 255)[:, 0][masks >= 0].detach(), masks[masks >= 0].float()
    losses = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    assert net.evaluate(X, masks).loss == pytest.approx(losses.mean().item(), rel=1e-5)
    weights = 1 + 2 * targets if class_weight else 1
    assert history[0].train.loss == pytest.approx((losses * weights).mean().item(), rel=1e-5)


def test_loss_that_cannot_skip_the_unlabelled_pixels_is_refused():
    net = make_net([Conv(1, 1)], loss=nn.BCEWithLogitsLoss(), task="binary")
    with pytest.raises(fastcnn.data.DataError, match="this loss has no ignore_index"):
        net.fit(X, torch.where(MASKS == 2, -100, MASKS))
    net = make_net([Conv(2, 1)], loss=nn.CrossEntropyLoss(ignore_index=0), classes=[1, 2])
    with pytest.raises(fastcnn.data.DataError, match="also the output index of class 1"):
        net.fit(X, MASKS)


def test_loss_whose_ignore_index_is_none():
    def compute_loss(outputs, targets):
        return F.cross_entropy(outputs, targets)

    compute_loss.ignore_index = None
    net = make_net(LAYERS, loss=compute_loss, task="classification")
    expected = F.cross_entropy(net.module(X / 255), MASKS).item()
    assert net.evaluate(X, MASKS).loss == pytest.approx(expected, rel=1e-5)
