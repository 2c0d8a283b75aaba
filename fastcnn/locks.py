"""Locks that stay usable in a forked child process."""

import os
import threading


def hold_during_fork(lock: "threading.Lock | threading.RLock") -> None:
    """Makes `fork` wait for `lock`, so that the child never inherits it from another thread."""
    if hasattr(os, "register_at_fork"):  # Windows has no fork.
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )
