"""cuDNN's fused convolutions as autotuning candidates, with CPU mocks of torch's two operators."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

from fastcnn import backends, dispatch
from fastcnn.backends.torch import cudnn_fusion
from fastcnn.problems import BackwardConfig, ConvBnInferenceProblem
from fastcnn.timing import Timing
from tests.support import cases
from tests.support.plans import list_called_files

CONV = cases.make_conv(2, 32, 8, 32, 3, "relu")


class MockCudnn:
    def __init__(self, monkeypatch, elapsed):
        self.relu, self._elapsed = torch.relu, elapsed
        monkeypatch.setattr(torch, "cudnn_convolution_relu", self.run_conv_relu)
        monkeypatch.setattr(torch, "cudnn_convolution_add_relu", self.run_conv_add_relu)

    def run_conv_relu(self, x, weight, bias, *geometry):
        return self.run_conv_add_relu(x, weight, 0, 1, bias, *geometry)

    def run_conv_add_relu(self, x, weight, residual, alpha, bias, *geometry):
        self._elapsed.append(Timing(20, 1))
        return self.relu(F.conv2d(x, weight, bias, *geometry) + alpha * residual)


@pytest.fixture
def cudnn(fake, monkeypatch):
    fake.add_kernel("cuda/a", 50)
    return MockCudnn(monkeypatch, fake._elapsed)


def make_conv_bn(**fields):
    return ConvBnInferenceProblem(
        **vars(CONV) | {"epilogue": "none", "activation": "relu"} | fields
    )


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("absent", ["has_bias", "has_scale", "has_shift", "has_residual"])
def test_a_folded_norm_matches_the_separate_operators(cudnn, absent, channels_last):
    fields = {"has_residual": True, absent: False, "eps": 0.1, "training": False}
    problem = make_conv_bn(**fields, **dict.fromkeys(cases.CHANNELS_LAST, channels_last))
    operands = [spec and spec.empty().uniform_(-1, 1) for spec in problem.operands]
    operands[4].abs_()
    (kernel,), (reference,) = (
        cudnn_fusion.list_fused_kernels(problem),
        backends.list_kernels("torch", problem),
    )
    actual, expected = kernel.run(*operands), reference.run(*operands)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, check_stride=True)


@pytest.mark.parametrize("problem", [CONV, make_conv_bn(has_residual=True)], ids=["conv", "norm"])
def test_only_autotuning_selects_it_and_only_for_a_validated_size(cudnn, monkeypatch, problem):
    assert dispatch.make_plan(problem).forward.name != cudnn_fusion.KERNEL_NAME
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    assert dispatch.make_plan(problem).forward.name == cudnn_fusion.KERNEL_NAME
    cudnn.relu = torch.abs
    other_size = dataclasses.replace(problem, input_size=(9, 9))
    assert dispatch.make_plan(other_size).forward.name != cudnn_fusion.KERNEL_NAME
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    assert dispatch.make_plan(problem).forward.name != cudnn_fusion.KERNEL_NAME


def raise_engine_error(_):
    raise RuntimeError("GET was unable to find an engine to execute this computation")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("relu", [lambda z: z.fmax(torch.zeros(())), raise_engine_error])
def test_an_engine_that_loses_nan_or_fails_is_not_selected(cudnn, eager_tuning, relu):
    cudnn.relu = relu
    assert dispatch.make_plan(CONV).forward.name == "cuda/a"


@pytest.mark.parametrize("epilogue", ["none", "relu"])
def test_an_unfused_cudnn_step_takes_two_python_frames(epilogue):
    """On the meta device, which like a GPU needs no workaround for oneDNN."""
    problem = dataclasses.replace(CONV, epilogue=epilogue, device=torch.device("meta"))
    x, weight, bias, y = (spec.empty() for spec in (*problem.operands, problem.output))
    (forward,) = backends.list_kernels("torch", problem)
    (backward,) = backends.list_kernels(
        "torch", problem, BackwardConfig((True,) * 3, problem.output)
    )
    mask = y if epilogue == "relu" else None
    for call in lambda: forward.run(x, weight, bias), lambda: backward.run(y, x, weight, mask):
        assert sum("backends" in file.parts for file in list_called_files(call)) == 2
