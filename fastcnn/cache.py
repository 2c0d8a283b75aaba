"""The location of downloaded datasets and autotuning results."""

import os
from pathlib import Path


def get_directory() -> Path:
    """Returns `FASTCNN_CACHE_DIR`, or a directory in the user's cache. It may not exist yet."""
    if configured_path := os.environ.get("FASTCNN_CACHE_DIR"):
        return Path(configured_path)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "fastcnn")
