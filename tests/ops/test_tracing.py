"""Tracers cannot see work done through raw pointers, so each trace is replayed on other data."""

import io
import warnings

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import fastcnn
import fastcnn.nn.functional as F
from tests.support import torch_functional, torchscript
from tests.support.calls import (
    Call,
    assert_close,
    list_sample_calls,
    make_integers,
    run_forward_backward,
    to_channels_last,
)

for_each_call = pytest.mark.parametrize("call", list_sample_calls(), ids=repr)


class Wrapped(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.calls.append((operator, args))
        return operator(*args, **kwargs or {})


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()


def make_example_inputs(call, device):
    return tuple(torch.zeros_like(t, requires_grad=True) for t in call.make_inputs(device))


def list_fastcnn_operators(graph):
    return [node for node in graph.nodes if str(node.target).startswith("fastcnn.")]


def run_network(namespace, x, weight, bias, matrix, target):
    x = namespace.conv2d_relu_pool(x, weight, bias, padding=1)
    x = namespace.avg_pool2d(namespace.max_pool2d(x, 3, 1, 1), 2, ceil_mode=True)
    x = namespace.adaptive_avg_pool2d(x, 1).flatten(1)
    return namespace.cross_entropy(namespace.linear_relu(x, matrix) / 16, target)


def assert_network_matches_reference(function, device, batch, height, width):
    tensors = (
        to_channels_last(make_integers(batch, 3, height, width)),
        make_integers(4, 3, 3, 3),
        make_integers(4),
    )
    tensors, target = (*tensors, make_integers(5, 4)), torch.randint(5, (batch,))
    inputs = [tensor.detach().to(device).requires_grad_() for tensor in tensors]
    actual = run_forward_backward(lambda *x: function(*x, target.to(device)), inputs)
    inputs = [tensor.requires_grad_() for tensor in tensors]
    assert_close(
        actual, run_forward_backward(lambda *x: run_network(torch_functional, *x, target), inputs)
    )


@for_each_call
def test_compile(device, call):
    compiled = torch.compile(call.bind_fastcnn(device), backend="aot_eager", fullgraph=True)
    compiled(*make_example_inputs(call, device))
    fastcnn.dispatch.clear()
    actual = run_forward_backward(compiled, call.make_inputs(device))
    assert_close(actual, call.run_reference())
    assert actual[0].stride() == call.run_reference()[0].stride()
    assert len(fastcnn.dispatch.plans()[0].kernel_names) >= 1


def test_dynamic_shapes_compile_once(device):
    compiled = torch.compile(
        lambda *x: run_network(F, *x), backend="aot_eager", fullgraph=True, dynamic=True
    )
    assert_network_matches_reference(compiled, device, 6, 14, 16)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_network_matches_reference(compiled, device, 7, 22, 20)


@pytest.mark.slow
def test_inductor(device):
    compiled = torch.compile(lambda *x: run_network(F, *x), fullgraph=True)
    assert_network_matches_reference(compiled, device, 6, 14, 16)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_compile_under_autocast(dtype):
    call = list_sample_calls()[2]
    compiled = torch.compile(call.bind_fastcnn("cpu"), backend="aot_eager", fullgraph=True)
    with torch.autocast("cpu", dtype):
        assert_close(run_forward_backward(compiled, call.make_inputs("cpu")), call.run_reference())


def test_compile_of_a_functorch_transform():
    def make_per_sample_gradient(namespace):
        return torch.vmap(torch.func.grad(lambda x: namespace.max_pool2d(x, 2).sum()))

    x = make_integers(2, 3, 4, 4)
    compiled = torch.compile(make_per_sample_gradient(F), backend="aot_eager", fullgraph=True)
    assert_close(compiled(x), make_per_sample_gradient(torch_functional)(x))


@for_each_call
@pytest.mark.parametrize("strict", [False, True])
def test_export(call, strict):
    program = torch.export.export(
        Wrapped(call.bind_fastcnn("cpu")), make_example_inputs(call, "cpu"), strict=strict
    )
    assert list_fastcnn_operators(program.graph)
    assert_close(
        run_forward_backward(program.module(), call.make_inputs("cpu")), call.run_reference()
    )


def test_an_exported_program_is_saved_with_a_free_batch_size():
    weight, file = make_integers(4, 3, 3, 3), io.BytesIO()
    module = Wrapped(lambda x: F.max_pool2d(F.conv2d_relu_pool(x, weight), 2))
    shapes = {"inputs": ({0: torch.export.Dim("batch")},)}
    program = torch.export.export(module, (make_integers(2, 3, 10, 10),), dynamic_shapes=shapes)
    torch.export.save(program, file)
    x = make_integers(5, 3, 10, 10)
    assert_close(torch.export.load(io.BytesIO(file.getvalue())).module()(x), module(x))


@for_each_call
def test_a_program_exported_for_inference_can_be_differentiated(call):
    with torch.no_grad():
        program = torch.export.export(
            Wrapped(call.bind_fastcnn("cpu")), make_example_inputs(call, "cpu")
        )
    assert_close(
        run_forward_backward(program.module(), call.make_inputs("cpu")), call.run_reference()
    )


@for_each_call
def test_make_fx(device, call):
    function = call.bind_fastcnn(device)
    graph = make_fx(lambda *inputs: run_forward_backward(function, inputs))(
        *make_example_inputs(call, device)
    )
    assert len(list_fastcnn_operators(graph.graph)) == 2
    assert_close(
        graph(*(tensor.detach() for tensor in call.make_inputs(device))), call.run_reference()
    )


@for_each_call
@pytest.mark.filterwarnings("ignore:`torch.jit", "error::torch.jit.TracerWarning")
def test_jit_trace(unforced_device, call):
    if call.name.startswith("batch_norm"):  # Torch's own check of the batch size warns.
        warnings.filterwarnings("ignore", module="torch.nn.functional")
    traced = torchscript.trace(
        call.bind_fastcnn(unforced_device),
        make_example_inputs(call, unforced_device),
        check_trace=False,
    )
    assert_close(
        run_forward_backward(traced, call.make_inputs(unforced_device)), call.run_reference()
    )


def test_fx_symbolic_trace():
    def function(x, weight):
        return F.avg_pool2d(F.max_pool2d(F.conv2d(x, weight), 2), 2)

    inputs = make_integers(2, 3, 10, 10), make_integers(4, 3, 3, 3)
    assert_close(torch.fx.symbolic_trace(function)(*inputs), function(*inputs))


@for_each_call
def test_fake_tensors(call):
    function, inputs = call.bind_fastcnn("cpu"), call.make_inputs("cpu")
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        fake = run_forward_backward(function, [mode.from_tensor(tensor) for tensor in inputs])
    real = run_forward_backward(function, inputs)
    assert [(t.shape, t.stride()) for t in fake] == [(t.shape, t.stride()) for t in real]


@for_each_call
def test_a_mode_entered_after_the_forward_pass_sees_the_backward_pass(call):
    inputs = call.make_inputs("cpu")
    y = call.bind_fastcnn("cpu")(*inputs)
    graph = make_fx(lambda grad: torch.autograd.grad(y, inputs, grad, retain_graph=True))
    replay, grad = graph(torch.zeros_like(y)), make_integers(*y.shape)
    assert_close(replay(grad), torch.autograd.grad(y, inputs, grad))


@pytest.mark.parametrize(
    "call", [*list_sample_calls(), Call("dropout", torch.ones(3, 50))], ids=repr
)
def test_opcheck(device, call):
    if call.name == "dropout" and device.type == "cuda":
        pytest.skip("dropout is torch's on a GPU")
    # Without saved-tensor hooks, a user's dispatch mode sees ATen's operators.
    with Recorder() as recorder, torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t):
        run_forward_backward(call.bind_fastcnn(device), call.make_inputs(device))
    (forward, arguments), (backward, (grad, saved_tensors, *fields)) = (
        entry for entry in recorder.calls if entry[0].namespace == "fastcnn"
    )
    torch.library.opcheck(forward, arguments)
    saved_tensors = [None if tensor is None else tensor.detach() for tensor in saved_tensors]
    torch.library.opcheck(backward, (grad, saved_tensors, *fields))


def test_a_registered_operator_checks_its_arguments():
    x, weight = make_integers(2, 3, 6, 6), make_integers(4, 5, 3, 3)
    with pytest.raises(RuntimeError, match="fastcnn::conv cannot take"):
        torch.ops.fastcnn.conv(
            x, weight, None, [1, 1], [0, 0], [1, 1], 1, "none", None, False, False
        )


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_an_exported_program_gives_no_tangent_of_zero():
    layer, x = fastcnn.nn.Conv2d(1, 2, 3).requires_grad_(False), torch.ones(1, 1, 4, 4)
    exported = torch.export.export(layer, (x,)).module()
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(exported, (x,), (x,))
    tangent = torch.func.jvp(layer, (x,), (x,))[1]
    torch.testing.assert_close(tangent, torch.nn.functional.conv2d(x, layer.weight))
