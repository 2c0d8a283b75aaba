"""Writes IDX files for tests."""

import gzip
import struct

import numpy as np

TYPE_CODES = {"uint8": 0x08, "int8": 0x09, "int16": 0x0B, "int32": 0x0C, "float32": 0x0D}
TYPE_CODES["float64"] = 0x0E


def encode_idx(array):
    header = struct.pack(
        f">HBB{array.ndim}I", 0, TYPE_CODES[array.dtype.name], array.ndim, *array.shape
    )
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()


def make_split_arrays(count=6, size=(5, 4), classes=3):
    images = np.random.default_rng(count).integers(256, size=(count, *size), dtype=np.uint8)
    return images, (np.arange(count) % classes).astype(np.uint8)


def write_split(directory, split, images, labels, pattern="{split}-{part}-idx{rank}-ubyte"):
    for part, array, rank in (("images", images, 3), ("labels", labels, 1)):
        name = pattern.format(split=split, part=part, rank=rank)
        content = encode_idx(array)
        (directory / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
