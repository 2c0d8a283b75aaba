"""CUDA graphs on the CPU: a capture records ATen calls, and a replay repeats them on the same
memory. No Python code of the captured call runs again, and the capture itself has no effect."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fastcnn import torch_private
from fastcnn.backends import gpu
from fastcnn.runtime.replay import capture, graph_cache


def list_tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


class FakeGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.pool, self._overwritten = [], [], []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        operands = [tensor.untyped_storage() for tensor in list_tensors((args, kwargs))]
        if function._schema.is_mutable:
            self._overwritten += [(storage, storage.clone()) for storage in operands]
        result = function(*args, **kwargs)
        addresses = {storage.data_ptr() for storage in operands}
        is_new = [t.untyped_storage().data_ptr() not in addresses for t in list_tensors(result)]
        self.pool += [t.untyped_storage() for t, new in zip(list_tensors(result), is_new) if new]  # noqa: B905
        if (function._schema.is_mutable or any(is_new)) and "empty" not in function.__name__:
            # `.data` keeps the address if the tensor is later given other memory.
            fixed = tree_map_only(torch.Tensor, lambda t: t.data, (args, kwargs, result))
            self.calls.append((function, *fixed))
        return result

    def undo_effects(self):
        for storage, values in reversed(self._overwritten):
            storage.copy_(values)
        self._overwritten.clear()
        for storage in self.pool:
            storage.fill_(255)

    def replay(self):
        with torch.inference_mode(False), torch.no_grad(), torch_private.disable_autocast():
            for function, args, kwargs, static in self.calls:
                result = function(*args, **kwargs)
                if not function._schema.is_mutable:
                    pairs = zip(list_tensors(static), list_tensors(result), strict=True)
                    for destination, source in pairs:
                        destination.copy_(source)


class FakeGraphs:
    """Patches the device queries, and takes the place of `CudaGraphCapture`."""

    supports_device = staticmethod(lambda device: True)
    get_rng_state = staticmethod(torch.get_rng_state)
    set_rng_state = staticmethod(torch.set_rng_state)
    reserve_blas_workspace = staticmethod(lambda: None)

    def __init__(self, monkeypatch):
        self.graphs = weakref.WeakSet()
        self.device, self.stream_handle, self.total_bytes = torch.device("cpu"), 0, 1 << 34
        self.capture_count = 0
        self.inject_fault = lambda graph: None
        monkeypatch.setattr(capture, "CudaGraphCapture", self)
        monkeypatch.setattr(graph_cache, "_get_graph_capture", lambda *_: self)
        monkeypatch.setattr(torch_private, "get_current_raw_stream", lambda _: self.stream_handle)
        monkeypatch.setattr(gpu, "allows_automatic_capture", lambda _: True)
        monkeypatch.setattr(gpu, "get_memory_info", lambda _: (self.total_bytes, self.total_bytes))
        monkeypatch.setattr(gpu, "get_reserved_bytes", lambda _: self.count_bytes())

    def count_bytes(self):
        return sum(storage.nbytes() for graph in self.graphs for storage in graph.pool)

    def capture(self, call):
        self.capture_count += 1
        graph, rng_state = FakeGraph(), torch.get_rng_state()
        try:
            with graph:
                result = call()
        finally:
            graph.undo_effects()
            torch.set_rng_state(rng_state)
        self.inject_fault(graph)
        self.graphs.add(graph)
        return graph.replay, result
