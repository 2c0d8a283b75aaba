"""Invalidated captures and cuBLAS workspaces, against a model of torch's bookkeeping."""

import contextlib
import gc
import itertools
from unittest import mock

import pytest
import torch

from fastcnn import torch_private
from fastcnn.runtime.replay import capture


class MockTorch:
    """In torch 2.11, `capture_end` checks for an error before it cleans up. In 2.16, after."""

    def __init__(self, monkeypatch, cleans_up_first):
        self.recording_pools, self.released_pools = set(), []
        self.is_generator_capturing = self.is_invalidated = False
        state = self

        class Graph:
            def capture_begin(self, pool="private", capture_error_mode="global"):
                assert capture_error_mode == "thread_local"
                self.pool, state.is_invalidated = pool, False
                state.recording_pools.add(pool)
                state.is_generator_capturing = True

            def capture_end(self):
                if cleans_up_first or not state.is_invalidated:
                    state.recording_pools.remove(self.pool)
                    state.is_generator_capturing = False
                if state.is_invalidated:
                    raise RuntimeError("operation failed due to a previous error during capture")

        monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
        monkeypatch.setattr(torch.cuda, "graph_pool_handle", itertools.count().__next__)
        for name in "Stream", "current_stream", "current_device":
            monkeypatch.setattr(torch.cuda, name, mock.Mock())
        for name in "device", "stream":
            monkeypatch.setattr(torch.cuda, name, contextlib.nullcontext)
        monkeypatch.setattr(torch_private, "end_allocate_to_pool", self.end_allocate_to_pool)
        monkeypatch.setattr(torch_private, "release_pool", self.release_pool)
        monkeypatch.setattr(capture, "_failed_graphs", [])

    def end_allocate_to_pool(self, _, pool):
        if pool not in self.recording_pools:
            raise RuntimeError("endAllocatePool: not currently recording to mempool_id")
        self.recording_pools.remove(pool)

    def release_pool(self, _, pool):
        self.released_pools.append(pool)

    def synchronize(self):
        self.is_invalidated = True
        raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize("cleans_up_first", [False, True], ids=["torch 2.11", "torch 2.16"])
def test_the_generator_and_the_allocator_leave_capture_mode(monkeypatch, cleans_up_first):
    state = MockTorch(monkeypatch, cleans_up_first)
    with pytest.raises(RuntimeError, match="previous error"):
        capture.CudaGraphCapture(torch.device("cpu")).capture(state.synchronize)
    assert not (state.is_generator_capturing or state.recording_pools) and gc.isenabled()
    assert state.released_pools == ([] if cleans_up_first else [0])


def test_all_graphs_use_a_blas_workspace_in_the_reserved_pool(monkeypatch):
    MockTorch(monkeypatch, cleans_up_first=True)
    workspace_pools = []  # Empty while the stream has no workspace.

    class Graph:
        replay = None

        def capture_begin(self, pool, capture_error_mode):
            workspace_pools[:] = workspace_pools or [pool]

        def capture_end(self):
            pass

        def pool(self):
            return 0

        def __del__(self):
            workspace_pools.clear()  # As `CUDAGraph::reset`.

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    graph_capture = capture.CudaGraphCapture(torch.device("cpu"))
    for _ in range(3):
        graph_capture.reserve_blas_workspace()
        assert graph_capture.capture(workspace_pools.copy)[1] == [0]
