"""A child that has hooks or is modified runs unfused."""

import copy
import functools
import gc
import pickle
import weakref
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.modules import module as torch_module
from torch.nn.utils import parametrize, prune

from fastcnn import nn
from fastcnn.nn import layer_types
from tests.support.layouts import prefer_channels_last
from tests.support.model_pairs import (
    assert_close,
    assert_same_step,
    make_classifier,
    make_conv_block,
    make_images,
    make_model_pair,
    run_step,
)

pytestmark = pytest.mark.no_launch_threshold

FUSED = ["conv+max"]
# The ops of `make_conv_block` when the child at each index runs through its `__call__`.
OPS_WITH_UNFUSED_CHILD = [
    ["conv", "max_pool+relu"],
    ["conv", "max_pool"],
    ["conv+relu", "max_pool"],
]
HOOKS = ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"]


def make_recording_hook(recorded):
    def hook(module, *values):
        for value in values:
            recorded.extend(value if isinstance(value, tuple) else [value])

    return hook


def assert_all_close(recorded, expected):
    assert len(recorded) == len(expected) > 0
    for actual, expected_tensor in zip(recorded, expected, strict=True):
        assert_close(actual, expected_tensor)


@pytest.mark.parametrize("index", range(3))
@pytest.mark.parametrize("hook", HOOKS)
def test_hook_added_after_a_call_and_removed(hook, index):
    reference, optimized = make_model_pair(make_conv_block)
    assert assert_same_step(reference, optimized) == FUSED
    expected, recorded = [], []
    with (
        getattr(reference[index], f"register_{hook}")(make_recording_hook(expected)),
        getattr(optimized[index], f"register_{hook}")(make_recording_hook(recorded)),
    ):
        assert assert_same_step(reference, optimized) == OPS_WITH_UNFUSED_CHILD[index]
    assert_all_close(recorded, expected)
    assert assert_same_step(reference, optimized) == FUSED


@pytest.mark.parametrize("hook", HOOKS)
def test_global_hook(hook, monkeypatch):
    # torch permanently records which kind of global backward hook was used.
    monkeypatch.setattr(torch_module, "_global_is_full_backward_hook", None)
    reference, optimized = make_model_pair(make_conv_block)
    assert assert_same_step(reference, optimized) == FUSED
    expected, recorded = [], []
    for net, values in ((reference, expected), (optimized, recorded)):
        with getattr(torch_module, f"register_module_{hook}")(make_recording_hook(values)):
            run_step(net, make_images())
    assert_all_close(recorded, expected)
    assert assert_same_step(reference, optimized) == FUSED


def test_hook_on_a_nested_sequential():
    reference, optimized = make_model_pair(
        lambda nn: nn.Sequential(make_conv_block(nn)[:2], nn.MaxPool2d(2))
    )
    for net in (reference, optimized):
        net[0].register_forward_hook(lambda module, args, y: -y)
    assert assert_same_step(reference, optimized) == ["conv+relu", "max_pool"]


def test_hook_that_edits_a_later_child():
    reference, optimized = make_model_pair(
        lambda nn: nn.Sequential(nn.Identity(), *make_conv_block(nn))
    )
    for net in (reference, optimized):
        net[0].register_forward_hook(lambda *_, pool=net[3]: setattr(pool, "stride", 1))
    assert assert_same_step(reference, optimized) == ["conv", "max_pool+relu"]


def test_a_hook_keeps_what_an_in_place_relu_then_overwrites():
    _, optimized = make_model_pair(make_conv_block)
    optimized[1].inplace = True
    recorded = []
    optimized[0].register_forward_hook(make_recording_hook(recorded))
    optimized(make_images())
    assert recorded[1].min() == 0


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("index", range(10))
def test_hooks_see_torch_strides(monkeypatch, index, layout):
    prefer_channels_last(monkeypatch)
    reference, optimized = make_model_pair(make_classifier)
    expected, recorded = [], []
    reference[index].register_forward_hook(make_recording_hook(expected))
    optimized[index].register_forward_hook(make_recording_hook(recorded))
    assert_same_step(reference, optimized, make_images().to(memory_format=layout))
    assert [x.stride() for x in recorded] == [x.stride() for x in expected]


@pytest.mark.parametrize("index", range(3))
@pytest.mark.parametrize("how", ["subclass", "instance", "class"])
def test_changed_forward(monkeypatch, how, index):
    reference, optimized = make_model_pair(make_conv_block)
    for layer in (reference[index], optimized[index]):
        cls = type(layer)
        if how == "class":
            monkeypatch.setattr(cls, "forward", lambda self, x, old=cls.forward: old(self, x) - 1)
        if how == "instance":
            layer.forward = lambda x, old=layer.forward: old(x) - 1
        if how == "subclass":
            methods = {"forward": lambda self, x, old=cls.forward: old(self, x) - 1}
            layer.__class__ = type("Shifted", (cls,), methods)
    assert assert_same_step(reference, optimized) == OPS_WITH_UNFUSED_CHILD[index]


def test_patched_conv_forward():
    reference, optimized = make_model_pair(make_conv_block)
    for conv in (reference[0], optimized[0]):
        conv._conv_forward = lambda x, weight, bias, old=conv._conv_forward: old(x, -weight, bias)
    assert assert_same_step(reference, optimized) == OPS_WITH_UNFUSED_CHILD[0]


def test_compiled_child_runs_compiled():
    reference, optimized = make_model_pair(make_conv_block)
    graphs = []
    optimized[0].compile(backend=lambda graph, inputs: graphs.append(graph) or graph)
    assert_same_step(reference, optimized)
    assert len(graphs) == 1


def test_subclasses_of_sequential():
    def build(nn):
        class Residual(nn.Sequential):
            def forward(self, x):
                return x + super().forward(x)

        return nn.Sequential(Residual(nn.Conv2d(3, 3, 1), nn.ReLU()), nn.MaxPool2d(2))

    assert assert_same_step(*make_model_pair(build)) == ["conv+relu", "max_pool"]


def test_parametrization():
    class Negated(nn.Module):
        def forward(self, weight):
            return -weight

    reference, optimized = make_model_pair(make_conv_block)
    for net in (reference, optimized):
        parametrize.register_parametrization(net[0], "weight", Negated())
    assert assert_same_step(reference, optimized) == OPS_WITH_UNFUSED_CHILD[0]
    for net in (reference, optimized):
        parametrize.remove_parametrizations(net[0], "weight")
    assert assert_same_step(reference, optimized) == FUSED


def test_pruning():
    reference, optimized = make_model_pair(make_conv_block)
    for net in (reference, optimized):
        prune.custom_from_mask(net[0], "weight", make_images(4, 3, 3, 3) > 0)
    assert assert_same_step(reference, optimized) == OPS_WITH_UNFUSED_CHILD[0]


def test_lazy_children_fuse_once_they_are_initialised():
    optimized = nn.Sequential(nn.LazyConv2d(4, 3), nn.ReLU(), nn.MaxPool2d(2))
    optimized(make_images())
    assert assert_same_step(torch.nn.Sequential(*optimized), optimized) == FUSED


EDITS = {
    "replace": (lambda net: net.__setitem__(2, torch.nn.AvgPool2d(2)), ["conv+avg"]),
    "delete": (lambda net: net.pop(2), ["conv+relu"]),
    "insert": (
        lambda net: net.insert(1, torch.nn.LeakyReLU(2.0)),
        ["conv", "norm", "max_pool+relu"],
    ),
    "append": (lambda net: net.append(torch.nn.AvgPool2d(2)), ["conv+max", "avg_pool"]),
    "kernel": (lambda net: setattr(net[2], "kernel_size", 3), ["conv", "max_pool+relu"]),
    "stride": (lambda net: setattr(net[0], "stride", (2, 1)), FUSED),
    "bias": (lambda net: setattr(net[0], "bias", None), FUSED),
    "weight": (lambda net: setattr(net[0], "weight", nn.Parameter(make_images(4, 3, 2, 2))), FUSED),
    "data": (lambda net: net[0].weight.data.neg_(), FUSED),
}


@pytest.mark.parametrize("name", EDITS)
def test_later_edit(name):
    edit, ops = EDITS[name]
    reference, optimized = make_model_pair(make_conv_block)
    assert assert_same_step(reference, optimized) == FUSED
    edit(reference)
    edit(optimized)
    assert assert_same_step(reference, optimized) == ops


def test_train_and_eval():
    net, x = nn.Sequential(nn.ReLU(), nn.Dropout()), torch.ones(100)
    for training in (True, False, True):
        assert torch.equal(net.train(training)(x), x) != training
    net[1].p = 1.0
    assert not net(x).any()
    net[1].p = 2.0
    with pytest.raises(ValueError, match="between 0 and 1"):
        net.eval()(x)


@pytest.mark.parametrize(
    ("operate", "ops"),
    [
        (lambda net: net[:2], ["conv+relu"]),
        (lambda net: net[:1] + net[1:], FUSED),
        (lambda net: net[:1] + torch.nn.Sequential(*net[1:]), FUSED),
        (lambda net: torch.nn.Sequential(net[0]) + net[1:], FUSED),
        (lambda net: net[1:] * 2, ["max_pool+relu"] * 2),
        (lambda net: 2 * net[1:], ["max_pool+relu"] * 2),
    ],
)
def test_operators_give_a_fusing_sequential(operate, ops):
    reference, optimized = map(operate, make_model_pair(make_conv_block))
    assert type(optimized) is nn.Sequential
    assert repr(optimized) == repr(reference)
    assert assert_same_step(reference, optimized) == ops


def test_bad_operands():
    for operate in (lambda net: net + 1, lambda net: net * 0):
        with pytest.raises(ValueError):
            operate(make_conv_block(nn))
    with pytest.raises(TypeError):
        _ = 1 + make_conv_block(nn)


def test_named_and_shared_children():
    def build(nn):
        conv, relu = nn.Conv2d(3, 3, 3), nn.ReLU()
        return nn.Sequential(OrderedDict(a=conv, b=relu, c=conv, d=relu))

    assert assert_same_step(*make_model_pair(build)) == ["conv+relu"] * 2


def test_values_other_than_tensors_pass_through():
    net = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.GRU(4, 2), nn.Identity())
    outputs, state = net(make_images(5, 3))
    assert torch.equal(outputs[-1:], state)
    assert nn.Sequential()("text") == "text"


def test_tensor_subclass_sees_every_layer():
    calls = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            calls.append(function.__name__)
            return super().__torch_function__(function, types, args, kwargs)

    assert type(make_conv_block(nn)(make_images().as_subclass(Watched))) is Watched
    layers = ["conv2d", "relu", "max_pool2d"]
    assert [name for name in calls if name in layers] == layers


def test_a_call_stores_no_state_or_references():
    reference, optimized = make_model_pair(make_conv_block)
    before = pickle.dumps(optimized)
    optimized(make_images())
    assert pickle.dumps(optimized) == before
    for duplicate in (pickle.loads(before), copy.deepcopy(optimized)):
        optimized[0].weight.data.zero_()
        assert assert_same_step(reference, duplicate) == FUSED
    references = [weakref.ref(target) for target in (*optimized.modules(), *optimized.parameters())]
    del optimized
    gc.collect()
    assert not any(weak_ref() is not None for weak_ref in references)


def test_data_parallel_replica():
    """Made as `replicate` makes it, which itself needs a GPU: weights are plain attributes."""
    reference, optimized = make_model_pair(make_conv_block)
    optimized(make_images())
    replica = optimized._replicate_for_data_parallel()
    for name, child in optimized.named_children():
        setattr(replica, name, child._replicate_for_data_parallel())
    replica[0].weight, replica[0].bias = -optimized[0].weight, -optimized[0].bias
    for parameter in reference.parameters():
        parameter.data.neg_()
    assert_close(replica(make_images()), reference(make_images()))


def test_threads():
    reference, optimized = make_model_pair(make_classifier)
    inputs = [make_images(batch, 3, 10, 13) for batch in (1, 2, 3, 5)] * 4
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: run_step(optimized, x), inputs))
    for x, result in zip(inputs, results, strict=True):
        assert_all_close(result, run_step(reference, x))


@pytest.mark.parametrize("is_before_import", [False, True])
@pytest.mark.parametrize("name", ["forward", "_conv_forward"])
def test_a_patched_class_is_called(name, is_before_import, monkeypatch):
    method = getattr(torch.nn.Conv2d, name)
    patch = functools.wraps(method)(lambda *arguments: -method(*arguments))
    monkeypatch.setattr(torch.nn.Conv2d, name, patch)
    if is_before_import:
        layer_type = layer_types.LAYER_TYPES[id(torch.nn.Conv2d)]
        monkeypatch.setitem(layer_types.LAYER_TYPES, id(torch.nn.Conv2d), layer_type)
        layer_types.register_layer(torch.nn.Conv2d, layer_type)
    reference = make_conv_block(torch.nn)
    assert_same_step(reference, nn.Sequential(*reference))
