"""IDX files, the format of MNIST and its relatives."""

import gzip
import io
import math
import os
import re
import struct
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .errors import DataError
from .memory import check_available_memory
from .names import escape_unprintable

MAX_CLASSES = 1 << 16
# Images compress about 5 to 1 and gzip bombs 1,000 to 1. Sorted labels also compress that well, so
# small arrays are exempt from the ratio.
MAX_GZIP_RATIO, MIN_GZIP_LIMIT_BYTES = 100, 64 << 20

_GZIP_MAGIC = b"\x1f\x8b"
_ELEMENT_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_READ_CHUNK_BYTES = 1 << 22

# As in train-images-idx3-ubyte.gz, t10k-labels.idx1-ubyte and emnist-digits-test-images.idx.
_FILE_NAME_PATTERN = re.compile(
    r"(?:[^.].*[-_])?(?P<split>train|t10k|test)[-_.](?P<part>images|labels)"
    r"(?:[-_.]idx\d?)?(?:[-_.]ubyte)?(?:\.gz)?",
    re.IGNORECASE,
)


class Split(NamedTuple):
    images: Tensor  # uint8, (N, C, H, W).
    labels: Tensor  # int64, (N,).


class Dataset(NamedTuple):
    train: Split
    test: Split | None

    @property
    def classes(self) -> int:
        return 1 + max(int(split.labels.max()) for split in self if split)


def read_idx(path: str | os.PathLike[str]) -> Tensor:
    """Reads the array in an IDX file. Gzip compression is detected from the content."""
    with Path(path).expanduser().open("rb") as file:
        try:
            return _parse_idx(file)
        except (ValueError, MemoryError, EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise DataError(
                escape_unprintable(f"cannot read {path} as an IDX file: {error}")
            ) from None


def _parse_idx(file: io.BufferedReader) -> Tensor:
    is_gzipped = file.peek(2)[:2] == _GZIP_MAGIC
    stream: io.BufferedIOBase = gzip.GzipFile(fileobj=file) if is_gzipped else file
    zeros, type_code, rank = struct.unpack(">HBB", _read_exactly(stream, 4, "header").data)
    if zeros or type_code not in _ELEMENT_TYPES or rank == 0:
        raise ValueError("it does not start with an IDX header")
    shape = struct.unpack(f">{rank}I", _read_exactly(stream, 4 * rank, "header").data)
    dtype = np.dtype(_ELEMENT_TYPES[type_code])
    byte_count, description = math.prod(shape) * dtype.itemsize, f"array of shape {shape}"
    if file.seekable():  # A pipe has no size.
        file_size = os.fstat(file.fileno()).st_size
        if is_gzipped and byte_count > max(MIN_GZIP_LIMIT_BYTES, MAX_GZIP_RATIO * file_size):
            raise ValueError(
                f"its {description} needs {byte_count:,} bytes, over {MAX_GZIP_RATIO} times "
                "the file's size: if that is expected, decompress the file first"
            )
        if not is_gzipped and byte_count > file_size - file.tell():
            raise _make_truncation_error(description, byte_count, file_size - file.tell())
    check_available_memory(byte_count, f"its {description}")
    array = (
        _read_exactly(stream, byte_count, description).view(dtype.newbyteorder("=")).reshape(shape)
    )
    if stream.read(1):
        raise ValueError(f"it has trailing data after its {description}")
    return torch.from_numpy(array if dtype.isnative else array.byteswap(inplace=True))


def _read_exactly(stream: io.BufferedIOBase, byte_count: int, description: str) -> np.ndarray:
    buffer, offset = np.empty(byte_count, np.uint8), 0
    while offset < byte_count:
        # Read in chunks, because GzipFile.readinto allocates a copy of the requested size.
        if not (count := stream.readinto(buffer[offset : offset + _READ_CHUNK_BYTES].data)):
            raise _make_truncation_error(description, byte_count, offset)
        offset += count
    return buffer


def _make_truncation_error(description: str, byte_count: int, available_count: int) -> ValueError:
    return ValueError(
        f"its {description} needs {byte_count:,} bytes, but only {available_count:,} are available"
    )


def idx_folder(folder: str | os.PathLike[str]) -> Dataset:
    """Reads the training split in the directory `folder`, and the test split if it has one."""
    directory = Path(folder).expanduser()
    files = _find_files(directory)
    train = _read_split(files, "train", directory)
    if not any(split == "test" for split, _ in files):
        return Dataset(train, None)
    test = _read_split(files, "test", directory)
    shapes = [tuple(split.images.shape[1:]) for split in (train, test)]
    if shapes[0] != shapes[1]:
        raise DataError(
            f"{directory} has training images of {shapes[0]} but test images of {shapes[1]}"
        )
    return Dataset(train, test)


def contains_idx_files(directory: Path) -> bool:
    return bool(_find_files(directory))


def _find_files(directory: Path) -> dict[tuple[str, str], Path]:
    files: dict[tuple[str, str], Path] = {}
    for path in sorted(directory.iterdir()):
        match = _FILE_NAME_PATTERN.fullmatch(path.name)
        if match is None or not path.is_file():
            continue
        split, role = match["split"].lower().replace("t10k", "test"), match["part"].lower()
        first_path = files.setdefault((split, role), path)
        # Names that differ only in their suffix are copies. Another prefix is another dataset.
        if not first_path.name.startswith(path.name[: match.end("part")]):
            raise DataError(
                f"{directory} contains more than one dataset: {first_path.name} and {path.name}"
            )
    return files


def _read_split(files: dict[tuple[str, str], Path], split: str, directory: Path) -> Split:
    for role, rank in (("images", 3), ("labels", 1)):
        if (split, role) not in files:
            example = f"{split}-{role}-idx{rank}-ubyte"
            raise DataError(f"{directory} has no file named like {example} or {example}.gz")
    image_file, label_file = files[split, "images"], files[split, "labels"]
    images, labels = read_idx(image_file), read_idx(label_file)
    if images.dtype != torch.uint8 or images.dim() != 3 or images.numel() == 0:
        raise DataError(
            f"{image_file} must hold grey images as bytes (N, H, W), "
            f"not {images.dtype} {tuple(images.shape)}"
        )
    if labels.shape != images.shape[:1]:
        raise DataError(
            f"{label_file} has the shape {tuple(labels.shape)}, "
            f"but {image_file.name} holds {len(images)} images"
        )
    if labels.is_floating_point() or int(labels.min()) < 0 or int(labels.max()) >= MAX_CLASSES:
        raise DataError(
            f"{label_file} must hold class indices, which are integers from 0 to below "
            f"{MAX_CLASSES:,}"
        )
    return Split(images.unsqueeze(1), labels.long())
