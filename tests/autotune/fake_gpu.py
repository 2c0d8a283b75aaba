"""A fake GPU: CPU tensors, mock kernels, and a clock that adds up their declared timings."""

import collections

import torch

import fastcnn.nn.functional as F
from fastcnn import backends, timing
from fastcnn.backends import Kernel, gpu
from fastcnn.dispatch import cached_runners
from fastcnn.timing import Timing


class FakeGpu:
    def __init__(self, monkeypatch):
        self.mock_kernels = {}
        self.torch_time, self.stock_time = Timing(100, 10), Timing(1000, 1000)
        self.name, self.capturing = "first GPU", False
        self.counts = collections.Counter()  # Of compilations, timings and synchronizations.
        self.runs = []
        self._elapsed, self._compiled = [], set()
        self._real_kernels = backends.list_kernels
        monkeypatch.setattr(backends, "list_kernels", self._list_kernels)
        monkeypatch.setattr(backends, "has_gpu_backend", lambda *_: True)
        monkeypatch.setattr(backends, "is_supported", self._is_supported)
        monkeypatch.setattr(timing, "time_gpu_call", self._time_gpu_call)
        monkeypatch.setattr(
            gpu, "get_properties", lambda _: gpu.DeviceProperties(self.name, (9, 0), 132, 0)
        )
        monkeypatch.setattr(gpu, "is_capturing", lambda: self.capturing)
        monkeypatch.setattr(torch.cuda, "device", lambda _: torch.device("cpu"))
        monkeypatch.setattr(
            torch.cuda, "synchronize", lambda: self.counts.update(["synchronizations"])
        )

    @property
    def capturing(self):
        return self._is_capturing

    @capturing.setter
    def capturing(self, is_capturing):
        self._is_capturing = is_capturing
        cached_runners.clear()  # Only the key of a call on a CUDA tensor holds this state.

    def add_kernel(self, name, device, host=1, corrupt=None):
        """`device` is microseconds, or a function of the BackwardConfig (None for forward)."""
        self.mock_kernels[name] = (device if callable(device) else lambda _: device, host, corrupt)

    def _is_supported(self, backend, device, dtype):
        return backend == "torch" or any(name.startswith(backend) for name in self.mock_kernels)

    def _make_kernel(self, problem, config, name, declared, corrupt=None):
        (real,) = self._real_kernels("torch", problem, config)
        specialization = name, getattr(problem, "input_size", None), config and config.output_mask

        def run(*arguments):
            if name.startswith("triton/") and specialization not in self._compiled:
                assert not self.capturing
                self._compiled.add(specialization)
                self.counts["compilations"] += 1
            self.runs.append(name)
            self._elapsed.append(declared)
            results = real.run(*arguments)
            return corrupt(results) if corrupt else results

        return Kernel(name, run, exact=name != real.name)

    def _list_kernels(self, backend, problem, config=None):
        if backend == "torch":
            return [self._make_kernel(problem, config, "torch/aten", self.torch_time)]
        return [
            self._make_kernel(problem, config, name, Timing(device(config), host), corrupt)
            for name, (device, host, corrupt) in self.mock_kernels.items()
            if name.startswith(backend)
        ]

    def _time_gpu_call(self, call):
        assert not self.capturing
        self.counts["timings"] += 1
        call()
        self._elapsed.clear()
        call()
        if not self._elapsed:
            return self.stock_time
        return Timing(*map(sum, zip(*self._elapsed, strict=True)))


def run_block(fake, batch=2, size=6, wrap=lambda block, *tensors: block(*tensors), repeats=2):
    """Runs a conv block, checks it against torch, and returns the kernels of the last run."""
    generator = torch.Generator().manual_seed(batch)
    shapes = (batch, 2, size, size), (3, 2, 3, 3), (3,)
    tensors = [torch.randn(shape, generator=generator, requires_grad=True) for shape in shapes]
    expected = torch.nn.functional.max_pool2d(torch.conv2d(*tensors).relu(), 2)
    for _ in range(repeats):
        fake.runs.clear()
        actual = wrap(F.conv2d_relu_pool, *tensors)
        gradients = torch.autograd.grad(actual.sum(), tensors)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected.sum(), tensors))
    return list(fake.runs)


def add_one(results):
    results[0].view(-1)[-1] += 1
    return results


def raise_error(_):
    raise RuntimeError("out of resources")
