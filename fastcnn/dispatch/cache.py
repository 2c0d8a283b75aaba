"""The bounded caches of plans."""

import threading
from typing import Any

from ..locks import hold_during_fork

CAPACITY = 1024


class _Cache(dict[Any, Any]):
    """Evicts its oldest entry when full. Reads are a plain dict's, for speed."""

    _lock = threading.Lock()
    hold_during_fork(_lock)

    def add(self, key: object, entry: object) -> None:
        with self._lock:
            if len(self) >= CAPACITY:
                del self[next(iter(self))]
            self[key] = entry

    def clear(self) -> None:
        with self._lock:
            super().clear()


cached_plans = _Cache()  # By problem.
cached_runners = _Cache()  # By the signature of a call of an op or a graph.
