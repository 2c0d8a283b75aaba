"""The device fixtures of the op tests."""

import pytest
import torch

import fastcnn
from tests.support.kernel_harness import use_gpu_flags

GPU = pytest.mark.gpu


def force_backend(backend):
    with fastcnn.use_backend(backend), use_gpu_flags(tf32=False):
        yield torch.device("cpu" if backend == "cpu" else "cuda")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=GPU)])
def device(request):
    """A device with a backend forced, so that a call runs our kernels or fails.

    Triton is left out, as it would compile for every shape.
    """
    yield from force_backend(request.param)


@pytest.fixture(params=["cpu", *(pytest.param(name, marks=GPU) for name in ("cuda", "triton"))])
def device_per_backend(request):
    """As `device`, with Triton: for the few shapes that tests share."""
    yield from force_backend(request.param)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=GPU)])
def unforced_device(request):
    """A device with no backend forced: for calls that may be left to torch."""
    with use_gpu_flags(tf32=False):
        yield torch.device(request.param)
