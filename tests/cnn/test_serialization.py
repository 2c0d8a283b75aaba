"""Saved models and checkpoints."""

import os
import time

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.optim import lr_scheduler

import fastcnn
from fastcnn import layers, nn
from fastcnn.cnn import ModelFileError
from fastcnn.data import Augment

from .support import (
    DEVICES,
    SHAPE,
    SMALL_LAYERS,
    STOCHASTIC_LAYERS,
    fit_net,
    have_same_weights,
    make_examples,
    make_net,
)


def test_saved_model_is_self_contained(tmp_path):
    x, y = make_examples()
    net = make_net(STOCHASTIC_LAYERS, normalize=True)
    net.fit(x, np.array(["ant", "b\udcff", "猫"])[y])
    net.save(tmp_path / "net")
    loaded = fastcnn.load(tmp_path / "net", device="cpu")
    assert (loaded.layers, loaded.classes) == (net.layers, net.classes)
    assert (loaded.predict_proba(x) == net.predict_proba(x)).all()
    assert os.listdir(tmp_path) == ["net"]


def test_load_takes_a_custom_module_and_loss(tmp_path):
    def build_module():
        shared = nn.Linear(3, 3)
        return nn.Sequential(*layers.build_sequential(SMALL_LAYERS, nn, SHAPE), shared, shared)

    x, y = make_examples()
    loss = nn.CrossEntropyLoss(label_smoothing=0.1)
    net = make_net(build_module().to(memory_format=torch.channels_last), loss=loss)
    net.fit(x, y)
    net.save(tmp_path / "net")
    with pytest.raises(ModelFileError, match=r"load\(path, module\)"):
        fastcnn.load(tmp_path / "net")
    with pytest.raises(ModelFileError, match="do not fit"):
        fastcnn.load(tmp_path / "net", layers.build_sequential(SMALL_LAYERS, nn, SHAPE))
    with pytest.raises(ValueError, match="loss="):
        fastcnn.load(tmp_path / "net", build_module()).evaluate(x, y)
    loaded = fastcnn.load(tmp_path / "net", build_module(), loss=loss, device="cpu")
    assert loaded.evaluate(x, y).score == pytest.approx(net.evaluate(x, y).score)


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda data: b"", "damaged"),
        (lambda data: data[:-9], "damaged"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
        (lambda data: data.replace(b"relu", b"gelu"), "checksum"),
        (lambda data: data.replace(b'_format":"3"', b'_format":"4"'), "newer"),
        (lambda data: safetensors.torch.save({"a": torch.ones(1)}), "not a fastcnn model"),
    ],
)
def test_corrupt_or_newer_file_raises(tmp_path, corrupt, cause):
    path = tmp_path / "net"
    make_net().save(path)
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(ModelFileError, match=f"{path}.*{cause}"):
        fastcnn.load(path)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_killed_save_keeps_the_previous_file(tmp_path):
    old, new = make_net(), make_net(seed=1)
    old.save(tmp_path / "net")
    if (child := os.fork()) == 0:
        try:
            os.fsync = lambda _: os._exit(9)
            new.save(tmp_path / "net")
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9
    assert have_same_weights(fastcnn.load(tmp_path / "net", device="cpu"), old)
    assert len(os.listdir(tmp_path)) == 2
    new.save(tmp_path / "other")
    assert sorted(os.listdir(tmp_path)) == ["net", "other"]


def test_save_leaves_a_concurrent_save_intact(tmp_path, monkeypatch):
    first, second = make_net(), make_net(seed=1)

    def save_second(descriptor):
        monkeypatch.undo()
        second.save(tmp_path / "net")

    monkeypatch.setattr(os, "fsync", save_second)
    first.save(tmp_path / "net")
    assert have_same_weights(fastcnn.load(tmp_path / "net", device="cpu"), first)
    assert os.listdir(tmp_path) == ["net"]


@pytest.mark.parametrize(
    ("names", "age_s", "is_deleted"),
    [
        (["partial"], 0, True),
        (["lock"], 3600, True),
        ([], 3600, True),
        ([], 0, False),  # Its writer is about to take the lock.
        (["partial", "notes.txt"], 3600, False),
    ],
)
def test_save_deletes_only_abandoned_temporary_directories(tmp_path, names, age_s, is_deleted):
    (directory := tmp_path / ".fastcnn-abcd1234").mkdir()
    for name in names:
        (directory / name).touch()
    os.utime(directory, (time.time() - age_s,) * 2)
    make_net().save(tmp_path / "net")
    assert directory.exists() != is_deleted


SCHEDULERS = {
    "sgd": lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [1, 3]),
    "adam": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=8),
    "adamw": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda epoch: 0.5**epoch),
    "adamax": lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=1),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("optimizer", SCHEDULERS)
def test_resumed_run_matches_uninterrupted_run(tmp_path, optimizer, device):
    options = {"optimizer": optimizer, "scheduler": SCHEDULERS[optimizer], "momentum": 0.8}
    options |= {"validation": 0.3, "early_stopping": 9, "augment": Augment(flip=True, rotate=9)}
    uninterrupted, expected = fit_net(STOCHASTIC_LAYERS, device, epochs=4, **options)
    options["checkpoint"] = tmp_path / "checkpoint"
    fit_net(STOCHASTIC_LAYERS, device, epochs=2, **options)
    with pytest.raises(FileExistsError, match="resume=True"):
        fit_net(STOCHASTIC_LAYERS, device, **options)
    with pytest.raises(ValueError, match="batch_size is 8, not 4"):
        fit_net(STOCHASTIC_LAYERS, device, resume=True, batch_size=4, **options)
    resumed = make_net(STOCHASTIC_LAYERS, device=device, input_shape=None, seed=None)
    history = resumed.fit(*make_examples(), epochs=4, batch_size=8, resume=True, **options)
    if device == "cpu":
        assert have_same_weights(uninterrupted, resumed) and history.history == expected.history
    assert history.history["loss"] == pytest.approx(expected.history["loss"], rel=1e-2)
    assert fastcnn.load(tmp_path / "checkpoint").epochs_trained == 4
