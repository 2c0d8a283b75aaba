"""A Sequential under torch's compilers, tracers and transforms."""

import io

import pytest
import torch
from torch.func import functional_call, grad, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint_sequential

from fastcnn import dispatch, nn
from tests.support import torchscript
from tests.support.layouts import prefer_channels_last
from tests.support.model_pairs import (
    assert_close,
    assert_same_step,
    list_planned_ops,
    make_classifier,
    make_conv_block,
    make_images,
    make_model_pair,
    run_step,
)

CLASSIFIER_OPS = ["conv", "conv", "linear", "linear"]


@pytest.fixture(autouse=True)
def reset_compiler():
    yield
    torch.compiler.reset()


def list_fastcnn_ops(graph):
    names = [str(node.target).split(".") for node in graph.nodes if node.op == "call_function"]
    return [name[1] for name in names if name[0] == "fastcnn"]


def compile_and_record(net, graphs, fullgraph=True, **options):
    def backend(module, inputs):
        graphs.append(list_fastcnn_ops(module.graph))
        return module

    return torch.compile(net, backend=backend, fullgraph=fullgraph, **options)


@pytest.mark.parametrize("on_gpu", [False, True])
def test_compile(monkeypatch, on_gpu):
    prefer_channels_last(monkeypatch, on_gpu)
    reference, optimized = make_model_pair(make_classifier)
    assert_same_step(reference, torch.compile(optimized, backend="aot_eager", fullgraph=True))
    graphs = []
    assert_same_step(reference[:6], compile_and_record(optimized[:6], graphs))
    assert graphs == [["conv", "conv"]]


def test_compile_with_dynamic_shapes():
    reference, optimized = make_model_pair(make_conv_block)
    graphs = []
    net = compile_and_record(optimized, graphs, dynamic=True)
    for shape in ((2, 3, 10, 13), (5, 3, 12, 9)):
        assert_same_step(reference, net, make_images(*shape))
    assert graphs == [["conv"]]


def test_compile_sees_hooks_and_edits():
    reference, optimized = make_model_pair(
        lambda nn: nn.Sequential(make_conv_block(nn), nn.Dropout(), nn.Identity()).eval()
    )
    for net in (reference, optimized):
        net[2].register_forward_hook(lambda module, args, y: -y)
    graphs = []
    compiled_model = compile_and_record(optimized, graphs)
    assert_same_step(reference, compiled_model)
    reference[0][2].kernel_size = optimized[0][2].kernel_size = 3
    assert_same_step(reference, compiled_model)
    optimized.train()
    compiled_model(make_images())
    assert graphs == [["conv"], ["conv", "max_pool"], ["conv", "max_pool", "dropout"]]


def test_compile_standalone_layers_and_isinstance():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList([torch.nn.Conv2d(3, 3, 1), *make_conv_block(nn)])

        def forward(self, x):
            for layer in self.layers:
                x = -layer(x) if isinstance(layer, nn.Conv2d) else layer(x)
            return x

    net, graphs = Net(), []
    assert_close(compile_and_record(net, graphs)(make_images()), net(make_images()))
    assert graphs == [["conv", "max_pool"]]


def test_compile_layers_and_slices_created_in_forward():
    """Their constructors call `super()` in a torch class that compares equal to ours."""

    def build(nn):
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.features = make_conv_block(nn)

            def forward(self, x):
                x = nn.Sequential(nn.AvgPool2d(2), nn.Dropout(0.0))(self.features[:2](x))
                return nn.CrossEntropyLoss()(x, x.softmax(1))[None]

        return Net()

    reference, optimized = make_model_pair(build)
    assert_same_step(reference, compile_and_record(optimized, []))


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    reference, optimized = make_model_pair(make_classifier)
    batch = {0: torch.export.Dim("batch", min=2)}
    program = torch.export.export(
        optimized, (make_images(),), dynamic_shapes=(batch,), strict=strict
    )
    assert list_fastcnn_ops(program.graph) == CLASSIFIER_OPS
    assert_close(program.module()(make_images(5, 3, 10, 13)), reference(make_images(5, 3, 10, 13)))


def test_make_fx():
    reference, optimized = make_model_pair(make_classifier)
    module = make_fx(optimized)(make_images())
    assert list_fastcnn_ops(module.graph) == CLASSIFIER_OPS
    assert_close(module(-make_images()), reference(-make_images()))


@pytest.mark.parametrize(
    "convert", [torchscript.script, lambda net: torchscript.trace(net, -make_images())]
)
def test_torchscript_needs_no_fastcnn(convert):
    reference, optimized = make_model_pair(
        lambda nn: nn.Sequential(make_classifier(nn), nn.Dropout()).eval()
    )
    file = io.BytesIO()
    torchscript.save(convert(optimized), file)
    loaded = torchscript.load(io.BytesIO(file.getvalue()))
    assert assert_same_step(reference, loaded) == []


def test_script_a_forward_that_calls_our_functions():
    from .handwritten import Handwritten

    net, target = Handwritten().eval(), torch.tensor([0, 1])
    assert_close(torchscript.script(net)(make_images(), target), net(make_images(), target))


def test_symbolic_trace_gives_torchs_graph():
    nets = make_model_pair(lambda nn: nn.Sequential(make_classifier(nn), nn.Dropout()))
    reference, optimized = map(torch.fx.symbolic_trace, nets)
    assert optimized.code == reference.code
    assert "conv" in assert_same_step(reference.eval(), optimized.eval())


def test_symbolic_trace_runs_a_hook_or_subclass_once():
    def build(nn):
        class Negated(nn.Linear):
            def forward(self, x):
                return -super().forward(x)

        net = nn.Sequential(nn.Conv2d(3, 4, 1), Negated(13, 2))
        net[0].register_forward_hook(lambda module, args, y: y + 1)
        return net

    reference, optimized = make_model_pair(build)
    assert_close(torch.fx.symbolic_trace(optimized)(make_images()), reference(make_images()))
    assert_close(torch.fx.symbolic_trace(optimized[1])(make_images()), reference[1](make_images()))


def test_symbolic_trace_keeps_weights_that_meet_only_a_constant():
    class Offset(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = make_conv_block(nn)
            self.register_buffer("constant", make_images())

        def forward(self, x):
            return x + self.net(self.constant)

    net = Offset()
    traced = torch.fx.symbolic_trace(net)
    net.net[0].weight.data.neg_()
    assert_close(traced(torch.ones(())), net(torch.ones(())))


def test_autocast():
    reference, optimized = make_model_pair(
        lambda nn: nn.Sequential(*make_conv_block(nn), nn.Flatten())
    )
    with torch.autocast("cpu", torch.bfloat16):
        assert optimized(make_images()).dtype == torch.bfloat16
        assert assert_same_step(reference, optimized) == ["conv+max"]


def test_functional_call_fuses_with_the_given_weights():
    reference, optimized = make_model_pair(make_conv_block)
    weights = {name: -weight for name, weight in reference.named_parameters()}
    dispatch.clear()
    assert_close(*(functional_call(net, weights, make_images()) for net in (optimized, reference)))
    assert list_planned_ops() == ["conv+max"]


def test_per_sample_gradients():
    def compute_gradients(net):
        loss = grad(lambda weights, x: functional_call(net, weights, x[None]).sum())
        return vmap(loss, (None, 0))(dict(net.named_parameters()), make_images()).values()

    for expected, actual in zip(
        *map(compute_gradients, make_model_pair(make_classifier)), strict=True
    ):
        assert_close(actual, expected)


def test_gradient_penalty():
    def compute_gradients(net):
        x = make_images().requires_grad_()
        (input_gradient,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
        return torch.autograd.grad(input_gradient.square().sum(), [net[0].weight, net[7].weight])

    for expected, actual in zip(
        *map(compute_gradients, make_model_pair(make_classifier)), strict=True
    ):
        assert_close(actual, expected)


def test_checkpoint_sequential():
    reference, optimized = make_model_pair(make_classifier)
    y = checkpoint_sequential(optimized, 2, make_images(), use_reentrant=False)
    y.backward(make_images(*y.shape))
    assert_close(optimized[0].weight.grad, run_step(reference, make_images())[2])


def test_compile_around_a_graph_break():
    class Breaks(nn.Module):
        def forward(self, x):
            torch._dynamo.graph_break()
            return -x

    reference, optimized = make_model_pair(lambda nn: make_classifier(nn).insert(3, Breaks()))
    graphs = []
    compiled_model = compile_and_record(optimized, graphs, fullgraph=False)
    for _ in range(2):
        assert_same_step(reference, compiled_model)
    assert [op for graph in graphs for op in graph] == CLASSIFIER_OPS
