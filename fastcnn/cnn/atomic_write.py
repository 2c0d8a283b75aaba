"""Replaces a file atomically, and deletes the temporary files of killed writers."""

import contextlib
import os
import shutil
import tempfile
import time
from pathlib import Path

from filelock import FileLock

_DIRECTORY_PREFIX = ".fastcnn-"
_LOCK_NAME = "lock"
_PARTIAL_NAME = "partial"
_LOCK_GRACE_PERIOD_S = 60


def write_atomically(path: Path, data: bytes) -> None:
    """Writes `data` to `path`. A previous file stays intact until the new one is on disk."""
    with (
        tempfile.TemporaryDirectory(
            prefix=_DIRECTORY_PREFIX, dir=path.parent, ignore_cleanup_errors=True
        ) as directory,
        # The operating system releases the lock if this process is killed.
        FileLock(Path(directory, _LOCK_NAME)),
    ):
        partial_path = Path(directory, _PARTIAL_NAME)
        with partial_path.open("wb") as stream:
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
        partial_path.replace(path)


def remove_abandoned_writes(parent: Path) -> None:
    """Deletes the temporary directories in `parent` that no running writer has locked."""
    for directory in parent.glob(f"{_DIRECTORY_PREFIX}*"):
        # The directory may be locked (filelock.Timeout), already deleted, or another user's.
        with contextlib.suppress(OSError):
            if _may_be_abandoned(directory):
                with FileLock(directory / _LOCK_NAME, timeout=0):
                    pass
                shutil.rmtree(directory)


def _may_be_abandoned(directory: Path) -> bool:
    names = set(os.listdir(directory))
    if directory.is_symlink() or not names <= {_LOCK_NAME, _PARTIAL_NAME}:
        return False
    # A writer takes its lock after creating the directory, and before creating the partial file.
    return _PARTIAL_NAME in names or time.time() - directory.stat().st_mtime > _LOCK_GRACE_PERIOD_S
