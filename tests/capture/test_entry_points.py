"""Which modules are captured, how often, and what runs when one is not."""

import copy
import gc
import logging
import math
import os
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastcnn
from fastcnn import dispatch
from fastcnn.capture import cache
from tests.support.model_pairs import assert_close, list_planned_ops
from tests.support.threshold import use_launch_threshold

from .support import (
    LambdaModule,
    SmallCnn,
    assert_same_step,
    has_run_fused_conv,
    make_images,
    make_model_pair,
)

pytestmark = pytest.mark.no_launch_threshold

PACKAGE_DIRECTORY = os.path.dirname(fastcnn.__file__)


class Block(nn.Module):
    def __init__(self, channel_count=3):
        super().__init__()
        self.conv = nn.Conv2d(channel_count, channel_count, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(channel_count)

    def forward(self, x):
        return F.relu(self.norm(self.conv(x)) + x)


def run_uncapturable(model, x):
    model.last_input = x
    for block in model.blocks:
        x = block(x)
    return x


def make_uncapturable(*blocks):
    return LambdaModule(run_uncapturable, blocks=nn.ModuleList(blocks))


@pytest.mark.parametrize("clone", [lambda model: model, copy.deepcopy])
@pytest.mark.parametrize("get_entry_point", [lambda m: m.forward, lambda m: m.small])
def test_any_entry_point_is_accelerated(clone, get_entry_point):
    reference, optimized = make_model_pair(LambdaModule(lambda m, x: m.small(x), small=SmallCnn()))
    dispatch.clear()
    assert_close(get_entry_point(clone(optimized))(make_images()), reference(make_images()))
    assert has_run_fused_conv()


def test_layers_and_sequentials_need_no_capture(graphs):
    layers = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Sequential(nn.ReLU(), nn.MaxPool2d(2)))
    model = make_uncapturable(layers, nn.Conv2d(4, 2, 1), nn.AvgPool2d(2))
    report = fastcnn.explain(model, make_images())
    assert [(chain.module, chain.steps) for chain in report.chains] == [
        ("blocks.0.0", "conv + relu + max_pool"),
        ("blocks.1", "conv"),
        ("blocks.2", "avg_pool"),
    ]
    (reason,) = report.uncaptured
    assert reason.startswith(
        "LambdaModule: modifies an object that outlives the call (test_entry_points"
    )
    assert_same_step(*make_model_pair(model))
    assert list_planned_ops() == ["conv+max", "conv", "avg_pool"]
    assert not graphs


def test_identical_blocks_share_a_graph(graphs):
    model = make_uncapturable(Block(), Block(), Block())
    paths = [c.module for c in fastcnn.explain(model, make_images()).chains if "conv" in c.steps]
    assert paths == [f"blocks.{index}.conv" for index in range(3)]
    assert_same_step(*make_model_pair(model))
    assert len(graphs) == 1


def test_threads_share_a_capture(graphs):
    reference, optimized = make_model_pair(SmallCnn())
    with ThreadPoolExecutor(4) as executor:
        for y in executor.map(optimized, [make_images()] * 4):
            assert_close(y, reference(make_images()))
    assert len(graphs) <= 2  # A thread may arrive before Dynamo has stored the first graph.


def test_modules_that_are_added_later_are_accelerated():
    reference, optimized = make_model_pair(make_uncapturable(Block()))
    assert_same_step(reference, optimized)
    reference.blocks[0] = nn.Conv2d(3, 3, 1)
    reference.blocks.append(SmallCnn())
    optimized.blocks[0] = copy.deepcopy(reference.blocks[0])
    optimized.blocks.append(copy.deepcopy(reference.blocks[1]))
    assert_same_step(reference, optimized)
    assert has_run_fused_conv()


def test_restore_leaves_no_trace_in_submodules():
    model = make_uncapturable(Block(), nn.Sequential(nn.Conv2d(3, 3, 1)))
    fastcnn.accelerate(model)(make_images())
    assert b"fastcnn" not in pickle.dumps(fastcnn.restore(model))


def test_the_second_graph_serves_all_sizes(graphs):
    reference, optimized = make_model_pair(nn.Sequential(Block(), Block()).eval())
    with torch.no_grad():
        for shape in [(2, 3, 8, 8), (2, 3, 9, 9), (3, 3, 5, 7), (17, 3, 4, 6), (2, 3, 99, 80)]:
            assert_close(optimized(make_images(*shape)), reference(make_images(*shape)))
    assert len(graphs) == 2


def pad_and_convolve(block, x):
    """TensorFlow's "same" padding of the height, at stride 2."""
    amount = max((math.ceil(x.shape[2] / 2) - 1) * 2 + 3 - x.shape[2], 0)
    return block.conv(F.pad(x, (1, 1, amount // 2, amount - amount // 2))).relu()


def test_long_size_formulas_are_captured_block_by_block(graphs):
    blocks = [LambdaModule(pad_and_convolve, conv=nn.Conv2d(3, 3, 3, 2)) for _ in range(5)]
    reference, optimized = make_model_pair(nn.Sequential(*blocks))
    for size in (70, 75, 97, 128):
        assert_same_step(reference, optimized, make_images(2, 3, size, size + 1))
    assert len(graphs) == 2  # The model at its first size, and one block for all sizes.


def test_recapturing_stops_at_the_budget_and_resumes_after_refunds(graphs, monkeypatch):
    monkeypatch.setattr(cache, "RECAPTURE_BUDGET_SECONDS", 1e-9)
    monkeypatch.setattr(cache, "REFUND_FRACTION", 0.3)
    reference, optimized = make_model_pair(
        LambdaModule(lambda m, x: m.block(x) * m.scale, block=Block())
    )
    graph_counts = []
    for scale in range(2, 8):
        reference.scale = optimized.scale = scale
        assert_same_step(reference, optimized)
        graph_counts.append(len(graphs))
    assert graph_counts == [1, 2, 2, 2, 2, 3]


def test_a_refusal_is_retried(graphs):
    def forward(model, x):
        if model.offset is None:
            model.offset = torch.ones(())
        return model.conv(x) + model.offset

    model = fastcnn.accelerate(LambdaModule(forward, conv=nn.Conv2d(3, 3, 1)))
    model.offset = None
    for _ in range(cache.RETRY_INTERVAL):
        model(make_images())
    assert not graphs
    model(make_images())
    assert len(graphs) == 1


@pytest.fixture
def torch_log():
    records = []
    handler = logging.Handler()
    handler.emit = records.append
    loggers = [logging.getLogger(name) for name in ("torch._dynamo", "torch._subclasses", "torch")]
    for logger in loggers:
        logger.addHandler(handler)
    yield records
    for logger in loggers:
        logger.removeHandler(handler)


def test_update_bn_is_accelerated_and_silent(torch_log):
    reference, optimized = make_model_pair(nn.Sequential(Block(), Block()))
    dispatch.clear()
    for model in (reference, optimized):
        torch.optim.swa_utils.update_bn([make_images(), make_images() + 1], model)
    torch.testing.assert_close(optimized.state_dict(), reference.state_dict())
    assert set(list_planned_ops()) == {"conv", "norm"}
    assert not torch_log


def test_bad_input_is_not_logged(torch_log):
    with pytest.raises(RuntimeError, match="must match the size"):
        fastcnn.accelerate(LambdaModule(lambda m, x: x + x[:, :2]))(make_images())
    assert not torch_log


@pytest.mark.parametrize(
    "normalize", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm]
)
def test_a_layer_that_cannot_be_captured_runs_on_our_kernels(normalize):
    def make_model():
        torch.manual_seed(0)
        return nn.Sequential(normalize(nn.Conv2d(3, 4, 3)), nn.ReLU())

    reference, optimized = make_model(), fastcnn.accelerate(make_model())
    assert [
        (chain.module, chain.steps) for chain in fastcnn.explain(optimized, make_images()).chains
    ] == [("0", "conv")]
    assert_same_step(reference, optimized)


def test_a_copy_of_the_attributes_runs_its_own_parameters():
    original, other = fastcnn.accelerate(nn.Conv2d(3, 4, 3)), nn.Conv2d(3, 4, 3)
    alias = object.__new__(nn.Conv2d)
    vars(alias).update(vars(original), _parameters=other._parameters)
    assert_close(alias(make_images()), other(make_images()))


def test_a_replica_of_a_shallow_copy_has_the_copys_attributes():
    shallow_copy = copy.copy(fastcnn.accelerate(LambdaModule(lambda m, x: x + 1)))
    shallow_copy.function = lambda m, x: x - 1
    assert shallow_copy._replicate_for_data_parallel()(torch.zeros(())) == -1


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_of_a_child_with_its_own_serialization(clone):
    reference, optimized = make_model_pair(make_uncapturable(torch.fx.symbolic_trace(SmallCnn())))
    duplicate = clone(optimized)
    nn.init.zeros_(optimized.blocks[0].conv.weight)
    assert_same_step(reference, duplicate)


def test_converted_parameters_are_noticed():
    reference, optimized = make_model_pair(Block(16))
    assert_same_step(reference, optimized, make_images(2, 16, 4, 4))
    for model in (reference, optimized):
        model.conv.weight.data = model.conv.weight.data.to(memory_format=torch.channels_last)
    assert_same_step(reference, optimized, make_images(2, 16, 4, 4))


def test_graphs_do_not_keep_the_model_alive():
    model = fastcnn.accelerate(SmallCnn())
    model(make_images())
    reference = weakref.ref(model.conv.weight)
    del model
    gc.collect()
    assert reference() is None


def test_python_frames_before_the_graph():
    model, codes = fastcnn.accelerate(SmallCnn()), []
    x = make_images()
    model(x)
    sys.setprofile(lambda frame, event, _: event == "call" and codes.append(frame.f_code))
    try:
        model(x)
    finally:
        sys.setprofile(None)
    names = [code.co_name for code in codes if code.co_filename.startswith(PACKAGE_DIRECTORY)]
    assert names.index("run_graph") <= 6


def test_a_small_linear_layer_bypasses_the_dispatcher():
    reference, optimized = make_model_pair(nn.Linear(256, 256))
    with use_launch_threshold(True):
        x, codes = make_images(2, 256), []
        assert torch.equal(optimized(x), reference(x))
        sys.setprofile(lambda frame, event, _: event == "call" and codes.append(frame.f_code))
        try:
            optimized(x)
        finally:
            sys.setprofile(None)
        assert sum(code.co_filename.startswith(PACKAGE_DIRECTORY) for code in codes) == 3
        assert fastcnn.explain(optimized, x).chains[0].kernels.startswith("torch: no faster")
        assert_same_step(reference, optimized, make_images(4, 8, 256))


def test_explain_takes_a_method():
    class Autoencoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = SmallCnn(), Block()

        def decode(self, inputs):
            return self.decoder(inputs.pop()["z"].zero_())

    inputs = [{"z": make_images()}]
    report = fastcnn.explain(Autoencoder().decode, inputs)
    assert [chain.module for chain in report.chains] == ["decoder.conv"]
    assert torch.equal(inputs[0]["z"], make_images())


def test_a_capture_formats_no_graph_for_the_log(monkeypatch):
    monkeypatch.setattr(torch.fx.GraphModule, "print_readable", None)
    assert not fastcnn.explain(SmallCnn(), make_images()).uncaptured
