"""Controls the threshold below which a standalone CPU op runs on stock torch."""

import contextlib
from unittest import mock

from fastcnn.dispatch import cached_runners
from fastcnn.runtime import dispatcher

_SHIPPED_NANOSECONDS = dispatcher.LAUNCH_NANOSECONDS


@contextlib.contextmanager
def use_launch_threshold(is_enabled):
    """With `is_enabled=False`, tensors of any size reach the kernels."""
    nanoseconds = _SHIPPED_NANOSECONDS if is_enabled else 0
    with mock.patch.object(dispatcher, "LAUNCH_NANOSECONDS", nanoseconds):
        cached_runners.clear()
        try:
            yield
        finally:
            cached_runners.clear()
