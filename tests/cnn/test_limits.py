"""Corrupt or oversized files raise an error that names the file, within a memory limit."""

import gzip
import os
import struct
import zlib

import numpy as np
import pytest
import torch

import fastcnn
from fastcnn import data
from fastcnn.cnn import ModelFileError, serialization
from fastcnn.data import memory
from fastcnn.layers import Conv, Dense, Dropout, GlobalAvgPool
from tests.data import fuzzing
from tests.data.idx_files import encode_idx, make_split_arrays, write_split

from .support import SMALL_LAYERS, fit_net, make_examples, make_net

FUZZ_CASE_COUNTS = {
    fuzzing.fuzz_idx: 500,
    fuzzing.fuzz_images: 300,
    fuzzing.fuzz_model_bytes: 200,
    fuzzing.fuzz_model_headers: 100,
    fuzzing.fuzz_model_contents: 60,
    fuzzing.fuzz_checkpoints: 30,
}


@pytest.mark.parametrize("case", FUZZ_CASE_COUNTS)
def test_fuzz(case, tmp_path):
    assert (
        fuzzing.run_fuzzer(case, tmp_path, range(FUZZ_CASE_COUNTS[case]))["refused"]
        > FUZZ_CASE_COUNTS[case] / 4
    )


def get_error_message(error_type, read, path):
    with fuzzing.limit_memory(1 << 27), pytest.raises(error_type, match=str(path)) as caught:
        read(path)
    return str(caught.value)


def make_idx_header(*shape):
    return struct.pack(f">HBB{len(shape)}I", 0, 8, len(shape), *shape)


@pytest.mark.parametrize(
    ("compress", "cause"), [(bytes, "only 10 are"), (gzip.compress, "100 times")]
)
@pytest.mark.parametrize("shape", [(2**20, 2**11, 2**11), (2**32 - 1,) * 3])
def test_idx_header_with_huge_declared_size(tmp_path, shape, compress, cause):
    (tmp_path / "file").write_bytes(compress(make_idx_header(*shape) + bytes(10)))
    assert cause in get_error_message(data.DataError, data.read_idx, tmp_path / "file")


@pytest.mark.parametrize(
    ("declared_size", "cause"), [(2**11, "decompress the file"), (1, "trailing data")]
)
def test_gzip_bomb(tmp_path, declared_size, cause):
    bomb = (
        gzip.compress(make_idx_header(declared_size, 2**10, 2**10))
        + gzip.compress(bytes(2**20)) * 2**11
    )
    (tmp_path / "file").write_bytes(bomb)
    assert cause in get_error_message(data.DataError, data.read_idx, tmp_path / "file")


def test_valid_idx_file_larger_than_memory(tmp_path, monkeypatch):
    (path := tmp_path / "file").write_bytes(make_idx_header(2**30))
    os.truncate(path, 8 + 2**30)
    assert "allocate" in get_error_message(data.DataError, data.read_idx, path)
    monkeypatch.setattr(memory, "get_memory_limit", lambda: 1000)
    assert "this machine has 1,000" in get_error_message(data.DataError, data.read_idx, path)


def test_highly_compressible_labels_are_accepted(tmp_path):
    labels = np.arange(10, dtype=np.uint8).repeat(100_000)
    (tmp_path / "file").write_bytes(gzip.compress(encode_idx(labels)))
    assert (data.read_idx(tmp_path / "file").numpy() == labels).all()


def test_huge_idx_label_is_rejected(tmp_path):
    images, labels = make_split_arrays()
    write_split(tmp_path, "train", images, labels.astype(np.int32) * 10**9)
    assert "below 65,536" in get_error_message(data.DataError, data.load, tmp_path)


def make_png_header(width, height):
    def make_chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = make_chunk(b"IHDR" + struct.pack(">2I5B", width, height, 8, 6, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + make_chunk(b"IDAT" + zlib.compress(bytes(99)))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [(13_100, 13_100), (10**6, 10**6), (1, 10**8), (10**8, 1)])
@pytest.mark.parametrize("name", ["huge.png", "no extension"])
def test_oversized_image(tmp_path, size, name):
    (tmp_path / "class").mkdir()
    (tmp_path / "class" / name).write_bytes(make_png_header(*size))
    message = get_error_message(data.DataError, data.folder, tmp_path)
    assert f"{name}: it has more than 170,000,000 pixels" in message


def test_model_header_with_huge_declared_size(tmp_path):
    table = b'{"w":{"dtype":"U8","shape":[%d],"data_offsets":[0,%d]}}' % (2**42, 2**42)
    for length in (len(table), 2**42):
        (tmp_path / "net").write_bytes(struct.pack("<Q", length) + table)
        assert "damaged" in get_error_message(ModelFileError, fastcnn.load, tmp_path / "net")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda c: c["layers"][-1].update(units=10**8), "the layers need (100000000, 4)"),
        (lambda c: c["layers"][0].update(kernel=9999, padding=9999), "weights 0.weight"),
        (lambda c: c["layers"][0].update(filters=2**40), "below 2**31"),
        (lambda c: c["layers"][0].update(padding=10**6, stride=10**6), "over 2,147,483,648"),
        (lambda c: c.update(input_shape=[3, 10**6, 10**6]), "over 2,147,483,648"),
        (lambda c: c["layers"].extend([{"type": "Dropout"}] * 1000), "at most 1,000 layers"),
        (
            lambda c: c["layers"].append({"type": "Attention"}),
            "layer type or argument: 'Attention'",
        ),
        (lambda c: c["layers"].append({"type": "Dropout", "p": np.nan}), "from 0 to 1, not nan"),
        (lambda c: c["preprocessing"].update(mean=[0.5]), "only one of mean and std"),
    ],
)
def test_saved_layers_exceeding_limits_are_rejected(tmp_path, change, cause):
    make_net([Conv(4, 3), GlobalAvgPool(), Dense(3)]).save(path := tmp_path / "net")
    change(contents := serialization.read_model_file(path))
    serialization.write_model_file(path, contents)
    assert cause in get_error_message(ModelFileError, fastcnn.load, path)


def test_constructor_enforces_the_load_limits():
    with (
        fuzzing.limit_memory(),
        pytest.raises(ValueError, match=r"the model needs .* this machine"),
    ):
        make_net([Dense(10**9), Dense(10**9)])
    with pytest.raises(ValueError, match="at most 1,000 layers"):
        make_net([Dropout()] * 1000 + [Dense(3)])


def test_validation_needs_no_confusion_matrix():
    net = make_net([GlobalAvgPool(), Dense(50_000)])  # The matrix would take 20 GB.
    with fuzzing.limit_memory():
        (epoch,) = net.fit(*make_examples(), validation=make_examples(), verbose=False)
    assert epoch.validation.loss == pytest.approx(np.log(50_000), rel=0.1)


def test_checkpoint_requires_the_same_layers_and_optimizer(tmp_path):
    options = {"checkpoint": tmp_path / "net", "resume": True}
    fit_net(**options)
    before = (tmp_path / "net").read_bytes()
    with pytest.raises(ModelFileError, match="other layers"):
        fit_net([Conv(4, 3, activation="tanh"), *SMALL_LAYERS[1:]], epochs=2, **options)

    def make_reversed_optimizer(
        parameters,
    ):  # The fused kernel would write out of bounds.
        return torch.optim.Adam(parameters[::-1], fused=True)

    with pytest.raises(ModelFileError, match=r"exp_avg does not fit parameter 0, of \(3,\)"):
        fit_net(epochs=2, optimizer=make_reversed_optimizer, **options)
    assert (tmp_path / "net").read_bytes() == before
