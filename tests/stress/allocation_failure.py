"""Makes the sanitized module's allocations fail, on whichever thread makes them."""

import contextlib
import ctypes

from fastcnn.backends import cpu
from tests.stress.launches import wrap_launches


@contextlib.contextmanager
def fail_each_allocation():
    """Each launch fails at its first allocation, then at its second, and so on until it completes.

    So the caller checks a result that follows failed calls. Yields a list of those failures.
    """
    library, failures = ctypes.CDLL(cpu.load_extension().__file__), []
    countdown = ctypes.c_long.in_dll(library, "allocations_until_failure")

    def retry_launch(launch):
        granted = 0
        while True:
            countdown.value = granted
            try:
                launch()
                assert countdown.value >= 0, "a failed allocation raised nothing"
                return
            except MemoryError as error:
                failures.append(error.with_traceback(None))
            finally:
                countdown.value = -1
            granted += 1 + granted // 16  # Many threads make hundreds of identical allocations.

    with wrap_launches(retry_launch):
        yield failures
