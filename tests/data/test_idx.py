import functools
import gzip
import hashlib
import http.server
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

from fastcnn import data
from fastcnn.data import download

from .idx_files import TYPE_CODES, encode_idx, make_split_arrays, write_split

VALID_FILE = encode_idx(make_split_arrays()[0])
DEBIAN_DIRECTORY = download.SYSTEM_DIRECTORY / "fashion-mnist"


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("dtype", TYPE_CODES)
def test_reads_each_element_type(tmp_path, dtype, compress):
    array = np.arange(-12, 12).reshape(2, 3, 4).astype(dtype)
    (tmp_path / "file").write_bytes(compress(encode_idx(array)))
    torch.testing.assert_close(data.read_idx(tmp_path / "file"), torch.from_numpy(array))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "header needs 4 bytes"),
        (b"<html>Not found</html>", "does not start with an IDX header"),
        (VALID_FILE[:9], "header needs 12 bytes"),
        (VALID_FILE[:-1], "needs 120 bytes, but only 119"),
        (VALID_FILE + b"x", "trailing data"),
        (gzip.compress(VALID_FILE, mtime=0)[:-12], "ended before"),
        (gzip.compress(VALID_FILE, mtime=0)[:-8] + bytes(8), "CRC"),
    ],
    ids=["empty", "html", "short header", "short", "long", "short gzip", "bad checksum"],
)
def test_error_names_a_corrupt_file(tmp_path, content, message):
    (tmp_path / "broken").write_bytes(content)
    with pytest.raises(data.DataError, match=f"broken.*{message}"):
        data.read_idx(tmp_path / "broken")


@pytest.mark.parametrize(
    ("pattern", "test_name"),
    [
        ("{split}-{part}-idx{rank}-ubyte", "t10k"),
        ("{split}-{part}-idx{rank}-ubyte.gz", "t10k"),
        ("{split}-{part}.idx{rank}-ubyte", "T10K"),
        ("emnist-digits-{split}-{part}-idx{rank}-ubyte.gz", "test"),
        ("{split}_{part}.idx", "test"),
    ],
)
def test_file_name_variants(tmp_path, pattern, test_name):
    images, labels = make_split_arrays()
    write_split(tmp_path, "train", images, labels, pattern)
    write_split(tmp_path, test_name, *make_split_arrays(4, classes=4), pattern)
    (tmp_path / "._train-images-idx3-ubyte").write_bytes(b"a hidden file")
    dataset = data.load(tmp_path)
    assert torch.equal(dataset.train.images, torch.from_numpy(images)[:, None])
    assert dataset.train.labels.tolist() == labels.tolist()
    assert (dataset.train.labels.dtype, len(dataset.test.labels), dataset.classes) == (
        torch.int64,
        4,
        4,
    )


def test_compressed_and_uncompressed_copies_may_share_a_directory(tmp_path):
    write_split(tmp_path, "train", *make_split_arrays())
    write_split(tmp_path, "train", *make_split_arrays(), "{split}-{part}-idx{rank}-ubyte.gz")
    assert data.load(tmp_path).test is None
    write_split(tmp_path, "train", *make_split_arrays(), "other-{split}-{part}")
    with pytest.raises(data.DataError, match="more than one dataset"):
        data.load(tmp_path)


@pytest.mark.parametrize(
    ("split", "images", "labels", "message"),
    [
        ("train", make_split_arrays(6)[0], make_split_arrays(5)[1], "holds 6 images"),
        ("train", make_split_arrays()[1], make_split_arrays()[1], "grey images"),
        ("train", *make_split_arrays(0), "grey images"),
        (
            "train",
            make_split_arrays()[0],
            -make_split_arrays()[1].astype("int8"),
            "from 0 to below",
        ),
        ("t10k", *make_split_arrays(size=(4, 5)), "but test images of"),
    ],
)
def test_inconsistent_files_are_refused(tmp_path, split, images, labels, message):
    write_split(tmp_path, "train", *make_split_arrays())
    write_split(tmp_path, split, images, labels)
    with pytest.raises(data.DataError, match=message):
        data.load(tmp_path)


def test_error_names_missing_data(tmp_path):
    with pytest.raises(data.DataError, match="neither a directory nor one of fashion-mnist, mnist"):
        data.load(tmp_path / "absent")
    write_split(tmp_path, "train", *make_split_arrays())
    (tmp_path / "train-labels-idx1-ubyte").unlink()
    with pytest.raises(data.DataError, match="no file named like train-labels-idx1-ubyte"):
        data.load(tmp_path)


def test_the_sample_is_balanced_and_licensed():
    train, test = data.sample()
    assert (train.images.shape, test.images.shape) == ((2000, 1, 28, 28), (400, 1, 28, 28))
    assert train.labels.bincount().tolist() == [200] * 10
    assert test.labels.bincount().tolist() == [40] * 10
    assert "Zalando" in (Path(data.__file__).parent / "sample" / "LICENSE").read_text()


@pytest.mark.skipif(not DEBIAN_DIRECTORY.is_dir(), reason="dataset-fashion-mnist is not installed")
def test_debians_copy_is_used():
    train, test = data.load("fashion-mnist")
    assert (len(train.labels), len(test.labels)) == (60_000, 10_000)
    assert torch.equal(train.images[:1000], data.sample().train.images[:1000])


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """Serves a small "mnist" on loopback. Yields the server's and the cache's directory."""
    server_directory = tmp_path / "served"
    server_directory.mkdir()
    write_split(
        server_directory, "train", *make_split_arrays(), "{split}-{part}-idx{rank}-ubyte.gz"
    )
    checksums = {
        p.name: hashlib.md5(p.read_bytes()).hexdigest() for p in sorted(server_directory.iterdir())
    }
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=server_directory)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        source = download.DatasetSource(f"http://127.0.0.1:{server.server_port}/", checksums)
        monkeypatch.setattr(download, "DATASETS", {"mnist": source})
        monkeypatch.setattr(download, "SYSTEM_DIRECTORY", tmp_path / "system")
        monkeypatch.setenv("FASTCNN_CACHE_DIR", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server_directory, tmp_path / "cache" / "data" / "mnist"
        server.shutdown()


def test_download_is_cached_and_repaired(mirror):
    server_directory, cache_directory = mirror
    first = data.load("mnist")
    (cache_directory / "train-images-idx3-ubyte.gz").write_bytes(b"damaged")
    (server_directory / "train-labels-idx1-ubyte.gz").unlink()
    assert torch.equal(data.load("mnist").train.images, first.train.images)
    assert len(list(cache_directory.iterdir())) == 2


def test_checksum_mismatch_leaves_no_file(mirror):
    server_directory, cache_directory = mirror
    (server_directory / "train-images-idx3-ubyte.gz").write_bytes(b"something else")
    with pytest.raises(data.DataError, match=r"MD5 hash .* does not match"):
        data.load("mnist")
    assert list(cache_directory.iterdir()) == []


def test_offline_error_gives_instructions(mirror, monkeypatch):
    def raise_network_error(*_, **__):
        raise OSError("Network is unreachable")

    monkeypatch.setattr("requests.get", raise_network_error)
    with pytest.raises(data.DataError, match="unreachable") as exception_info:
        data.load("mnist")
    assert f"put them in {mirror[1]}" in str(exception_info.value)
