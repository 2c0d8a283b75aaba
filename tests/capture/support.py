"""Small models with their own `forward`, and the comparison with an unaccelerated copy."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import fastcnn
from fastcnn import dispatch
from tests.support.model_pairs import assert_close, list_planned_problems

ATEN_NODES = "Convolution", "NativeBatchNorm", "MaxPool2D", "AvgPool2D"


class LambdaModule(nn.Module):
    """`function(self, x)` as a `forward`, over the layers given."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, x):
        return self.function(self, x)


class SmallCnn(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.conv = nn.Conv2d(3, width, 3)
        self.head = nn.Linear(width, 2)

    def forward(self, x):
        return self.head(F.max_pool2d(F.relu(self.conv(x)), 2).mean((2, 3)))


def make_images(*shape):
    return torch.randn(shape or (2, 3, 8, 8), generator=torch.Generator().manual_seed(1))


def make_model_pair(model):
    return copy.deepcopy(model), fastcnn.accelerate(model)


def run_step(model, x):
    """The outputs, and the gradients of the input and of the parameters."""
    x = x.detach().requires_grad_()
    output = model(x)
    outputs = output if isinstance(output, tuple) else (output,)
    loss = sum((y * make_images(*y.shape, 1).squeeze(-1)).sum() for y in outputs)
    leaves = [x, *(p for p in model.parameters() if p.requires_grad)]
    return outputs, torch.autograd.grad(loss, leaves, materialize_grads=True)


def get_fallback_ops(outputs):
    """The convolutions, norms and pools in the outputs' autograd graph that ATen computed."""
    pending = [y.grad_fn for y in outputs if y.grad_fn is not None]
    nodes = set(pending)
    while pending:
        inputs = {node for node, _ in pending.pop().next_functions if node is not None} - nodes
        nodes |= inputs
        pending += inputs
    return sorted(name for node in nodes for name in ATEN_NODES if node.name().startswith(name))


def assert_same_step(reference, optimized, x=None, fallback_ops=()):
    """Compares a step of each: values, strides, gradients and buffers.

    fastcnn's kernels must have run. ATen may run only `fallback_ops`, or anything if that is None.
    """
    x = make_images() if x is None else x
    expected, expected_gradients = run_step(reference, x)
    dispatch.clear()
    actual, gradients = run_step(optimized, x)
    if fallback_ops is not None:
        assert get_fallback_ops(actual) == sorted(fallback_ops)
        assert any(plan.use_in_eager for plan in dispatch.plans())
    assert [y.stride() for y in actual] == [y.stride() for y in expected]
    pairs = (*actual, *gradients), (*expected, *expected_gradients)
    for actual_tensor, expected_tensor in zip(*pairs, strict=True):
        assert_close(actual_tensor, expected_tensor)
    for actual_tensor, expected_tensor in zip(
        optimized.buffers(), reference.buffers(), strict=True
    ):
        torch.testing.assert_close(actual_tensor, expected_tensor)


def has_run_fused_conv():
    """Whether SmallCnn's conv has run fused with its ReLU and pool since `dispatch.clear()`."""
    return any(
        problem.op_name == "conv" and problem.epilogue == "max"
        for problem in list_planned_problems()
    )


def list_fusion_groups(model, x=None):
    report = fastcnn.explain(model, make_images() if x is None else x)
    assert not report.uncaptured
    return [chain.steps for chain in report.chains]
