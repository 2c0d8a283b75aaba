"""Reads and writes model files: safetensors, with all other values as JSON in the header."""

import collections
import contextlib
import hashlib
import json
import math
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from ..data.images import FilePath
from ..data.memory import check_available_memory
from ..data.names import escape_unprintable
from .atomic_write import remove_abandoned_writes, write_atomically
from .migration import migrate

FORMAT_VERSION = 3

_MAPPING_TYPES = {"dict": dict, "counter": collections.Counter}


class ModelFileError(ValueError):
    """A saved model cannot be used. The message names the file and the cause."""


def prepare_output_path(file: FilePath) -> Path:
    """Resolves `file` and creates its directory. Raises OSError if it cannot be written."""
    path = Path(file).expanduser().resolve()
    if path.exists() and not path.is_file():
        raise IsADirectoryError(
            f"cannot save to {escape_unprintable(file)}: it is not a regular file"
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    remove_abandoned_writes(path.parent)
    tempfile.TemporaryFile(dir=path.parent).close()
    return path


def write_model_file(file: FilePath, values: dict[str, Any]) -> None:
    """Writes `values` in the current format, and replaces an existing file atomically."""
    path = prepare_output_path(file)
    tensors: dict[str, Tensor] = {}
    text = json.dumps(encode_value(values, "", tensors), allow_nan=False)
    header = {
        "fastcnn_format": str(FORMAT_VERSION),
        "json": text,
        "sha256": _compute_digest(text, tensors),
    }
    write_atomically(path, safetensors.torch.save(tensors, header))


def read_model_file(file: FilePath) -> dict[str, Any]:
    """Returns the validated contents of a model or a checkpoint, in the current format."""
    from . import schema  # Training alone does not need its library.

    path = Path(file).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"there is no model file {escape_unprintable(file)}")
    with wrap_errors(f"cannot load {file}"):
        contents = _read_verified(path)
        schema.validate_contents(contents)
    return contents


@contextlib.contextmanager
def wrap_errors(prefix: str) -> Iterator[None]:
    """Converts the exceptions that invalid file contents can cause to ModelFileError."""
    try:
        yield
    except ValueError as error:
        raise ModelFileError(escape_unprintable(f"{prefix}: {error}")) from None
    except (LookupError, TypeError, AttributeError, ArithmeticError, RuntimeError) as error:
        raise ModelFileError(
            escape_unprintable(f"{prefix}: the file is malformed: {error!r}")
        ) from error


def _read_verified(path: Path) -> Any:
    # Opening it here raises PermissionError, which safetensors would report as a missing file.
    with path.open("rb") as stream:
        check_available_memory(os.fstat(stream.fileno()).st_size, "the file")
    if os.fsencode(path).decode(errors="replace") != str(path):
        raise ValueError("the path is not valid UTF-8, which safetensors requires: rename the file")
    try:
        with safetensors.safe_open(path, "pt") as reader:
            header = reader.metadata() or {}
            version = header.get("fastcnn_format", "")
            if not version.isdecimal():
                raise ValueError("it is a safetensors file, but not a fastcnn model")
            if int(version) > FORMAT_VERSION:
                raise ValueError(
                    f"the file has format {version}, which is newer than the supported format "
                    f"{FORMAT_VERSION}: upgrade fastcnn"
                )
            keys = reader.keys()
            tensors = {key: reader.get_tensor(key).clone() for key in keys}
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"the file is damaged, or was not written by CNN.save (safetensors: {error})"
        ) from None
    if header.get("sha256") != _compute_digest(header.get("json", ""), tensors):
        raise ValueError("the file is damaged: its checksum does not match")
    decoded = _decode_value(json.loads(header["json"]), tensors)
    migrate(decoded, int(version))
    return decoded


def _compute_digest(text: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(text.encode())
    for key, tensor in sorted(tensors.items()):
        digest.update(f"{key} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.ravel().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def encode_value(value: Any, key: str, tensors: dict[str, Tensor]) -> Any:
    """Returns `value` as JSON data. Adds its tensors to `tensors`, named by their key paths."""

    def encode_child(name: object, item: Any) -> Any:
        return encode_value(item, f"{key}/{name}" if key else str(name), tensors)

    if isinstance(value, Tensor):
        # Copy, since safetensors rejects shared storage and non-contiguous tensors.
        tensors[key] = torch.empty(value.shape, dtype=value.dtype, device="cpu").copy_(
            value.detach()
        )
        return {"$": "tensor", "value": key}
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"$": "float", "value": str(value)}
    if isinstance(value, list | tuple):
        items = [encode_child(*pair) for pair in enumerate(value)]
        return items if isinstance(value, list) else {"$": "tuple", "value": items}
    if isinstance(value, dict):
        children = {name: encode_child(name, item) for name, item in value.items()}
        kind = "counter" if isinstance(value, collections.Counter) else "dict"
        if kind == "dict" and all(isinstance(name, str) and name != "$" for name in children):
            return children
        return {
            "$": kind,
            "value": [[encode_child("", name), item] for name, item in children.items()],
        }
    if value is None or isinstance(value, int | float | str):
        return value
    raise TypeError(f"cannot save {key} of type {type(value).__name__} without pickle")


def _decode_value(value: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, list):
        return [_decode_value(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    if "$" not in value:
        return {name: _decode_value(item, tensors) for name, item in value.items()}
    kind, inner = value["$"], _decode_value(value["value"], tensors)
    if kind in _MAPPING_TYPES:
        return _MAPPING_TYPES[kind](dict(inner))
    if kind == "tensor":
        return tensors[inner]
    return float(inner) if kind == "float" else tuple(inner)
