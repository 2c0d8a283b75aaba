"""Autotuning results on disk: one small file each, so that concurrent processes need no lock."""

import contextlib
import hashlib
import json
import os
import tempfile
from pathlib import Path

import torch

from .. import cache
from ..backends import gpu
from ..version import __version__

_results: dict[str, str] = {}


def make_key(device: torch.device, *details: object) -> str:
    """A key that devices of one model share, for these versions of fastcnn and torch."""
    return repr((__version__, str(torch.__version__), gpu.get_properties(device).name, *details))


def get_path(key: str) -> Path:
    return (
        cache.get_directory() / "choices" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"
    )


def load_result(key: str) -> str | None:
    """The stored result, or None if there is none or its file is corrupt."""
    if key not in _results:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            record = json.loads(get_path(key).read_bytes())
            if record["key"] == key and isinstance(record["result"], str):
                _results[key] = record["result"]
    return _results.get(key)


def store_in_memory(key: str, result: str) -> None:
    _results[key] = result


def store_result(key: str, result: str, timings: dict[str, str] | None = None) -> None:
    """Store a result, with its timings for people to read. A failed write is ignored."""
    store_in_memory(key, result)
    path = get_path(key)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as directory:
            temporary = Path(directory, path.name)
            record = {"key": key, "result": result, "timings": timings or {}}
            temporary.write_text(json.dumps(record, indent=1))
            os.replace(temporary, path)


def clear_memory() -> None:
    _results.clear()
