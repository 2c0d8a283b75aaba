"""Owns the graphs of all plans, and bounds their memory.

Destroying a graph invalidates any capture under way. So a graph is never freed by reference
counting, but only here: before a capture, and in `empty_cache`.
"""

import contextlib
import functools
import itertools
import warnings
import weakref
from collections.abc import Hashable, Iterator

import torch
from torch import Tensor

from ... import executor, torch_private
from ...backends import gpu
from . import capture, threads
from .captured_program import CapacityError, CaptureDeferredError, CapturedProgram

# Graphs hold at most this fraction of a device's memory, and each takes at most this of the free.
_MAX_TOTAL_FRACTION, _MAX_FREE_FRACTION = 1 / 16, 1 / 4
_MAX_ENTRY_COUNT = 128  # Per device.
# The calls with one set of addresses that precede a capture: at first, and after many deferrals.
MIN_CALL_COUNT, _MAX_CALL_COUNT = 16, 4096

# Orders the uses of all graphs.
get_timestamp = itertools.count().__next__


class Backoff:
    """The number of calls that a plan runs in the launch loop before it attempts a capture."""

    def __init__(self) -> None:
        self.call_count, self.is_disabled = MIN_CALL_COUNT, False
        self.has_exceeded_capacity = False  # Its estimate of a graph's size was too low.

    def defer(self) -> None:
        self.call_count = min(2 * self.call_count, _MAX_CALL_COUNT)

    @contextlib.contextmanager
    def handle_failure(self) -> Iterator[None]:
        """Suppresses the error of a capture."""
        try:
            yield
        except (CaptureDeferredError, torch.OutOfMemoryError) as error:
            self.has_exceeded_capacity |= isinstance(error, CapacityError)
            self.defer()
        except Exception as error:
            self.is_disabled = True
            warnings.warn(f"fastcnn dropped the CUDA graph of a plan: {error}", stacklevel=1)


class CacheEntry:
    """A forward graph and its backward graphs. They share static tensors, so one call at a time
    holds a lease on them. A lease is an alias of a one-byte tensor, which autograd saves and
    releases with the other saved tensors."""

    def __init__(self, device: torch.device, owner: object, backoff: Backoff) -> None:
        self.device, self.backoff, self.get_owner = device, backoff, weakref.ref(owner)
        self.programs: dict[Hashable, CapturedProgram] = {}
        self.last_use, self.is_retired = get_timestamp(), False
        with torch.inference_mode(False):
            marker = torch.empty(1, dtype=torch.uint8, device="cpu")
        self.make_lease = marker.detach
        self._count_references = torch_private.bind_storage_use_count(marker)
        self._idle_count = self._count_references()

    def acquire(self, allow_retired: bool = False) -> Tensor | None:
        """Returns a lease unless one exists. Of two threads that race, at most one gets it."""
        lease = self.make_lease()
        is_exclusive = self._count_references() == self._idle_count + 1
        return lease if is_exclusive and (allow_retired or not self.is_retired) else None

    @property
    def nbytes(self) -> int:
        return sum(program.nbytes for program in list(self.programs.values()))


_entries: list[CacheEntry] = []


def add_entry(entry: CacheEntry) -> None:
    _entries.append(entry)


def _evict_if_idle(entry: CacheEntry) -> bool:
    lease = entry.acquire(allow_retired=True)
    if lease is None or entry not in _entries:
        return False
    entry.is_retired = True
    entry.programs.clear()
    _entries.remove(entry)
    return True


def _get_available_bytes(device: torch.device) -> int:
    free_bytes, total_bytes = gpu.get_memory_info(device)
    held_bytes = sum(entry.nbytes for entry in list(_entries) if entry.device == device)
    return int(min(total_bytes * _MAX_TOTAL_FRACTION - held_bytes, free_bytes * _MAX_FREE_FRACTION))


@functools.cache
def _get_graph_capture(device: torch.device, stream_handle: int) -> capture.CudaGraphCapture:
    """Graphs that replay on different streams must not share a capture stream's workspaces."""
    return capture.CudaGraphCapture(device)


def prepare_capture(device: torch.device) -> tuple[capture.CudaGraphCapture, int]:
    """Returns the capturer for the current stream, and the bytes that a new graph may hold."""
    check_capture_is_safe(device)
    stream_handle = gpu.get_stream_handle(device.index or 0)
    return _get_graph_capture(device, stream_handle), _get_available_bytes(device)


def check_capture_is_safe(device: torch.device) -> None:
    if not (gpu.allows_automatic_capture(device) and threads.is_only_torch_thread()):
        raise CaptureDeferredError("a capture could disturb other work")


def reserve_capacity(
    device: torch.device, byte_count: int, min_last_use: int, evicts_all_stale: bool
) -> None:
    """Evicts the entries that no call can reach, then stale ones until `byte_count` more fit.

    A stale entry was last used before the timestamp `min_last_use`.
    """

    def list_entries() -> list[CacheEntry]:
        return sorted((e for e in list(_entries) if e.device == device), key=lambda e: e.last_use)

    def has_capacity() -> bool:
        return len(list_entries()) < _MAX_ENTRY_COUNT and byte_count <= _get_available_bytes(device)

    unreachable = [e for e in list_entries() if e.is_retired or e.get_owner() is None]
    if sum(map(_evict_if_idle, unreachable)):
        gpu.empty_cache()
    if byte_count <= gpu.get_memory_info(device)[1] * _MAX_TOTAL_FRACTION:
        for entry in list_entries():
            if entry.last_use >= min_last_use or (has_capacity() and not evicts_all_stale):
                break
            if _evict_if_idle(entry):
                entry.backoff.defer()  # Bounds the recaptures of plans that evict each other.
                gpu.empty_cache()
    if not has_capacity():
        raise CaptureDeferredError(f"there is no capacity for a graph of {byte_count} bytes")


def empty_cache() -> None:
    """Free the memory that fastcnn keeps between calls: the CPU kernels' tensors (at most 1 GiB),
    and the CUDA graphs that no pending backward pass needs."""
    executor.empty_cache()
    if sum(map(_evict_if_idle, list(_entries))):
        gpu.empty_cache()
