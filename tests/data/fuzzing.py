"""Seeded corruption of the files that fastcnn reads. Each must be read correctly or refused."""

import collections
import contextlib
import copy
import gzip
import io
import json
import math
import random
import re
import resource
import struct
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, features
from torch.optim import lr_scheduler

import fastcnn
from fastcnn import data
from fastcnn.cnn import ModelFileError, serialization
from fastcnn.layers import AvgPool, BatchNorm, Conv, Dense, Dropout, GlobalAvgPool, MaxPool
from tests.cnn.support import have_same_weights, make_examples, make_net

from . import idx_files

LAYERS = (
    *(Conv(4, 3, padding=1, bias=False), BatchNorm(activation="relu"), MaxPool(2)),
    *(Conv(4, (2, 2), padding="same"), AvgPool(3, 1, "same"), GlobalAvgPool(), Dropout(), Dense(3)),
)
SIZES = (0, 1, 2, 3, 255, 2**16, 2**31 - 1, 2**31, 2**32 - 1)
EDGE_CASE_VALUES = (
    *SIZES,
    *(-1, 2**63, 10**30, 0.5, -0.0, 1e300, math.inf, math.nan, True, None),
    *("", "same", "relu", "custom", "regression", "Dense", "\x1b[2J"),
    *([], [[]], [2**20, 2**20], [3, 2**20, 2**20], ["a"], (1, 2), {}, {"type": "Conv"}, {1: 2}),
    *(torch.zeros(()), torch.zeros(0), torch.ones(3), torch.ones(4, dtype=torch.int8)),
)


@contextlib.contextmanager
def limit_memory(headroom_bytes=1 << 30):
    """Makes allocations fail once the process has grown by `headroom_bytes`."""
    if sys.platform != "linux":
        pytest.skip("the memory limit needs Linux")
    used_bytes = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10
    original_limits = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (used_bytes + headroom_bytes, original_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, original_limits)


def run_fuzzer(fuzzer, directory, seeds):
    """Returns the number of cases with each outcome."""
    run_case, outcomes = fuzzer(directory / "file"), collections.Counter()
    with limit_memory(), warnings.catch_warnings(action="ignore"):
        for seed in seeds:
            try:
                run_case(random.Random(seed))
                outcomes["read"] += 1
            except (data.DataError, ModelFileError) as error:
                assert str(directory) in str(error) and "\x1b" not in str(error), seed
                outcomes["refused"] += 1
            except Exception as error:
                error.add_note(f"with the seed {seed}")
                raise
    return outcomes


def corrupt_bytes(content, rng, header_size):
    """Replaces, removes or inserts bytes, mostly within the first `header_size`."""
    content = bytearray(content)
    for _ in range(rng.choice((1, 1, 2, 5))):
        offset = rng.randint(
            0, min(len(content), rng.choice((header_size, header_size, len(content))))
        )
        removed, added = rng.choice(
            [
                (1, rng.randbytes(1)),
                (1, rng.randbytes(1)),
                (1, str(rng.randrange(10)).encode()),
                (4, struct.pack(rng.choice(("<I", ">I")), rng.choice(SIZES))),
                (rng.randrange(9), b""),
                (0, rng.randbytes(rng.randrange(9))),
                (len(content), b""),
            ]
        )
        content[offset : offset + removed] = added
    return bytes(content)


def _iterate_entries(value):
    keys = value if isinstance(value, dict) else range(len(value)) if type(value) is list else ()
    for key in keys:
        yield value, key
        yield from _iterate_entries(value[key])


def corrupt_entry(contents, rng, root_key=None):
    contents = copy.deepcopy(contents)
    container, key = rng.choice([*_iterate_entries(contents[root_key] if root_key else contents)])
    if rng.random() < 0.15:
        del container[key]
    else:
        container[key] = rng.choice(EDGE_CASE_VALUES)
    return contents


def fuzz_idx(path):
    def run_case(rng):
        shape = [rng.randrange(6) for _ in range(rng.randint(1, 4))]
        array = (
            np.arange(math.prod(shape)).reshape(shape).astype(rng.choice([*idx_files.TYPE_CODES]))
        )
        content, compression_mode = idx_files.encode_idx(array), rng.randrange(3)
        if compression_mode == 2:
            path.write_bytes(corrupt_bytes(gzip.compress(content, mtime=0), rng, 20))
        else:
            content = corrupt_bytes(content, rng, 20)
            path.write_bytes(gzip.compress(content) if compression_mode else content)
        actual = data.read_idx(path).numpy()
        assert idx_files.encode_idx(actual) == content

    return run_case


def fuzz_images(path):
    imagecodecs = pytest.importorskip("imagecodecs")
    image = Image.fromarray(make_examples()[0][0].permute(1, 2, 0).numpy())
    exif = Image.Exif()
    exif.update({0x0112: 6, 0x010F: "a camera", 0x011A: 72.0})
    formats = ["JPEG", "PNG", "BMP", "GIF", "TIFF", "PPM"]
    formats += [name for name in ("WEBP", "AVIF") if name.lower() in features.get_supported()]
    samples = []
    for name in formats:
        for mode in ("RGB", "L"):
            image.convert(mode).save(stream := io.BytesIO(), name, exif=exif)
            samples.append(stream.getvalue())
    deep = np.asarray(image).astype(np.uint16) * 257
    tifffile.imwrite(stream := io.BytesIO(), deep, photometric="rgb", compression="lzw")
    samples += [stream.getvalue(), imagecodecs.png_encode(deep), b"P6 7 8 65535 " + deep.tobytes()]

    def run_case(rng):
        path.write_bytes(corrupt_bytes(rng.choice(samples), rng, 120))
        channels = rng.choice((1, 3, 4))
        assert data.read_image(path, (5, 4), channels).shape == (channels, 5, 4)

    return run_case


def _fit(net, path, epochs):
    def scheduler(optimizer):
        return lr_scheduler.StepLR(optimizer, 1)

    options = {"validation": 0.3, "early_stopping": 5, "scheduler": scheduler, "verbose": False}
    net.fit(*make_examples(9), epochs=epochs, checkpoint=path, resume=True, **options)
    return net


def _write_checkpoint(path):
    return _fit(make_net(LAYERS, normalize=True), path, 1)


def fuzz_model_bytes(path):
    """Corruption must be either detected or harmless."""
    net, content = _write_checkpoint(path), path.read_bytes()

    def run_case(rng):
        path.write_bytes(corrupt_bytes(content, rng, rng.choice((8, len(content)))))
        actual = fastcnn.load(path, device="cpu")
        assert have_same_weights(actual, net) and (actual.layers, actual.classes) == (
            LAYERS,
            net.classes,
        )

    return run_case


def fuzz_model_headers(path):
    """Corrupts safetensors' tensor table, but keeps it valid JSON."""
    net, content = _write_checkpoint(path), path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    table = json.loads(content[8:end])
    types = ("BOOL", "U8", "F4", "F6_E2M3", "F8_E8M0", "BF16", "I32", "U32", "F32", "C64", "U64")

    def run_case(rng):
        changed = corrupt_entry(table, rng)
        if rng.random() < 0.3:
            shape = [0, rng.choice(SIZES), rng.choice((*SIZES, 2**62, 2**64 - 1))]
            changed = table | {"more": {"dtype": rng.choice(types), "shape": shape}}
            changed["more"]["data_offsets"] = [0, 0]
        text = json.dumps(changed, default=torch.Tensor.tolist).encode()
        path.write_bytes(len(text).to_bytes(8, "little") + text + content[end:])
        assert have_same_weights(fastcnn.load(path, device="cpu"), net)

    return run_case


def fuzz_model_contents(path):
    """The checksum stays valid. A model that loads must predict or raise ValueError."""
    _write_checkpoint(path)
    contents = serialization.read_model_file(path)
    del contents["training"]

    def run_case(rng):
        serialization.write_model_file(
            path, corrupt_entry(contents, rng, rng.choice((None, "layers")))
        )
        net = fastcnn.load(path, device="cpu")
        if _is_small(net):
            with contextlib.suppress(ValueError):
                assert len(net.predict(torch.zeros(2, *net.input_shape))) == 2

    return run_case


def _is_small(net):
    """A net within the limits may still need more than the memory limit to run."""
    paddings = [getattr(part, "padding", 0) for part in net.module]
    return max(*net.input_shape, *map(np.max, paddings)) <= 255


def fuzz_checkpoints(path):
    """The checksum stays valid. A checkpoint that resumes must train."""
    _write_checkpoint(path)
    contents = serialization.read_model_file(path)

    def run_case(rng):
        serialization.write_model_file(path, corrupt_entry(contents, rng, "training"))
        with contextlib.suppress(ArithmeticError):  # A scheduler's own, as for a step_size of 0.
            assert _fit(make_net(LAYERS), path, 2).epochs_trained == 2

    return run_case
