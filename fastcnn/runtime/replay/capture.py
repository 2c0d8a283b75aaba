"""Captures calls in CUDA graphs. Execution plans and `fit`'s training step share this module."""

import contextlib
import gc
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from ... import torch_private
from ...problems import TensorSpec

# After a failed capture, torch 2.11's pinned-memory allocator still holds a pointer to the graph.
_failed_graphs: list[object] = []


@contextlib.contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class CudaGraphCapture:
    """The CUDA calls that capture needs. Tests replace this class with a CPU mock."""

    @staticmethod
    def supports_device(device: torch.device) -> bool:
        return device.type == "cuda"

    def __init__(self, device: torch.device) -> None:
        self.device, self._stream = device, torch.cuda.Stream(device)
        self._blas_graphs: list[torch.cuda.CUDAGraph] = []  # The first keeps their pool alive.

    @contextlib.contextmanager
    def use_side_stream(self) -> Iterator[None]:
        """Switches to the capture stream, in order with the current stream's work."""
        current = torch.cuda.current_stream(self.device)
        self._stream.wait_stream(current)
        try:
            with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
                yield
        finally:
            current.wait_stream(self._stream)

    def capture[Result](self, call: Callable[[], Result]) -> tuple[Callable[[], None], Result]:
        """Returns the replay function, and the static tensors that each replay overwrites."""
        graph, result = self._capture_graph(call, torch.cuda.graph_pool_handle())
        return graph.replay, result

    def _capture_graph(self, call: Callable[[], Any], pool: Any) -> tuple[Any, Any]:
        """`torch.cuda.graph` would synchronize the device and empty the allocator's cache."""
        graph = torch.cuda.CUDAGraph()
        # Garbage-collecting an older graph would invalidate the capture.
        with self.use_side_stream(), _disable_garbage_collection():
            # With thread_local, other threads may pin memory and query events, as those of
            # DataLoader and NCCL do.
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                return graph, call()
            finally:
                self._end_capture(graph, pool)

    def _end_capture(self, graph: torch.cuda.CUDAGraph, pool: Any) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # If CUDA has invalidated the capture, torch 2.11 raises before any cleanup. Its
            # allocator then frees no cached memory, and its generator rejects every eager call.
            _failed_graphs.append(graph)
            with contextlib.suppress(RuntimeError):  # Later versions have ended it already.
                torch_private.end_allocate_to_pool(torch.cuda.current_device(), pool)
                torch_private.release_pool(torch.cuda.current_device(), pool)
            # Only a capture that succeeds takes the generator out of capture mode.
            scratch, recovery = torch.empty(1, device=self.device), torch.cuda.CUDAGraph()
            recovery.capture_begin(capture_error_mode="thread_local")
            scratch.zero_()
            recovery.capture_end()
            raise

    def reserve_blas_workspace(self) -> None:
        """Allocates this thread's cuBLAS workspace in a memory pool that is never released.

        All graphs captured on the stream share its address, and `torch.compile` frees every
        workspace before it captures a graph of its own. Destroying any graph frees the workspaces
        of its capture stream too, so this one must outlive the next capture.
        """
        matrix = torch.zeros(16, 16, device=self.device)

        def multiply() -> None:
            torch.addmm(matrix[0], matrix.mm(matrix), matrix)  # cuBLAS, then cuBLASLt.

        multiply()  # A handle cannot be created during a capture.
        del self._blas_graphs[1:]
        pool = self._blas_graphs[0].pool() if self._blas_graphs else torch.cuda.graph_pool_handle()
        self._blas_graphs.append(self._capture_graph(multiply, pool)[0])

    def get_rng_state(self) -> Tensor:
        return torch.cuda.get_rng_state(self.device)

    def set_rng_state(self, state: Tensor) -> None:
        torch.cuda.set_rng_state(state, self.device)


def count_addressed_elements(spec: TensorSpec) -> int:
    """Returns the number of elements from the first that `spec` addresses to the last."""
    pairs = zip(spec.shape, spec.strides, strict=True)
    return 1 + sum((size - 1) * stride for size, stride in pairs) if spec.numel else 0


def view_memory(tensor: Tensor) -> Tensor:
    """Returns the memory that the tensor addresses as a vector, with its own version counter."""
    return tensor.data.as_strided((count_addressed_elements(TensorSpec.from_tensor(tensor)),), (1,))


@contextlib.contextmanager
def preserve_state(graph_capture: CudaGraphCapture, tensors: Iterable[Tensor]) -> Iterator[None]:
    """Undoes the block's updates of the tensors, in place, and of the device's generator."""
    saved = [(memory, memory.clone()) for memory in map(view_memory, tensors)]
    rng_state = graph_capture.get_rng_state()
    try:
        yield
    finally:
        for memory, values in saved:
            memory.copy_(values)
        graph_capture.set_rng_state(rng_state)
