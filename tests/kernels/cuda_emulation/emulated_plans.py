"""Whole networks as one execution plan of native CUDA kernels. Requires the emulator."""

import contextlib
import copy
import functools

import pytest
import torch
from torch import nn

import fastcnn
from fastcnn import backends, dispatch, networks
from fastcnn.autotune import tuner
from fastcnn.backends.cuda import launch, moments
from fastcnn.executor import ProgramBuilder, assembler
from fastcnn.executor.instructions import NO_SLOT
from fastcnn.problems import BackwardConfig
from tests.ops import test_dropout
from tests.support import cases
from tests.support.plans import list_called_files


class ResidualNet(nn.Module):
    def __init__(self, channel_count=8):
        super().__init__()

        def make_block(in_channels, groups=1):
            conv = nn.Conv2d(in_channels, channel_count, 3, padding=1, groups=groups, bias=False)
            return nn.Sequential(conv, nn.BatchNorm2d(channel_count))

        self.stem = make_block(3)
        self.depthwise = make_block(channel_count, groups=channel_count)
        self.dense = make_block(channel_count)
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.head = nn.Linear(channel_count, 5)

    def forward(self, x):
        x = self.stem(x).relu()
        x = (self.dense(self.depthwise(x).relu()) + x).relu()
        return self.head(self.pool(x).flatten(1))


def make_lenet():
    reference, model = (networks.TUTORIAL["lenet"].build(layers) for layers in (nn, fastcnn.nn))
    model.load_state_dict(reference.state_dict())
    return reference, model, torch.randn(3, 1, 28, 28)


def make_residual_net(channel_count=8):
    reference = ResidualNet(channel_count).to(memory_format=torch.channels_last)
    x = torch.randn(3, 3, 6, 7).contiguous(memory_format=torch.channels_last)
    return reference, fastcnn.accelerate(copy.deepcopy(reference)), x


@pytest.fixture(autouse=True)
def cuda_backend():
    torch.manual_seed(0)
    dispatch.clear()
    with fastcnn.use_backend("cuda"):
        yield


def list_kernel_names():
    return {name for plan in dispatch.plans() for name in plan.kernel_names}


def assert_one_plan_matches(reference, model, x):
    actual, expected = model(x), reference(x)
    assert type(actual.grad_fn).__name__ == "ExecutionPlanFunctionBackward"
    inputs = {type(node).__name__ for node, _ in actual.grad_fn.next_functions if node}
    assert inputs == {"AccumulateGrad"}
    grad = torch.randn_like(expected)
    torch.testing.assert_close(
        (actual, torch.autograd.grad(actual, [x, *model.parameters()], grad)),
        (expected, torch.autograd.grad(expected, [x, *reference.parameters()], grad)),
    )
    torch.testing.assert_close(list(model.buffers()), list(reference.buffers()))
    assert all(name.startswith("cuda/") for name in list_kernel_names())


@pytest.mark.parametrize(
    ("make_models", "max_frame_counts"), [(make_lenet, (45, 15)), (make_residual_net, (60, 20))]
)
def test_network_is_one_plan_without_kernel_frames(make_models, max_frame_counts):
    reference, model, x = make_models()
    for _ in range(2):
        assert_one_plan_matches(reference, model, x.requires_grad_())
    assert ("cuda/depthwise" in list_kernel_names()) == (make_models is make_residual_net)

    training_files = list_called_files(lambda: model(x).sum().backward())
    with torch.no_grad():
        reference.load_state_dict(model.state_dict())
        torch.testing.assert_close(model.eval()(x), reference.eval()(x))
        inference_files = list_called_files(lambda: model(x))
    for files, max_frame_count in zip(
        (training_files, inference_files), max_frame_counts, strict=True
    ):
        assert not [file for file in files if "backends" in file.parts]
        assert len(files) <= max_frame_count


@pytest.mark.parametrize("is_one_program", [True, False])
def test_a_conv_gathers_moments_only_for_a_norm_in_its_program(monkeypatch, is_one_program):
    moments_operands, make_launch = [], assembler.make_launch

    def record_launch(operation, get_slot):
        result = make_launch(operation, get_slot)
        if isinstance(operation.arguments[-1], moments.MomentsBuffer):
            moments_operands.append(result.operands[-1][0] != NO_SLOT)
        return result

    monkeypatch.setattr(assembler, "make_launch", record_launch)
    reference, model = (
        layers.Sequential(layers.Conv2d(3, 8, 3), layers.BatchNorm2d(8), layers.ReLU())
        for layers in (nn, fastcnn.nn)
    )
    model.load_state_dict(reference.state_dict())
    x = torch.randn(4, 3, 15, 15).contiguous(memory_format=torch.channels_last)
    # Under saved-tensor hooks, each op is a program of its own.
    hooks = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, torch.Tensor.detach)
    with contextlib.nullcontext() if is_one_program else hooks:
        actual = model(x.requires_grad_())
    assert moments_operands == [is_one_program]
    results = (
        (y, torch.autograd.grad(y.square().sum(), x), list(net.buffers()))
        for y, net in ((actual, model), (reference(x), reference))
    )
    torch.testing.assert_close(*results)


def test_dropout_stays_in_the_plan():
    layers = fastcnn.nn
    model = layers.Sequential(layers.Linear(8, 16), layers.Dropout(), layers.Linear(16, 16))
    model.bfloat16()
    torch.nn.init.eye_(model[2].weight)
    torch.nn.init.zeros_(model[2].bias)
    y = model(torch.randn(5, 8, dtype=torch.bfloat16))
    assert {type(node).__name__ for node, _ in y.grad_fn.next_functions if node} == {
        "AccumulateGrad"
    }
    y.sum().backward()
    assert 20 < y.count_nonzero() < 60
    assert torch.equal(model[0].bias.grad, 2 * (y != 0).sum(0).bfloat16())
    assert "cuda/philox" in list_kernel_names()


@pytest.mark.parametrize(
    "check",
    [
        test_dropout.test_seed_determines_the_mask,
        test_dropout.test_double_backward_uses_the_same_mask,
        functools.partial(test_dropout.test_checkpointing_replays_the_mask, reentrant=False),
        functools.partial(test_dropout.test_checkpointing_replays_the_mask, reentrant=True),
        test_dropout.test_compiled_calls_draw_fresh_masks,
    ],
)
def test_dropout_keeps_the_invariants_of_the_cpu_kernel(check):
    check(torch.device("cpu"))
    assert list_kernel_names() == {"cuda/philox"}


def test_cudnn_callbacks_share_a_plan_with_native_kernels():
    reference, model, x = make_residual_net(channel_count=36)
    assert_one_plan_matches(reference, model, x.requires_grad_())
    assert {"cuda/cudnn", "cuda/depthwise"} <= list_kernel_names()


def test_saved_tensors_may_come_back_misaligned():
    def misalign(tensor):
        if 0 in tensor.stride() or tensor.dtype == torch.uint8:
            return tensor
        storage = tensor.new_empty(tensor.numel() + 1)
        return storage.as_strided(tensor.shape, tensor.stride(), 1).copy_(tensor)

    reference, model, x = make_residual_net()
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, misalign):
        actual = model(x.requires_grad_())
    gradients = (torch.autograd.grad(y.square().sum(), x) for y in (actual, reference(x)))
    torch.testing.assert_close(*gradients)


def test_transposed_conv_has_no_kernel_frames():
    reference, model = (layers.ConvTranspose2d(3, 2, 3, stride=2) for layers in (nn, fastcnn.nn))
    model.load_state_dict(reference.state_dict())
    x = torch.randn(2, 3, 4, 5, requires_grad=True)
    assert_one_plan_matches(reference, model, x)
    files = list_called_files(lambda: model(x).sum().backward())
    assert not [file for file in files if "backends" in file.parts]


def test_launch_rejects_a_wrong_operand_count():
    problem = cases.make_pool("max", 1, 1, (4, 4), 2)
    shape = backends.cuda.make_struct("PoolShape")
    builder = ProgramBuilder(problem.device)
    builder.launch(launch.make_native_kernel("pool_forward", problem, shape), None)
    with pytest.raises(ValueError, match="pool_forward: expected 3 operands, got 1"):
        builder.build(())([])


def test_paired_gradient_kernels_are_inlined():
    problem = cases.make_conv(2, 3, (6, 7), 4, 3, "relu")
    config = BackwardConfig((True, True, True), problem.output)
    paired = tuner._find_kernel(problem, config, "cuda/direct-2 + cuda/direct-6")
    specs = problem.output, problem.input, problem.weight, problem.output
    arguments = [spec.empty().normal_() for spec in specs]
    (reference,) = backends.list_kernels("torch", problem, config)
    torch.testing.assert_close(paired.run(*arguments), reference.run(*arguments))
    files = list_called_files(lambda: paired.run(*arguments))
    assert not [file for file in files if {"autotune", "backends"} & set(file.parts)]
