"""A cache for runners that hold constants, which must not outlive their model."""

import collections
import weakref
from collections.abc import Callable, Hashable
from typing import Any

from ..dispatch import cached_runners

CAPACITY = 256


class OwnedRunners:
    """Owns its runners. It looks them up through `cached_runners`, which autotuning clears."""

    def __init__(self) -> None:
        self._token = object()
        self._runners: collections.deque[Callable[..., Any]] = collections.deque(maxlen=CAPACITY)

    def get_runner(self, key: Hashable) -> Any:
        reference = cached_runners.get((self._token, key))
        return reference and reference()

    def add_runner(self, key: Hashable, runner: Callable[..., Any]) -> None:
        self._runners.append(runner)
        cached_runners.add((self._token, key), weakref.ref(runner))
