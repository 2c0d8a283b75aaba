"""Norms, gates, adds, upsampling and concatenation stay in the plan of the convs around them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models.convnext import CNBlock
from torchvision.ops import FrozenBatchNorm2d, SqueezeExcitation

import fastcnn
from fastcnn.runtime import execution_plan
from fastcnn.runtime.in_place_cat import find_pixel_strides
from tests.capture.support import LambdaModule, assert_same_step, make_images, make_model_pair
from tests.support.model_pairs import assert_close


def make_model(function, **layers):
    """`function` runs between two convs."""
    model = LambdaModule(
        lambda self, x: self.last(function(self, self.first(x))),
        first=nn.Conv2d(3, 16, 3, padding=1, bias=False),
        last=nn.Conv2d(16, 16, 3),
        **layers,
    )
    with torch.no_grad():
        for tensor in (*model.parameters(), *model.buffers()):
            if tensor.dim() in (1, 3):
                tensor.uniform_(0.5, 1.5)
    return model


def run_inner(self, x):
    return self.inner(x)


def gate_through_views(self, x):
    batch_size, channels, _, _ = x.size()
    gate = torch.sigmoid(self.inner(x.mean((2, 3))))
    return x * gate.view(batch_size, channels, 1, 1).expand_as(x)


def scale_in_place(self, x):
    x *= self.inner.weight.reshape(1, -1, 1, 1)
    x += self.inner.bias[:, None, None]
    return x * x.sigmoid()


# Each has a model, and the fusion groups between its two convs in training.
CASES = {
    "group_norm": (
        lambda: make_model(lambda self, x: F.silu(self.inner(x)), inner=nn.GroupNorm(4, 16)),
        ["group_norm + silu"],
    ),
    "instance_norm": (
        lambda: make_model(
            lambda self, x: F.relu(self.inner(x) + x), inner=nn.InstanceNorm2d(16, affine=True)
        ),
        ["instance_norm", "add + relu"],
    ),
    "squeeze_excite": (
        lambda: make_model(run_inner, inner=SqueezeExcitation(16, 8)),
        ["adaptive_avg_pool", "conv + relu", "conv", "sigmoid", "scale"],
    ),
    "gate_through_views": (
        lambda: make_model(gate_through_views, inner=nn.Linear(16, 16)),
        ["adaptive_avg_pool", "linear", "sigmoid", "scale"],
    ),
    "scale_in_place": (
        lambda: make_model(scale_in_place, inner=nn.BatchNorm1d(16)),
        ["scale + scale + silu"],
    ),
    "convnext": (
        lambda: make_model(run_inner, inner=CNBlock(16, 1.0, 0.0)),
        ["conv", "layer_norm", "conv", "gelu", "conv", "scale + add"],
    ),
    "add": (
        lambda: make_model(lambda self, x: (x + self.inner(x)) / 1.0, inner=nn.Conv2d(16, 16, 1)),
        ["conv", "add"],
    ),
    "nearest": (
        lambda: make_model(run_inner, inner=nn.Upsample(scale_factor=2)),
        ["upsample"],
    ),
    "bilinear": (
        lambda: make_model(lambda _, x: F.interpolate(x, (11, 13), mode="bilinear")),
        ["upsample"],
    ),
    "cat": (
        lambda: make_model(
            lambda self, x: torch.cat([y := self.inner(x), self.other(x), y], 1),
            inner=nn.Conv2d(16, 5, 1),
            other=nn.Conv2d(16, 6, 1),
        ),
        ["conv", "conv", "cat"],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_block_is_one_plan(name):
    build, steps = CASES[name]
    report = fastcnn.explain(build(), make_images(3, 3, 9, 10))
    assert [chain.steps for chain in report.chains] == ["conv", *steps, "conv"]
    assert len({chain.plan for chain in report.chains}) == 1
    assert not report.left and not report.uncaptured
    assert report.chains[0].layout == "channels-last"


@pytest.mark.parametrize("name", CASES)
def test_block_matches_stock(name):
    reference, optimized = make_model_pair(CASES[name][0]())
    images = make_images(3, 3, 9, 10)
    assert_same_step(reference, optimized, images)
    assert_same_step(reference, optimized, images.contiguous(memory_format=torch.channels_last))
    with torch.no_grad():
        torch.testing.assert_close(optimized(images), reference(images), atol=1e-5, rtol=1e-4)


def test_frozen_batch_norm_does_not_split_the_plan():
    model = make_model(lambda self, x: self.inner(x).relu_(), inner=FrozenBatchNorm2d(16))
    report = fastcnn.explain(model, make_images())
    assert [chain.steps for chain in report.chains] == ["conv", "scale + scale + relu", "conv"]
    assert len({chain.plan for chain in report.chains}) == 1
    assert_same_step(*make_model_pair(model))


def test_op_that_reads_running_statistics_stays_behind_their_update():
    def read_statistics(self, x):
        view = self.inner.running_mean.view(-1, 1, 1)
        return self.inner(x) - 2 * view

    assert_same_step(*make_model_pair(make_model(read_statistics, inner=nn.BatchNorm2d(16))))


def test_input_of_a_shift_may_be_overwritten():
    def overwrite_input(self, x):
        x += F.silu(x + self.inner.bias.view(-1, 1, 1))
        return x

    assert_same_step(*make_model_pair(make_model(overwrite_input, inner=nn.BatchNorm1d(16))))


@pytest.mark.parametrize("mode", ["training", "inference", "frozen"])
def test_convs_write_into_a_concatenation(mode, monkeypatch):
    def concatenate(self, x):
        branches = self.pointwise(x), self.wide(x).relu(), F.max_pool2d(x, 3, 1, 1)
        return self.merge(torch.cat(branches, 1))

    layers = {"pointwise": nn.Conv2d(16, 21, 1), "wide": nn.Conv2d(16, 40, 3, padding=1)}
    model = make_model(concatenate, merge=nn.Conv2d(77, 16, 1), **layers)
    found = []

    def record_pixel_strides(*arguments):
        found.append(find_pixel_strides(*arguments))
        return found[-1]

    monkeypatch.setattr(execution_plan, "find_pixel_strides", record_pixel_strides)
    x, has_gradients = make_images(1, 3, 21, 19), mode == "training"
    with torch.set_grad_enabled(has_gradients):
        if has_gradients:
            assert_same_step(*make_model_pair(model), x)
        else:
            expected = model(x)
            assert_close(
                (fastcnn.freeze if mode == "frozen" else fastcnn.accelerate)(model)(x), expected
            )
    # In training, the ReLU's result is saved.
    assert [list(each.values()) for each in found] == [[77] if has_gradients else [77, 77]]


def test_drop_path_draws_stocks_mask():
    reference, optimized = make_model_pair(make_model(run_inner, inner=CNBlock(16, 1.0, 0.5)))
    results = []
    for model in reference, optimized:
        torch.manual_seed(0)
        results.append(model(make_images(8, 3, 6, 6)))
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_gradient_of_a_channels_last_global_pool(size, is_compiled):
    x = make_images(2, 16, size, size).to(memory_format=torch.channels_last).requires_grad_()
    pool = fastcnn.nn.AdaptiveAvgPool2d(1)
    with fastcnn.use_backend("cpu"):
        y = (torch.compile(pool, backend="aot_eager") if is_compiled else pool)(x)
        (grad,) = torch.autograd.grad(y.square().sum(), x, create_graph=not is_compiled)
    assert_close(grad, (2 * x.mean((2, 3), keepdim=True) / size**2).expand_as(x))
