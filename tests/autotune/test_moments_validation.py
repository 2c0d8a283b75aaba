"""A conv's first use also validates the statistics that it passes to a batch norm."""

import contextlib

import pytest
import torch

from fastcnn import backends
from fastcnn.autotune import validation
from fastcnn.backends import Kernel
from fastcnn.backends.cuda import moments
from fastcnn.executor import Routine
from tests.support.cases import make_conv


def make_conv_kernel(problem, error):
    def convolve(x, weight, bias, y, gathered):
        y.copy_(torch.conv2d(x, weight, bias))
        variance, mean = torch.var_mean(y, (0, 2, 3), correction=0)
        gathered[0] = torch.stack([mean, mean, variance, variance], 1) + torch.tensor(error)

    def emit(builder, *operands):
        y = moments.allocate_with_moments(problem, 1)
        builder.call(convolve, *operands, y, y.moments)
        return y, None

    return Kernel("cuda/direct-2", Routine(problem.device, emit))


def make_norm_kernel(problem):
    """As the CUDA kernel, it requests no moments for a problem that one block reduces."""

    def emit(builder, x, *_):
        if problem.reduction_size <= 1024:
            return None, None
        gathered = moments.request_moments(x)
        return None, builder.call(lambda t: t[0].t()[:3], gathered, result=problem.saved)

    return Kernel("cuda/resident", Routine(problem.device, emit))


@pytest.mark.parametrize("error", [(0, 0, 0, 0), (0.01, 0, 0, 0), (0, 0, 0.01, 0)])
def test_a_conv_with_wrong_moments_is_dropped(fake, monkeypatch, error):
    list_kernels = backends.list_kernels

    def list_mock_kernels(backend, problem, config=None):
        if backend != "cuda":
            return list_kernels(backend, problem, config)
        is_conv = problem.op_name == "conv"
        return [make_conv_kernel(problem, error) if is_conv else make_norm_kernel(problem)]

    monkeypatch.setattr(backends, "list_kernels", list_mock_kernels)
    problem = make_conv(2, 2, (6, 6), 4, 3, allow_inexact_zeros=True)
    (kernel,) = backends.list_kernels("cuda", problem)
    with pytest.warns(match="disagrees with torch") if any(error) else contextlib.nullcontext():
        assert validation.validate_kernel(problem, None, kernel) == (not any(error))
