"""Split directories are never read as classes, and classes may have subdirectories."""

import pytest
from PIL import Image

from fastcnn import cli, data
from fastcnn.data.directories import find_training_directories


def write_tree(root, layout):
    """`layout` lists directories. Each gets one image for each time that it is listed."""
    for index, directory in enumerate(layout.split()):
        (root / directory).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), "red").save(root / directory / f"{index}.png")


@pytest.mark.parametrize(
    "layout",
    [
        "training_set/cat training_set/dog test_set/cat test_set/dog",
        "lernen/katze lernen/hund pruefen/katze pruefen/hund",
        "a/0 a/1 a/2 b/1",
        "a/Cat a/Dog a b/cat b/dog unlabelled",
        "fold1/x fold1/y fold2/x fold2/y fold3/x fold3/y",
        " ".join(f"fold{index}/x fold{index}/y" for index in range(6)),
        " ".join(f"{name}/train {name}/test" for name in "abcdef"),
        "a/a/x a/a/y b/b/x b/b/y",
        "a/images/x/more a/images/y b/x b/y",
        "seg_train/x seg_train/y seg_test",
        "TrainSet TestSet",
        "train val test extra",
        "train/2019 train/2020 test/2019 test/2020",
        "train/x train/y",
    ],
)
def test_splits_are_refused(tmp_path, layout):
    write_tree(tmp_path, layout)
    with pytest.raises(data.DataError, match=r"splits and not classes.*nested=True"):
        data.folder(tmp_path, 8)
    assert len(data.folder(tmp_path, 8, nested=True)) == len(layout.split())


@pytest.mark.parametrize(
    "layout",
    [
        "cat/siamese cat/persian dog/pug dog/beagle",
        "cat/siamese cat/other dog/pug dog/other",
        "cat/images dog/images",
        "cat/2019 cat/2020-05 dog/2019 dog/2020-05",
        "cat/batch1 cat/batch2 dog/batch1 dog/batch2",
        "cat cat cat/new cat/old dog dog dog/new dog/old",
        "cat/x cat/y dog",
        " ".join(f"{name}/front {name}/side" for name in "abcdef"),
        "bus train",
        "bullet_train test_tube cat dog",
        "restraint contest",
    ],
)
def test_classes_with_subdirectories_are_read(tmp_path, layout):
    write_tree(tmp_path, layout)
    expected = sorted(directory.split("/")[0] for directory in layout.split())
    assert data.folder(tmp_path, 8).labels.tolist() == expected


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        ("training_set/x training_set/y test_set/x test_set/y", ("training_set", "test_set")),
        ("train/x train/y test/x test/y val/x", ("train", "val")),
        ("train/train/x train/train/y test", ("train/train", None)),
        ("a/x b/x b/y", ("b", "a")),
        ("a/x a/y b/x b/y", ("", None)),
        ("cat dog", ("", None)),
        ("cat/train cat/train cat/train cat/test dog/train dog/test", ("", None)),
    ],
)
def test_training_and_validation_directories(tmp_path, layout, expected):
    write_tree(tmp_path, layout)
    paths = tuple(None if name is None else tmp_path / name for name in expected)
    assert find_training_directories(tmp_path) == paths


def test_train_command_asks_about_an_ambiguous_layout(tmp_path, capsys):
    write_tree(tmp_path, "cat/a cat/b cat/c dog/a dog/b dog/c")
    command = f"train two-conv --data {tmp_path} --size 8 --epochs 1 --validation 0".split()
    assert cli.main(command) == 2
    assert "--nested" in capsys.readouterr().err
    assert cli.main([*command, "--nested"]) == 0
    assert "in 2 classes" in capsys.readouterr().out


@pytest.mark.parametrize("link", ["bird", "cat/more", "cat/1.png"])
def test_dangling_symlink_is_refused(tmp_path, link):
    write_tree(tmp_path, "cat dog")
    (tmp_path / link).symlink_to(tmp_path / "unmounted")
    for read in (data.folder, data.image_files):
        with pytest.raises(data.DataError, match=f"{link} is a symbolic link to .*unmounted"):
            read(tmp_path)
