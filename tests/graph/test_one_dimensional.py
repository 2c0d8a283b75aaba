"""1-D layers and functions run as views onto the 2-D kernels, and fuse as the 2-D ones do."""

import pytest
import torch
import torch.nn.functional as F

import fastcnn
from fastcnn import dispatch, nn
from tests.capture import support
from tests.support.model_pairs import (
    assert_close,
    assert_same_step,
    list_planned_ops,
    make_images,
    make_model_pair,
)

LAYERS = {
    "conv": (lambda nn: nn.Conv1d(4, 6, 5, 2, 1), "conv"),
    "same": (lambda nn: nn.Conv1d(4, 6, 3, padding="same", dilation=2), "conv"),
    "circular": (lambda nn: nn.Conv1d(4, 6, 3, padding=2, padding_mode="circular"), "conv"),
    "depthwise": (lambda nn: nn.Conv1d(4, 4, 7, padding=3, groups=4), "conv"),
    "transposed": (lambda nn: nn.ConvTranspose1d(4, 3, 4, 2, 1, 1), "conv_transpose"),
    "max": (lambda nn: nn.MaxPool1d(3, 2, 1, ceil_mode=True), "max_pool"),
    "avg": (lambda nn: nn.AvgPool1d(4, padding=1, count_include_pad=False), "avg_pool"),
    "adaptive": (lambda nn: nn.AdaptiveAvgPool1d(3), "avg_pool"),
    "norm": (lambda nn: nn.BatchNorm1d(4), "norm"),
    "group_norm": (lambda nn: nn.GroupNorm(2, 4), "group_norm"),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("is_contained", [False, True])
def test_layer_runs_on_a_kernel(name, is_contained):
    build, op = LAYERS[name]
    pair = make_model_pair(lambda nn: nn.Sequential(build(nn)) if is_contained else build(nn))
    x = make_images(3, 4, 33)
    with fastcnn.use_backend("cpu"):
        support.assert_same_step(*pair, x)
    assert list_planned_ops() == [op]


@pytest.mark.parametrize("name", LAYERS)
def test_layer_matches_stock_on_transposed_input(name):
    assert_same_step(*make_model_pair(LAYERS[name][0]), make_images(3, 33, 4).transpose(1, 2))


@pytest.mark.parametrize("name", ["conv", "transposed", "max", "avg", "adaptive"])
def test_layer_takes_an_unbatched_sequence(name):
    assert_same_step(*make_model_pair(LAYERS[name][0]), make_images(4, 33))


@pytest.mark.parametrize(
    "call",
    [
        lambda F: F.conv1d(torch.ones(2, 3, 9), torch.ones(4, 2, 3)),
        lambda F: F.conv1d(torch.ones(2, 3, 2), torch.ones(4, 3, 3)),
        lambda F: F.conv1d(torch.ones(2, 3, 9), torch.ones(4, 3, 3), stride=(1, 1)),
        lambda F: F.conv1d(torch.ones(2, 3, 1, 9), torch.ones(4, 3, 3)),
        lambda F: F.conv1d(torch.ones(2, 3, 9), torch.ones(4, 3, 3), None, 1.0, 0, 1, 1),
        lambda F: F.max_pool1d(torch.ones(2, 3, 9), 2, padding=2),
        lambda F: F.avg_pool1d(torch.ones(2, 3, 2), 3),
        lambda F: F.group_norm(torch.ones(2, 3, 9), 2),
    ],
)
def test_errors_are_stocks(call):
    with pytest.raises((RuntimeError, TypeError, ValueError)) as expected:
        call(F)
    with pytest.raises(expected.type) as actual:
        call(nn.functional)
    assert str(actual.value) == str(expected.value)


def make_classifier(nn):
    return nn.Sequential(
        *(nn.Conv1d(3, 16, 5, bias=False), nn.BatchNorm1d(16), nn.ReLU(inplace=True)),
        *(nn.Conv1d(16, 16, 3, padding="same"), nn.ReLU(), nn.MaxPool1d(2)),
        *(nn.Conv1d(16, 16, 3), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(16 * 16, 8, bias=False), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2)),
    )


def test_sequential_is_one_plan_in_channels_last():
    reference, optimized = make_classifier(torch.nn), make_classifier(nn)
    optimized.load_state_dict(reference.state_dict())
    x = support.make_images(5, 3, 40)
    support.assert_same_step(reference, optimized, x)
    assert list_planned_ops()[:4] == ["conv_bn_training", "conv", "max_pool+relu", "conv+relu"]
    assert dispatch.plans()[1].problem.output_channels_last
    assert {type(node).__name__ for node, _ in optimized(x).grad_fn.next_functions if node} == {
        "AccumulateGrad"
    }


def run_residual_block(self, x):
    x = F.relu(self.stem(x))
    y = self.second(F.relu(self.norm(self.first(x))))
    y += x
    return F.relu(y).mean(-1)


def make_residual_block(function=run_residual_block):
    convs = {
        name: torch.nn.Conv1d(16, 16, 3, padding=1, bias=False) for name in ("first", "second")
    }
    stem, norm = torch.nn.Conv1d(3, 16, 7), torch.nn.BatchNorm1d(16)
    return support.LambdaModule(function, stem=stem, norm=norm, **convs)


def test_captured_residual_block_is_one_plan():
    x = support.make_images(4, 3, 30)
    reference, optimized = support.make_model_pair(make_residual_block())
    support.assert_same_step(reference, optimized, x)
    report = fastcnn.explain(optimized, x)
    steps = ["conv + relu", "conv + norm + relu", "conv", "add + relu", "adaptive_avg_pool"]
    assert [chain.steps for chain in report.chains] == steps
    assert len({chain.plan for chain in report.chains}) == 1 and not report.left


def test_returned_sequence_receives_its_whole_gradient():
    def return_intermediate(self, x):
        hidden = F.relu(self.stem(x))
        return hidden, self.first(hidden)

    gradients = []
    for model in support.make_model_pair(make_residual_block(return_intermediate)):
        hidden, y = model(support.make_images(4, 3, 30))
        assert hidden.is_contiguous() and y.is_contiguous()
        gradients += torch.autograd.grad(y.square().sum(), hidden)
    assert_close(*gradients)


def test_second_derivative():
    results = []
    for model in support.make_model_pair(make_residual_block()):
        x = support.make_images(4, 3, 30).requires_grad_()
        (grad,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        results += torch.autograd.grad(grad.square().sum(), model.stem.weight)
    assert_close(*results)


def test_torch_compile_traces_the_layers():
    reference, optimized = make_model_pair(
        lambda nn: nn.Sequential(nn.Conv1d(3, 4, 3), nn.ReLU(), nn.MaxPool1d(2))
    )
    compiled = torch.compile(optimized, backend="aot_eager", fullgraph=True)
    assert_same_step(reference, compiled, make_images(2, 3, 20))
    layer = torch.compile(optimized[0], backend="aot_eager", fullgraph=True)
    assert_same_step(reference[0], layer, make_images(2, 3, 20))


@pytest.mark.parametrize("name", LAYERS)
def test_tensor_hook_runs_after_an_in_place_op(name):
    y, gradients = LAYERS[name][0](nn)(make_images(3, 4, 33).requires_grad_()), []
    y.register_hook(gradients.append)
    y.mul_(2).sum().backward()
    assert len(gradients) == 1 and torch.equal(gradients[0], torch.full_like(y, 2))


@pytest.mark.parametrize("shape", [(2, 1, 9), (2, 4, 1)])
def test_captured_add_with_a_size_1_dimension(shape):
    conv = torch.nn.Conv1d(shape[1], shape[1], 1)
    x = make_images(*shape)
    assert_close(torch.compile(lambda x: conv(x) + x, backend="fastcnn")(x), conv(x) + x)


def test_captured_option_may_be_a_symbolic_shape():
    def resize(x):
        return F.adaptive_avg_pool1d(conv(x), x.shape[2:])

    conv, x = torch.nn.Conv1d(4, 4, 3), make_images(2, 4, 9)
    assert_close(torch.compile(resize, backend="fastcnn", dynamic=True)(x), resize(x))
