"""Runs each example briefly."""

import runpy
import sys
from pathlib import Path

import pytest

from tests.cnn.support import write_photos
from tests.cnn.test_networks import PARAMETER_COUNTS
from tests.data.idx_files import make_split_arrays, write_split


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    """Runs in a directory with small datasets named `digits` and `photos`."""
    write_photos(tmp_path / "photos")
    (tmp_path / "digits").mkdir()
    for split in ("train", "t10k"):
        write_split(tmp_path / "digits", split, *make_split_arrays(20, (28, 28), classes=10))
    monkeypatch.chdir(tmp_path)

    def run_example(command_line):
        monkeypatch.setattr(sys, "argv", command_line.split())
        runpy.run_path(str(Path(__file__).parents[2] / "examples" / sys.argv[0]), None, "__main__")
        return capsys.readouterr().out

    return run_example


@pytest.mark.parametrize(("name", "count"), [*PARAMETER_COUNTS.items(), ("avg-pool-small", 12_130)])
def test_tutorial(run_example, name, count):
    output = run_example(f"tutorial.py {name} --data digits --epochs 1")
    assert f"\n{count:,} parameters" in output and "epoch 1/1" in output and "recall" in output


def test_layouts(run_example):
    lines = run_example("layouts.py --data digits --epochs 1").splitlines()
    first, last = (float(command_line.split("loss")[2].split()[0]) for command_line in lines)
    assert first == pytest.approx(last, abs=2e-3)


def test_photos(run_example):
    assert "['blue' 'blue' 'blue']" in run_example("photos.py photos --epochs 3")


def test_accuracy(run_example):
    output = run_example(
        "accuracy.py lenet avg-pool --fashion digits --digits digits --seeds 1 --max-epochs 1"
    )
    rows = [command_line.split("|")[-3:-1] for command_line in output.splitlines()[2:]]
    assert len(rows) == 2 and all(actual == expected for actual, expected in rows)


def test_finetune(run_example, monkeypatch):
    timm = pytest.importorskip("timm")
    create = timm.create_model  # Tests download nothing.
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained=0, **kw: create(name, **kw))
    assert "epoch 1/1" in run_example("finetune.py photos --model test_resnet --size 32 --epochs 1")
    assert Path("finetuned.safetensors").exists()


def test_fit_speed(run_example, monkeypatch):
    pytest.importorskip("torchvision")
    monkeypatch.setattr(
        "fastcnn.timing.time_interleaved",
        lambda names, *_, **__: dict.fromkeys(names, 1),
    )
    output = run_example("fit_speed.py --images 20 --epochs 1")
    assert "hand-written stock loop" in output and output.count("torchvision") == 2


def test_signal_and_norm_speed(run_example, monkeypatch):
    def call_once(candidates, *_, **__):
        return {name: candidate.call() or 1 for name, candidate in candidates.items()}

    monkeypatch.setattr("fastcnn.timing.time_interleaved", call_once)
    assert run_example("signal_and_norm_speed.py").count("1.00x") == 8


def test_logging_callbacks(run_example):
    pytest.importorskip("tensorboard")
    output = run_example("logging_callbacks.py --epochs 2")
    header, *rows = Path("runs/log.csv").read_text().split()
    assert header == "epoch,loss,accuracy,val_loss,val_accuracy" and len(rows) == 2
    assert f"epoch 2/2  loss {float(rows[1].split(',')[1]):.4f}" in output
    (events,) = Path("runs").glob("events.*")
    assert events.read_bytes().count(b"val_accuracy") == 2
