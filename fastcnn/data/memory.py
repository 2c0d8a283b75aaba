"""The machine's physical memory, which limits what is read into it."""

import os
import sys


def get_memory_limit() -> int:
    """Returns the size in bytes above which an allocation is refused without being attempted."""
    if not hasattr(os, "sysconf"):  # Windows does not overcommit: the allocation itself fails.
        return sys.maxsize
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def check_available_memory(byte_count: int, description: str) -> None:
    """Linux may overcommit memory, and kill the process when the pages are first written."""
    if byte_count > (limit := get_memory_limit()):
        raise ValueError(
            f"{description} needs {byte_count:,} bytes, and this machine has {limit:,}"
        )
