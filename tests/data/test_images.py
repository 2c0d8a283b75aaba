"""Image files, class directories and augmentation."""

import contextlib
import os
import shutil
import struct
import unicodedata

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from fastcnn import cli, data
from fastcnn.data import Augment, image_metadata
from fastcnn.data.file_images import FileImages
from fastcnn.data.preprocessing import Preprocessing
from tests.cnn.support import COLORS, have_same_weights, make_net, write_photos

GREY = np.kron(np.array([[0, 80, 160], [255, 40, 200]]), np.ones((8, 8))).astype(np.uint8)
IMAGE = Image.fromarray(GREY)
DEEP = Image.fromarray(GREY.astype(np.uint16) * 257)
TRANSPARENT = Image.merge(
    "LA", [IMAGE.point(lambda v: v % 255), IMAGE.point(lambda v: 255 * (v < 255))]
)
ROTATED_EXIF = Image.Exif()
ROTATED_EXIF[0x0112] = 6
# Also rotated, but with the resolution as text, which Pillow can read and cannot write.
UNWRITABLE_EXIF = b"Exif\0\0II*\0" + struct.pack(
    "<IH" + "HHI4s" * 2 + "I", 8, 2, 0x112, 3, 1, b"\6", 0x11A, 2, 3, b"72", 0
)
TRANSPARENT_DEEP = Image.fromarray(np.where(GREY == 255, 7, GREY.astype(np.uint16) * 257))

VARIANTS = {
    "grey.png": (IMAGE, {}),
    "colour.WEBP": (IMAGE.convert("RGB"), {"lossless": True}),
    "palette.gif": (IMAGE.convert("RGB").quantize(), {}),
    "alpha.png": (TRANSPARENT.convert("RGBA"), {}),
    "grey alpha.png": (TRANSPARENT, {}),
    "cmyk.jpg": (IMAGE.convert("CMYK"), {"quality": 100}),
    "deep.png": (DEEP, {}),
    "deep.tiff": (DEEP, {}),
    "deep.pgm": (DEEP, {}),
    "big-endian.tif": (Image.fromarray((GREY.astype(np.uint16) * 257).astype(">u2")), {}),
    "floats.tif": (Image.fromarray(GREY.astype(np.float32) / 255), {}),
    "rotated.jpg": (IMAGE.rotate(90, expand=True), {"exif": ROTATED_EXIF, "quality": 100}),
    "rotated.tif": (IMAGE.rotate(90, expand=True), {"exif": ROTATED_EXIF}),
    "odd exif.JPEG": (IMAGE.rotate(90, expand=True), {"exif": UNWRITABLE_EXIF, "quality": 100}),
    "damaged exif.png": (IMAGE, {"exif": b"Exif\0\0not a table"}),
    "rotated.png": (IMAGE.rotate(90, expand=True), {"exif": ROTATED_EXIF}),
    "rotated.webp": (IMAGE.rotate(90, expand=True), {"exif": ROTATED_EXIF, "lossless": True}),
    "progressive.Jpg": (IMAGE.convert("RGB"), {"progressive": True, "quality": 100}),
    "two views.jpg": (
        IMAGE,
        {
            "format": "MPO",
            "save_all": True,
            "append_images": [TRANSPARENT.convert("L")],
            "quality": 100,
        },
    ),
    "animated.gif": (IMAGE, {"save_all": True, "append_images": [TRANSPARENT.convert("L")]}),
    "transparent palette.png": (
        IMAGE.point(lambda v: v if v < 255 else 7).convert("P"),
        {"transparency": 7},
    ),
    "transparent deep.png": (TRANSPARENT_DEEP, {"transparency": 7}),
    "cmyk.TIF": (IMAGE.convert("CMYK"), {"compression": "tiff_lzw"}),
    "lab.tif": (IMAGE.convert("RGB").convert("LAB"), {}),
    "really a png.jpg": (IMAGE, {"format": "PNG"}),
}


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize("channels", [1, 3])
def test_every_file_variant_gives_the_same_pixels(tmp_path, name, channels):
    image, options = VARIANTS[name]
    image.save(tmp_path / name, **options)
    actual = data.read_image(tmp_path / name, GREY.shape, channels)
    assert actual.shape == (channels, 16, 24) and np.abs(actual.int().numpy() - GREY).max() <= 1


@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation_matches_pillow(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    IMAGE.save(tmp_path / "a.png", exif=exif)
    with Image.open(tmp_path / "a.png") as image:
        expected = np.asarray(ImageOps.exif_transpose(image))
    assert (data.read_image(tmp_path / "a.png", expected.shape, 1).numpy() == expected).all()


def test_one_unloaded_image_may_be_listed_many_times(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    noise = np.random.default_rng(0).integers(256, size=(400, 600, 3), dtype=np.uint8)
    Image.fromarray(noise).save(tmp_path / "a.png")
    with Image.open(tmp_path / "a.png") as image:
        batch = FileImages([image] * 8, (3, 400, 600), Preprocessing()).take(torch.arange(8))
    assert (batch.permute(0, 2, 3, 1).numpy() == noise).all()


def test_single_paths_and_home_directory_expansion(photos, monkeypatch):
    monkeypatch.setenv("HOME", str(photos))
    monkeypatch.chdir(photos)
    assert [path.name for path in data.image_files("red")][:2] == ["0.png", "1.JPG"]
    net = make_net()
    assert (net.predict_proba("~/red") == net.predict_proba(photos / "red")).all()
    assert torch.equal(data.read_image("~/red/0.png", 4), data.read_image("red/0.png", 4))


def test_the_command_warns_in_one_line(photos, tmp_path, capsys):
    (photos / "red/clip.mov").write_bytes(b"a film")
    make_net().save(tmp_path / "net")
    assert cli.main(["predict", str(tmp_path / "net"), str(photos)]) == 0
    warning = f"fastcnn predict: warning: skipped files that are not images: {photos}/red/clip.mov"
    assert capsys.readouterr().err == warning + "\n"


def test_the_command_exits_silently_on_a_broken_pipe(photos, tmp_path, capsys):
    make_net().save(tmp_path / "net")
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w", buffering=1) as pipe, contextlib.redirect_stdout(pipe):
        assert cli.main(["predict", str(tmp_path / "net"), str(photos)]) == 141
    assert capsys.readouterr().err == ""


@pytest.fixture
def photos(tmp_path):
    return write_photos(tmp_path / "photos")


@pytest.mark.filterwarnings("error")
def test_system_files_subdirectories_and_symlink_cycles(photos):
    expected = data.folder(photos, (8, 7))
    for name in (".DS_Store", "red/._0.png", "red/Thumbs.db", "__MACOSX/a.png", "red/notes.txt"):
        (photos / name).parent.mkdir(exist_ok=True)
        (photos / name).write_bytes(b"not an image")
    (photos / "red/more").mkdir()
    (photos / "red/4.JPG").rename(photos / "red/more/été")
    (photos / "red/more/up").symlink_to(photos / "red")
    (photos / "green").rename(photos / unicodedata.normalize("NFD", "grün"))
    actual, rows = data.folder(photos, (8, 7)), torch.arange(15)
    assert actual.classes == ["blue", "grün", "red"] and len(actual) == 15
    assert torch.equal(actual.images.take(rows), expected.images.take(rows))


def test_warnings_name_skipped_files(photos):
    (photos / "empty").mkdir()
    (photos / "red/clip.mov").write_bytes(b"a film")
    shutil.copy(photos / "red/0.png", photos)
    with pytest.warns(UserWarning) as warning_records:
        assert data.folder(photos, 8).classes == sorted(COLORS)
    assert all(
        name in str([w.message for w in warning_records]) for name in ("empty", "clip.mov", "0.png")
    )


def test_class_in_an_unsupported_format_is_not_dropped(photos):
    (photos / "scans").mkdir()
    (photos / "scans/0.dcm").write_bytes(bytes(128) + b"DICM")
    with pytest.warns(UserWarning), pytest.raises(data.DataError, match=r"0\.dcm is in an unsup"):
        data.folder(photos, 8)


@pytest.mark.parametrize("memory", [None, 0])
@pytest.mark.parametrize("length", [0, 30, 200])
def test_error_names_a_corrupt_image(photos, memory, length):
    (photos / "red/bad\x1b.png").write_bytes((photos / "red/0.png").read_bytes()[:length])
    with pytest.raises(data.DataError, match=r"red/bad\\x1b\.png"):
        data.folder(photos, memory=memory)


def test_an_image_past_the_limit_is_not_decoded(photos, monkeypatch):
    monkeypatch.setattr(image_metadata, "MAX_PIXELS", 100)
    monkeypatch.setattr(Image.Image, "load", None)
    with pytest.raises(data.DataError, match="more than 100 pixels"):
        data.folder(photos, 8)


def test_splits_are_not_taken_for_classes(tmp_path):
    for split in ("Train", "test"):
        write_photos(tmp_path / split)
    with pytest.raises(data.DataError, match="splits and not classes"):
        data.folder(tmp_path)


def test_streamed_and_cached_images_train_identically_and_classes_match_by_name(photos, tmp_path):
    nets = [make_net(input_shape=None), make_net(input_shape=None)]
    for net, memory in zip(nets, (None, 0), strict=True):
        net.fit(data.folder(photos, (8, 7), memory=memory), epochs=12, lr=0.05, validation=0.2)
    assert have_same_weights(*nets)
    incomplete_directory = write_photos(tmp_path / "test", ("green", "red"))
    for dataset in (incomplete_directory, data.folder(incomplete_directory, 20)):
        assert net.evaluate(dataset).confusion.counts.diagonal().tolist() == [0, 5, 5]
    assert net.predict([str(photos / "red/0.png"), photos / "blue/1.JPG"]).tolist() == [
        "red",
        "blue",
    ]
    datasets = pytest.importorskip("torchvision.datasets")
    assert net.evaluate(datasets.ImageFolder(incomplete_directory)).accuracy == 1


@pytest.mark.parametrize("split", ["", "train"])
def test_the_commands_train_save_and_predict(tmp_path, split, capsys):
    root = write_photos(tmp_path / "photos" / split)
    (root / "red").rename(root / "[bold]red\x1b")
    if split:
        write_photos(tmp_path / "photos/val", ["blue"])
    model = tmp_path / "new/model"
    train = f"train two-conv --data {tmp_path}/photos --size 8 --epochs 8 --lr 0.01 --save {model}"
    assert cli.main(train.split()) == 0
    assert "|  validation" in capsys.readouterr().out
    assert cli.main(["predict", str(model), f"{root}/blue/0.png", str(root), "--top", "3"]) == 0
    lines = [line.split("\t") for line in capsys.readouterr().out.splitlines()]
    assert len(lines) == 16 and all(path.split("/")[-2] == label for path, label, *_ in lines)
    assert lines[1][1] == "[bold]red\\x1b"
    assert sum(map(float, lines[0][2::2])) == pytest.approx(1, abs=1e-3)
    assert cli.main(["predict", str(model), "absent.png"]) == 2
    assert "absent.png: No such file" in capsys.readouterr().err


@pytest.mark.parametrize("resampled", [0, 1e-9])
@pytest.mark.parametrize(("option", "axis"), [("flip", 3), ("flip_vertical", 2)])
def test_images_are_flipped_independently(option, axis, resampled):
    x = torch.randint(256, (200, 2, 5, 7), dtype=torch.uint8)
    y = Augment(**{option: True}, zoom=resampled)(x)
    unchanged, flipped = ((y == z).flatten(1).all(1) for z in (x, x.flip(axis)))
    assert (unchanged ^ flipped).all() and 70 < flipped.sum() < 130


@pytest.mark.parametrize(
    ("option", "bound"), [("shift", 0.1), ("zoom", 0.2), ("shear", 0.3), ("rotate", 25)]
)
def test_each_transform_spans_its_bounds_and_has_no_other_effect(option, bound):
    # Each pixel stores its own coordinates, so the output shows its source position.
    row_coordinates, column_coordinates = torch.meshgrid(
        torch.arange(-10.0, 11), torch.arange(-15.0, 16), indexing="ij"
    )
    y = Augment(**{option: bound})(
        torch.stack([column_coordinates, row_coordinates]).expand(300, -1, -1, -1)
    )
    centre = y[..., 10, 15]
    matrix = torch.stack([y[..., 10, 16] - centre, y[..., 11, 15] - centre], 2)
    (a, b), (c, _) = matrix.permute(1, 2, 0)
    one, zero, angle = torch.ones(300), torch.zeros(300), c.atan2(a)
    sampled, expected = {
        "shift": (centre / torch.tensor([31, 21]), (one, zero, zero, one)),
        "zoom": (1 / a - 1, (a, zero, zero, a)),
        "shear": (b, (one, b, zero, one)),
        "rotate": (angle.rad2deg(), (angle.cos(), -angle.sin(), angle.sin(), angle.cos())),
    }[option]
    torch.testing.assert_close(matrix.flatten(1), torch.stack(expected, 1), atol=1e-4, rtol=0)
    assert option == "shift" or centre.abs().max() < 1e-4
    assert all(0.9 * bound < end < 1.001 * bound for end in (sampled.max(), -sampled.min()))
