"""Which nodes of a captured graph fuse, and the layouts between them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastcnn
from tests.capture.support import (
    LambdaModule,
    assert_same_step,
    list_fusion_groups,
    make_images,
    make_model_pair,
)
from tests.support.layouts import prefer_channels_last
from tests.support.model_pairs import list_planned_problems

pytestmark = pytest.mark.no_launch_threshold


def make_model(function):
    convs = {name: nn.Conv2d(3, 3, 3, padding=1, bias=False) for name in "ab"}
    others = {"n": nn.BatchNorm2d(3), "k": nn.BatchNorm2d(3), "fc": nn.Linear(8, 8)}
    others["frozen"] = nn.BatchNorm2d(3).eval()
    return LambdaModule(function, **convs, **others, up=nn.ConvTranspose2d(3, 3, 2, 2, bias=False))


def run_downsampling_block(m, x):
    y = m.n(m.a(x))
    y += m.k(m.b(x))
    return y.relu_()


def discard_in_place_result(m, x):
    y = m.a(x)
    y.relu_()
    return F.avg_pool2d(y, 2)


def use_activation_twice(m, x):
    y = F.relu(m.a(x))
    return F.max_pool2d(y, 2), y


def write_between_norm_and_add(m, x):
    """The norm cannot be delayed to fuse with the add, because its input is written in between."""
    x = x * 1
    y = m.frozen(x.detach())
    x.mul_(2)
    return (y.detach() + x).relu(), m.a(x)


def log_softmax_then_nll(m, x):
    return F.nll_loss(F.log_softmax(m.fc(x[0, 0]), dim=1), torch.arange(8))


FUSION_CASES = [
    (lambda m, x: F.max_pool2d(F.relu(m.a(x)), 2), "conv + relu + max_pool"),
    (lambda m, x: torch.relu(torch.max_pool2d(m.a(x), 2)), "conv + max_pool + relu"),
    (discard_in_place_result, "conv + relu + avg_pool"),
    (use_activation_twice, "conv + relu, max_pool"),
    (lambda m, x: F.dropout(m.fc(x), 0.5, False).relu(), "linear + relu"),
    (lambda m, x: F.hardtanh(m.n(m.a(x)), 0.0, 6.0, True), "conv + norm + relu6"),
    (lambda m, x: F.leaky_relu(x + m.n(x), 0.2), "norm + add, leaky_relu"),
    (lambda m, x: F.silu(m.frozen(m.a(x)) + x), "conv, norm + add, silu"),
    (lambda m, x: F.gelu(torch.add(m.a(x), x)), "conv, add + gelu"),
    (lambda m, x: F.hardswish(m.n(m.up(x))), "conv_transpose, norm + hardswish"),
    (lambda m, x: F.gelu(m.n(x) + x[:1], approximate="tanh"), "norm, gelu_tanh"),
    (lambda m, x: (m.n(m.a(x)) + m.n(x * 3)).relu(), "conv + norm, norm + add + relu"),
    (lambda m, x: F.silu(m.fc(F.silu(x)), inplace=True), "silu, linear, silu"),
    (run_downsampling_block, "conv + norm, conv + norm + add + relu"),
    (log_softmax_then_nll, "linear, log_softmax + nll_loss"),
    (lambda m, x: F.cross_entropy(m.a(x), x.argmax(1)), "conv, cross_entropy"),
]


@pytest.mark.parametrize(
    ("function", "expected"), FUSION_CASES, ids=[name for _, name in FUSION_CASES]
)
def test_fuses(function, expected):
    reference, optimized = make_model_pair(make_model(function))
    assert ", ".join(list_fusion_groups(optimized)) == expected
    assert_same_step(reference, optimized)


def test_a_node_is_not_moved_past_a_write():
    reference, optimized = make_model_pair(make_model(write_between_norm_and_add))
    with torch.no_grad():
        torch.testing.assert_close(optimized(make_images()), reference(make_images()))


def test_in_place_relu_writes_the_callers_tensor():
    optimized = fastcnn.accelerate(
        make_model(lambda m, x: F.max_pool2d(F.relu(x, inplace=True), 2))
    )
    optimized(x := make_images())
    assert torch.equal(x, make_images().relu())


def test_fastcnn_layers_fuse_across_modules():
    layers = fastcnn.nn.Sequential(fastcnn.nn.ConvReLU2d(3, 4, 3), fastcnn.nn.Dropout(0.0))
    net = LambdaModule(lambda m, x: fastcnn.nn.functional.max_pool2d(m.layers(x), 2), layers=layers)
    assert list_fusion_groups(net) == ["conv + relu + max_pool"]
    assert_same_step(*make_model_pair(net))


def test_only_a_conv_that_feeds_a_norm_allows_inexact_zeros():
    assert_same_step(*make_model_pair(make_model(lambda m, x: m.b(m.n(m.a(x))).relu())))
    with_norm, alone = list_planned_problems()
    assert with_norm.conv.allow_inexact_zeros and not alone.allow_inexact_zeros


def make_many_channel_model(function):
    convs = {name: nn.Conv2d(32, 32, 1) for name in "ab"}
    return LambdaModule(function, **convs, stem=nn.Conv2d(3, 32, 3), join=nn.Conv2d(64, 32, 1))


def run_squeeze_excitation(m, x):
    y = m.stem(x)
    y = y * torch.sigmoid(y.mean((2, 3), keepdim=True))
    return m.join(torch.cat([y, F.avg_pool2d(m.a(y), 3, 1, 1)], 1)).view(2, -1)


def write_through_a_view(m, x):
    y = m.stem(x)
    z = m.a(y) + 1
    z.view(2, -1).mul_(2)
    return m.b(z), z


def list_conv_layouts():
    convs = [problem for problem in list_planned_problems() if problem.op_name == "conv"]
    return [(problem.input_channels_last, problem.output_channels_last) for problem in convs]


@pytest.mark.parametrize(
    ("function", "layouts"),
    [
        (run_squeeze_excitation, [(False, True), (True, True), (True, False)]),
        (write_through_a_view, [(False, True), (True, False), (False, False)]),
        (lambda m, x: (y := m.stem(x) * 2, m.a(y)), [(False, False), (False, False)]),
        (lambda m, x: (y := m.stem(x), m.a(y))[1].mean((2, 3)), [(False, True), (True, True)]),
        (lambda m, x: m.a(y := m.stem(x)) * y.sigmoid(), [(False, True), (True, False)]),
    ],
)
def test_convs_with_many_channels_run_in_channels_last(function, layouts):
    assert_same_step(*make_model_pair(make_many_channel_model(function)))
    assert list_conv_layouts() == layouts


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_layouts_hold_for_symbolic_sizes(layout):
    def function(m, x):
        y = m.stem(x)
        y = (m.a(y) + y).relu()
        return y, F.avg_pool2d(m.b(y), y.size(3)).view(x.size(0), -1)

    reference, optimized = make_model_pair(make_many_channel_model(function))
    for batch, size in ((2, 5), (3, 6), (4, 7)):
        assert_same_step(
            reference, optimized, make_images(batch, 3, size, size).to(memory_format=layout)
        )
        assert list_conv_layouts()[0][1]


def test_few_channels_are_channels_last_only_on_a_gpu(monkeypatch):
    assert_same_step(*make_model_pair(make_model(lambda m, x: m.b(m.a(x).relu()))))
    assert list_conv_layouts() == [(False, False)] * 2
    prefer_channels_last(monkeypatch)
    assert_same_step(*make_model_pair(make_model(lambda m, x: m.b(m.a(x).relu()))))
    assert list_conv_layouts() == [(False, True), (True, False)]


@pytest.mark.parametrize(
    "x",
    [make_images().to(memory_format=torch.channels_last), make_images().mT, make_images()[0]],
    ids=["channels-last", "transposed", "unbatched"],
)
def test_results_have_torch_strides(x):
    def function(m, x):
        y = m.stem(x).relu()
        return m.a(y) + y, F.adaptive_avg_pool2d(m.b(y), 1), F.max_pool2d(x.relu(), 2)

    assert_same_step(*make_model_pair(make_many_channel_model(function)), x)


def test_options_may_be_lists():
    def function(m, x):
        y = F.max_pool2d(F.conv2d(x, m.a.weight, m.a.bias, [1, 1], [1, 1]).relu(), [2, 2])
        return F.adaptive_avg_pool2d(y, [1, 1])

    reference, optimized = make_model_pair(LambdaModule(function, a=nn.Conv2d(3, 4, 3)))
    assert_same_step(reference, optimized)
    assert list_fusion_groups(optimized) == ["conv + relu + max_pool", "adaptive_avg_pool"]
