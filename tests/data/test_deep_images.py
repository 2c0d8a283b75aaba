"""Images with more than 8 bits per sample keep their precision and the training set's range."""

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

import fastcnn
from fastcnn import cli, data
from fastcnn.cnn import ModelFileError, serialization
from fastcnn.data import image_metadata
from fastcnn.layers import Dense
from tests.compatibility.scenarios import FIXTURE_DIRECTORY

imagecodecs = pytest.importorskip("imagecodecs")
pytestmark = pytest.mark.filterwarnings("error")

HEIGHT, WIDTH = 6, 8
# Multiples of 1/1023 from 0 to 1. Only the first image reaches the ends of that range.
RGB = np.random.default_rng(0).integers(100, 900, (6, HEIGHT, WIDTH, 3)) / 1023
RGB[0, 0, :2], RGB[0, 1, :2] = 0, 1
GREY = RGB[..., 0]
LABELS = ["a"] * 3 + ["b"] * 3


def quantize(values, bit_depth, dtype=np.uint16):
    return np.rint(values * (2**bit_depth - 1)).astype(dtype)


def write_png(path, samples):
    path.write_bytes(imagecodecs.png_encode(np.ascontiguousarray(samples)))


def write_netpbm(path, values, bit_depth, is_plain=False):
    samples = quantize(values, bit_depth)
    magic = (2 if is_plain else 5) + (values.ndim == 3)
    header = f"P{magic}\n# comment\n{WIDTH} {HEIGHT}\n{2**bit_depth - 1}\n".encode()
    text = " ".join(map(str, samples.flat)).encode()
    path.write_bytes(header + (text if is_plain else samples.astype(">u2").tobytes()))


def write_jpeg2000(path, values):
    path.write_bytes(imagecodecs.jpeg2k_encode(quantize(values, 12), level=0, bitspersample=12))


def write_tiff(path, samples, orientation=1, **options):
    options.setdefault("photometric", "rgb" if samples.ndim == 3 else "minisblack")
    tifffile.imwrite(path, samples, extratags=[(274, "H", 1, orientation)], **options)


GREY_AND_RGB_WRITERS = {
    "png, 10 of 16 bits": lambda path, x: write_png(path, quantize(x, 10)),
    "png, 12 of 16 bits": lambda path, x: write_png(path, quantize(x, 12)),
    "png, 16 bits": lambda path, x: write_png(path, quantize(x, 16)),
    "png, narrow range": lambda path, x: write_png(path, quantize(x, 10) + 29_000),
    "netpbm, 10 bits": lambda path, x: write_netpbm(path, x, 10),
    "netpbm, 16 bits": lambda path, x: write_netpbm(path, x, 16),
    "netpbm, plain": lambda path, x: write_netpbm(path, x, 12, is_plain=True),
    "jpeg 2000": write_jpeg2000,
    "tiff, 14 of 16 bits": lambda path, x: write_tiff(path, quantize(x, 14), compression="lzw"),
    "tiff, big-endian": lambda path, x: write_tiff(path, quantize(x, 12), byteorder=">"),
    "tiff, 10 bits": lambda path, x: write_tiff(path, quantize(x, 10), bitspersample=10),
    "tiff, 14 bits": lambda path, x: write_tiff(path, quantize(x, 14), bitspersample=14),
    "tiff, signed": lambda path, x: write_tiff(path, quantize(x, 12, np.int16) - 1024),
    "tiff, uint32": lambda path, x: write_tiff(path, quantize(x, 32, np.uint32), bigtiff=True),
    "tiff, int32": lambda path, x: write_tiff(path, quantize(x, 20, np.int32)),
    "tiff, unit float": lambda path, x: write_tiff(path, x.astype(np.float32)),
    "tiff, float64": lambda path, x: write_tiff(path, x * 500 - 40),
    "tiff, rotated": lambda path, x: write_tiff(path, np.rot90(quantize(x, 12)), orientation=6),
}
RGB_WRITERS = {
    "tiff, planar": lambda path, x: write_tiff(
        path, quantize(x, 12).transpose(2, 0, 1), planarconfig="separate"
    ),
    "tiff, three grey bands": lambda path, x: write_tiff(
        path, quantize(x, 12), photometric="minisblack", planarconfig="contig"
    ),
}
GREY_WRITERS = {
    "tiff, WhiteIsZero": lambda path, x: write_tiff(
        path, quantize(1 - x, 12), photometric="miniswhite"
    ),
}
WRITERS = GREY_AND_RGB_WRITERS | RGB_WRITERS | GREY_WRITERS
write_12_bit_png = WRITERS["png, 12 of 16 bits"]


def write_8_bit_png(path, values):
    write_png(path, quantize(values, 8, np.uint8))


def write_dataset(root, writers, images=GREY):
    """Cycles through `writers`. The files have no suffix, so their headers identify them."""
    paths = [root / label / str(index) for index, label in enumerate(LABELS)]
    for index, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        writers[index % len(writers)](path, images[index])
    return paths


def fit_net(*dataset, channel_count=1, **options):
    shape = (channel_count, HEIGHT, WIDTH)
    net = fastcnn.CNN([Dense(2)], input_shape=shape, seed=0, device="cpu")
    net.fit(*dataset, verbose=False, **options)
    return net


def record_input(net, images):
    """Returns what the module receives when the net predicts, as (N, H, W) or (N, H, W, C)."""
    inputs = []
    with net.module.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0])):
        net.predict(images)
    return inputs[-1].permute(0, 2, 3, 1).squeeze(3).numpy()


def assert_input_equals(net, images, expected, bit_depth=12):
    np.testing.assert_allclose(record_input(net, images), expected, atol=0.51 / (2**bit_depth - 1))


@pytest.mark.parametrize(
    ("name", "channel_count"),
    [(name, 1) for name in GREY_AND_RGB_WRITERS | GREY_WRITERS]
    + [(name, 3) for name in GREY_AND_RGB_WRITERS | RGB_WRITERS],
)
def test_saved_net_scales_one_file_like_the_training_set(tmp_path, name, channel_count):
    images = GREY if channel_count == 1 else RGB
    paths = write_dataset(tmp_path / "images", [WRITERS[name]], images)
    fit_net(tmp_path / "images", channel_count=channel_count).save(tmp_path / "net")
    net = fastcnn.load(tmp_path / "net", device="cpu")
    assert_input_equals(net, paths[-1], images[-1:])


@pytest.mark.parametrize("name", ["png, 12 of 16 bits", "netpbm, 10 bits", "tiff, big-endian"])
def test_opened_pillow_image_is_read_like_its_file(tmp_path, name):
    paths = write_dataset(tmp_path, [WRITERS[name]], RGB)
    with Image.open(paths[-1]) as image:
        assert_input_equals(fit_net(tmp_path, channel_count=3), image, RGB[-1:])


def make_pillow_dataset(paths):
    class PillowDataset(torch.utils.data.Dataset):
        def __len__(self):
            return len(paths)

        def __getitem__(self, index):
            return Image.fromarray(quantize(GREY[index], 12)), LABELS[index]

    return PillowDataset()


def make_tensor_dataset():
    return TensorDataset(torch.from_numpy(quantize(GREY, 12)), torch.tensor([0, 0, 0, 1, 1, 1]))


TRAINING_INPUTS = {
    "cached": lambda root, paths: [data.folder(root, (HEIGHT, WIDTH), channels=1)],
    "streamed": lambda root, paths: [data.folder(root, (HEIGHT, WIDTH), channels=1, memory=0)],
    "other size": lambda root, paths: [data.folder(root, 3)],
    "paths": lambda root, paths: [paths, LABELS],
    "Pillow": lambda root, paths: [make_pillow_dataset(paths)],
    "uint16": lambda root, paths: [quantize(GREY, 12), LABELS],
    "big-endian": lambda root, paths: [quantize(GREY, 12, ">u2"), LABELS],
    "int32 tensor": lambda root, paths: [torch.from_numpy(quantize(GREY, 12, np.int32)), LABELS],
    "Dataset": lambda root, paths: [make_tensor_dataset()],
    "DataLoader": lambda root, paths: [DataLoader(make_tensor_dataset(), 6)],
}


@pytest.mark.parametrize("name", TRAINING_INPUTS)
def test_every_input_type_trains_like_scaled_floats(tmp_path, name):
    paths = write_dataset(tmp_path, [write_12_bit_png])
    scaled = quantize(GREY, 12).astype(np.float32) / 4095
    net = fit_net(*TRAINING_INPUTS[name](tmp_path, paths), shuffle=False)
    expected = fit_net(scaled, LABELS, shuffle=False).predict_proba(scaled[-1:])
    for image in (paths[-1], quantize(GREY[-1:], 12), scaled[-1:]):
        np.testing.assert_allclose(net.predict_proba(image), expected, atol=1e-6)


def test_evaluate_validation_and_commands_use_the_training_range(tmp_path, capsys):
    write_dataset(tmp_path / "train", [write_12_bit_png])
    dark_paths = write_dataset(tmp_path / "dark", [write_12_bit_png], GREY / 32)
    scaled = quantize(GREY / 32, 12).astype(np.float32) / 4095
    dark = data.folder(tmp_path / "dark", (HEIGHT, WIDTH), channels=1)
    net = fastcnn.CNN([Dense(2)], input_shape=(HEIGHT, WIDTH), normalize=True, device="cpu")
    history = net.fit(tmp_path / "train", validation=dark, verbose=False)
    expected_loss = net.evaluate(scaled, LABELS).loss
    assert history[0].validation.loss == pytest.approx(expected_loss, rel=1e-5)
    assert net.evaluate(tmp_path / "dark").loss == pytest.approx(expected_loss, rel=1e-5)
    net.save(tmp_path / "net")
    assert cli.main(["predict", str(tmp_path / "net"), str(dark_paths[1])]) == 0
    probability = float(capsys.readouterr().out.split("\t")[-1])
    assert probability == pytest.approx(net.predict_proba(scaled[1:2]).max(), abs=1e-4)


def test_resuming_and_fine_tuning_keep_the_range(tmp_path):
    options = {"checkpoint": tmp_path / "checkpoint", "resume": True}
    fit_net(quantize(GREY, 12), LABELS, **options)
    net = fit_net(quantize(GREY, 12), LABELS, epochs=2, **options)
    net.fit(quantize(GREY / 2, 12), LABELS, verbose=False)
    assert_input_equals(net, quantize(GREY, 12), GREY)


@pytest.mark.parametrize(
    "name", ["png, 12 of 16 bits", "png, 16 bits", "tiff, 14 bits", "tiff, unit float"]
)
@pytest.mark.parametrize("memory", [None, 0])
def test_deep_files_among_8_bit_files_have_the_same_brightness(tmp_path, name, memory):
    paths = write_dataset(tmp_path, [write_8_bit_png, WRITERS[name]])
    net = fit_net(data.folder(tmp_path, (HEIGHT, WIDTH), channels=1, memory=memory))
    assert_input_equals(net, paths, GREY, bit_depth=8)
    if name.startswith("png"):
        assert_input_equals(net, quantize(GREY, 8, np.int64), GREY, bit_depth=8)


@pytest.mark.parametrize(
    "writers",
    [
        (write_8_bit_png, WRITERS["tiff, signed"]),
        (write_12_bit_png, WRITERS["tiff, float64"]),
        (write_12_bit_png, WRITERS["png, 16 bits"]),
    ],
)
def test_incompatible_bit_depths_are_refused(tmp_path, writers):
    write_dataset(tmp_path, writers, GREY[[0] * 6])
    with pytest.raises(data.DataError, match=r"different bit depths: .*/\d has .* but .*/\d has"):
        data.folder(tmp_path)


def test_pixels_that_do_not_match_the_training_range_are_refused(tmp_path):
    deep_net, byte_net = fit_net(quantize(GREY, 12), LABELS), fit_net(quantize(GREY, 8), LABELS)
    write_png(tmp_path / "16.png", quantize(GREY[1], 16))
    write_png(tmp_path / "12.png", quantize(GREY[1], 12))
    for images in (tmp_path / "16.png", quantize(GREY, 16), quantize(GREY, 12, np.float32)):
        with pytest.raises(data.DataError, match="expects integer pixels from 0 to 4095"):
            deep_net.predict(images)
    for images in (tmp_path / "12.png", quantize(GREY, 12)):
        with pytest.raises(data.DataError, match="expects 8-bit pixels"):
            byte_net.predict(images)
    assert_input_equals(byte_net, tmp_path / "16.png", GREY[1:2])
    with pytest.raises(data.DataError, match="expects pixels that are floats around 0"):
        fit_net(GREY * 4 - 2, LABELS).predict(tmp_path / "16.png")


def test_file_that_declares_the_training_depth_uses_the_training_range(tmp_path):
    samples = quantize(GREY, 10) + 2000
    net = fit_net(samples, LABELS)
    write_tiff(tmp_path / "12.tif", samples[1], bitspersample=12)
    write_tiff(tmp_path / "14.tif", quantize(GREY[1], 14), bitspersample=14)
    assert_input_equals(net, [tmp_path / "12.tif", tmp_path / "14.tif"], GREY[[1, 1]])


def test_a_hot_pixel_does_not_compress_the_range(tmp_path):
    samples = quantize(GREY, 10)
    samples[1:, 3, 3] = 65535
    net = fit_net(write_dataset(tmp_path, [write_png], samples), LABELS)
    assert_input_equals(net, samples, samples / 1023)


@pytest.mark.parametrize("value", [np.nan, np.finfo(np.float32).min])
def test_no_data_values_are_refused(tmp_path, value):
    write_dataset(tmp_path, [write_tiff], np.where(GREY == 1, value, GREY))
    with pytest.raises(data.DataError, match=r"a/0: .*no-data"):
        data.folder(tmp_path)


@pytest.mark.parametrize("name", ["png", "unassalpha", "assocalpha"])
def test_transparent_pixels_are_composited_on_white(tmp_path, name):
    alpha = np.tile([1, 1, 0.5, 0], (HEIGHT, 2))[..., None]

    def write_with_alpha(path, values):
        colour = quantize(values * alpha if name == "assocalpha" else values, 14)
        samples = np.dstack([colour, quantize(alpha, 16)])
        if name == "png":
            write_png(path, samples)
        else:
            write_tiff(path, samples, extrasamples=[name])

    paths = write_dataset(tmp_path, [write_with_alpha], RGB)
    assert_input_equals(fit_net(tmp_path, channel_count=3), paths, RGB * alpha + 1 - alpha)
    rgba = record_input(fit_net(tmp_path, channel_count=4), paths)
    np.testing.assert_allclose(rgba[0], np.dstack([RGB[0] * (alpha > 0), alpha]), atol=2e-4)


def test_resizing_and_grey_conversion_match_8_bit_images(tmp_path):
    deep_paths = write_dataset(tmp_path / "deep", [write_12_bit_png], RGB)
    byte_paths = write_dataset(tmp_path / "bytes", [write_8_bit_png], RGB)
    net = fastcnn.CNN([Dense(2)], input_shape=(1, 4, 5), device="cpu")
    net.fit(deep_paths, LABELS, verbose=False)
    assert_input_equals(net, deep_paths, record_input(net, byte_paths), bit_depth=6)


@pytest.mark.parametrize(
    ("samples", "options"),
    [
        (np.array([255, 204, 0], np.uint8), {"photometric": "miniswhite"}),
        (np.array([65535, 52428, 0], np.uint16), {"photometric": "miniswhite"}),
        (np.array([4095, 3276, 0], np.uint16), {"photometric": "miniswhite", "bitspersample": 12}),
        (np.array([1, 0.8, 0], np.float32), {"photometric": "miniswhite"}),
        (np.array([0, 205, 1023], np.uint16), {"bitspersample": 10}),
        (np.array([0, 819, 4095], np.uint16), {"bitspersample": 12, "byteorder": ">"}),
        (np.array([-128, -77, 127], np.int8), {}),
        (np.array([-32768, -19661, 32767], np.int16), {}),
        (np.array([0, 0.2, 1], np.float16), {}),
        (np.array([65535, 13107, 0], np.uint16), {"orientation": 2}),
    ],
)
def test_read_image_honours_tiff_tags(tmp_path, samples, options):
    write_tiff(tmp_path / "a.tif", samples[None], **options)
    assert data.read_image(tmp_path / "a.tif", (1, 3), 1).tolist() == [[[0, 51, 255]]]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_deep_tiff_orientation_matches_8_bit_tiff(tmp_path, orientation):
    samples = quantize(GREY[0], 8, np.uint8)
    write_tiff(tmp_path / "8.tif", samples, orientation)
    write_tiff(tmp_path / "16.tif", samples * np.uint16(257), orientation)
    assert torch.equal(*(data.read_image(tmp_path / name, 7) for name in ("8.tif", "16.tif")))


def test_read_image_takes_an_explicit_range(tmp_path):
    write_tiff(tmp_path / "a.tif", np.array([[-40, 60, 900]], np.float32))
    with pytest.raises(data.DataError, match="pass pixel_range="):
        data.read_image(tmp_path / "a.tif", 4)
    actual = data.read_image(tmp_path / "a.tif", (1, 3), 1, pixel_range=(-40, 460))
    assert actual.tolist() == [[[0, 51, 255]]]


def test_format_1_net_still_quantizes_deep_files(tmp_path):
    samples = quantize(GREY[1], 12)
    write_png(tmp_path / "deep.png", samples)
    write_png(tmp_path / "bytes.png", np.rint(samples / 257).astype(np.uint8))
    fastcnn.load(FIXTURE_DIRECTORY / "format-1.safetensors").save(tmp_path / "migrated")
    for path in (FIXTURE_DIRECTORY / "format-1.safetensors", tmp_path / "migrated"):
        net = fastcnn.load(path, device="cpu")
        actual, expected = (net.predict_proba(tmp_path / n) for n in ("deep.png", "bytes.png"))
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("change", [{"maximum": 0}, {"minimum": np.nan}, {"sample_type": "x"}])
def test_invalid_saved_range_is_refused(tmp_path, change):
    fit_net(quantize(GREY, 12), LABELS).save(path := tmp_path / "net")
    contents = serialization.read_model_file(path)
    contents["preprocessing"]["pixel_range"] |= change
    serialization.write_model_file(path, contents)
    with pytest.raises(ModelFileError, match=r"pixel_range|sample_type"):
        fastcnn.load(path)


def test_deep_tiff_past_the_size_limit_is_not_decoded(tmp_path, monkeypatch):
    write_tiff(tmp_path / "a.tif", quantize(GREY[0], 12))
    monkeypatch.setattr(image_metadata, "MAX_PIXELS", 40)
    monkeypatch.setattr(tifffile.TiffPage, "asarray", None)
    with pytest.raises(data.DataError, match="more than 40 pixels"):
        data.read_image(tmp_path / "a.tif", 4)


def test_image_and_label_counts_must_match():
    with pytest.raises(data.DataError, match="6 images and 5 labels"):
        fit_net(quantize(GREY, 12), LABELS[:5])


def test_dark_16_bit_files_are_read_where_their_depth_is_evident(tmp_path):
    images = GREY / np.array([8, 8, 8, 8, 8, 1])[:, None, None]
    paths = write_dataset(tmp_path / "deep", [WRITERS["png, 16 bits"]], images)
    net = fit_net(quantize(GREY, 8), LABELS)
    assert_input_equals(net, paths, images)
    assert net.evaluate(tmp_path / "deep").loss == pytest.approx(net.evaluate(images, LABELS).loss)

    def write_widened_png(path, values):
        write_png(path, quantize(values, 8) * np.uint16(257))

    paths = write_dataset(tmp_path / "mixed", [write_8_bit_png, write_widened_png], GREY / 8)
    assert_input_equals(net, paths[1], GREY[1:2] / 8, bit_depth=8)
    assert_input_equals(fit_net(tmp_path / "mixed"), paths, GREY / 8, bit_depth=8)


@pytest.mark.parametrize("name", ["png, 12 of 16 bits", "png, narrow range", "tiff, signed"])
def test_bytes_that_read_image_scaled_by_another_range_are_refused(tmp_path, name):
    path = write_dataset(tmp_path, [WRITERS[name]])[1]
    with pytest.raises(data.DataError, match=r"pass pixel_range=\(-?\d+, \d+\) to read_image"):
        fit_net(tmp_path).predict(data.read_image(path, (HEIGHT, WIDTH), 1)[None])


@pytest.mark.parametrize("bit_depth", [12, 14])
def test_unsaturated_files_of_a_lower_depth_are_refused(tmp_path, bit_depth):
    writers = [lambda path, x: write_png(path, quantize(x, bit_depth)), WRITERS["png, 16 bits"]]
    paths = write_dataset(tmp_path, writers, GREY[[1] * 6])
    message = rf"different bit depths: .*/\d has .* {bit_depth} bits.* net.allow_dark_files = True"
    for dataset in ((tmp_path,), (paths, LABELS)):
        with pytest.raises(data.DataError, match=message):
            fit_net(*dataset)
    with pytest.raises(data.DataError, match=message):
        fit_net(quantize(GREY, 16), LABELS).evaluate(tmp_path)


def test_one_12_bit_file_among_16_bit_files_is_refused_unless_declared_dark(tmp_path):
    paths = write_dataset(tmp_path / "data", [WRITERS["png, 16 bits"]])
    net = fit_net(paths, LABELS)
    write_12_bit_png(paths[1], GREY[1])
    for read_files in (lambda: net.predict(paths[1]), lambda: fit_net(paths, LABELS)):
        with pytest.raises(data.DataError, match=r"/1 has .* fit in 12 bits"):
            read_files()
    net.save(model_path := tmp_path / "net")
    assert cli.main(["predict", str(model_path), str(paths[1]), "--allow-dark-files"]) == 0
    net.allow_dark_files = True
    net.fit(tmp_path / "data", verbose=False)
    net.save(model_path)
    expected = net.predict_proba(quantize(GREY[1:2], 12))
    actual = fastcnn.load(model_path, device="cpu").predict_proba(paths[1])
    np.testing.assert_allclose(actual, expected, atol=1e-6)
