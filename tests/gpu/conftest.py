"""Settings for the tests that only a GPU can run."""

import pytest
import torch

import fastcnn
from tests.support.kernel_harness import use_gpu_flags


@pytest.fixture(autouse=True)
def full_precision():
    with use_gpu_flags(tf32=False):
        yield
    torch.cuda.synchronize()  # A fault belongs to the test that launched it.


@pytest.fixture(params=["cuda", "triton"])
def backend(request):
    with fastcnn.use_backend(request.param):
        yield request.param
