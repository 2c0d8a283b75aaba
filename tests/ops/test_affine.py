"""Group norm, instance norm, layer norm, scale and upsample against stock torch."""

import itertools

import pytest
import torch
from torch.nn import functional as F

import fastcnn
from fastcnn import ops
from fastcnn.ops.group_norm import GROUP_NORM
from fastcnn.problems import TensorSpec
from fastcnn.runtime.layout import is_channels_last
from tests.support.calls import (
    assert_close,
    make_grad_output,
    run_forward_backward,
    to_channels_last,
)
from tests.support.plans import record_plans

from .test_norm import (
    apply_reference_activation,
    compute_penalty_gradients,
    make_leaves,
    run_inference,
)

SHAPE = 3, 6, 4, 5
LAYOUTS = torch.Tensor.contiguous, to_channels_last


def run_stock_layer_norm(x, weight, bias):
    return F.layer_norm(x.permute(0, 2, 3, 1), x.shape[1:2], weight, bias).permute(0, 3, 1, 2)


# By op: its function, and stock torch's equivalent without a residual or an activation.
AFFINE_OPS = {
    "group_norm": (
        lambda x, *parameters, **options: ops.group_norm(x, 2, *parameters, **options),
        lambda x, *parameters: F.group_norm(x, 2, *parameters),
    ),
    "instance_norm": (
        ops.instance_norm,
        lambda x, *parameters: F.instance_norm(x, None, None, *parameters),
    ),
    "layer_norm": (ops.layer_norm, run_stock_layer_norm),
    "scale": (
        ops.scale,
        lambda x, scale, shift: x * scale[..., None, None] + shift[..., None, None],
    ),
}


@pytest.fixture(params=["cpu", pytest.param("triton", marks=pytest.mark.gpu)])
def device(request):
    with fastcnn.use_backend(request.param):
        yield torch.device("cuda" if request.param == "triton" else "cpu")


def make_pair(name, activation="none"):
    """Returns the op and stock torch's equivalent. Both take x, weight, bias and a residual."""
    function, normalize = AFFINE_OPS[name]

    def run_op(x, weight, bias, residual=None):
        options = {"activation": activation, "negative_slope": 0.3, "residual": residual}
        return function(x, weight, bias, **options)

    def run_stock(x, weight, bias, residual=None):
        z = normalize(x, weight, bias)
        return apply_reference_activation(z if residual is None else z + residual, activation)

    return run_op, run_stock


def make_operands(shape=SHAPE, has_residual=False):
    tensors = [torch.randn(shape), torch.randn(shape[1]), torch.randn(shape[1])]
    return [*tensors, torch.randn(shape)] if has_residual else tensors


def assert_matches_stock(functions, tensors, device="cpu", to_grad_layout=LAYOUTS[0]):
    """Compares the result, the gradients, and the strides of all of them."""
    inputs = make_leaves(tensors, device)
    grad = to_grad_layout(make_grad_output(functions[1](*inputs)))
    actual, expected = (run_forward_backward(function, inputs, grad) for function in functions)
    assert_close(actual, expected)
    assert is_channels_last(actual[0]) == is_channels_last(expected[0])
    for tensor, stock_tensor in zip(actual, expected, strict=True):
        assert TensorSpec.from_tensor(stock_tensor).has_same_layout(tensor)


@pytest.mark.parametrize("has_residual", [False, True])
@pytest.mark.parametrize("activation", ["none", "relu", "silu"])
@pytest.mark.parametrize("name", AFFINE_OPS)
def test_values_and_derivatives(device, name, activation, has_residual):
    tensors = make_operands(has_residual=has_residual)
    for scenario in (run_forward_backward, run_inference, compute_penalty_gradients):
        run_op, run_stock = make_pair(name, activation)
        with record_plans() as runs:
            actual = scenario(run_op, make_leaves(tensors, device))
        assert runs[0] == [name.replace("instance", "group")]
        assert_close(actual, scenario(run_stock, make_leaves(tensors, "cpu")))


@pytest.mark.parametrize("activation", ["none", "relu"])
@pytest.mark.parametrize("name", AFFINE_OPS)
def test_strides(name, activation):
    # At batch size 1, torch's instance norm misreads a channels-last gradient.
    shapes = [SHAPE, (2, 6, 1, 5)] + [(1, 6, 4, 5)] * (name != "instance_norm")
    for shape, to_layout, to_grad_layout in itertools.product(shapes, LAYOUTS, LAYOUTS):
        x, weight, bias, residual = make_operands(shape, has_residual=True)
        tensors = to_layout(x), weight, bias, to_layout(residual)
        with fastcnn.use_backend("cpu"):
            assert_matches_stock(make_pair(name, activation), tensors, "cpu", to_grad_layout)


@pytest.mark.parametrize("name", ["group_norm", "instance_norm", "layer_norm"])
@pytest.mark.parametrize("to_layout", LAYOUTS)
def test_keeps_layout(device, name, to_layout):
    x, weight, bias = make_leaves(make_operands(), device)
    function, normalize = AFFINE_OPS[name]
    y = function(to_layout(x), weight, bias, keeps_layout=True)
    assert y.stride() == to_layout(x).stride()
    assert_close(y, normalize(x, weight, bias))


@pytest.mark.parametrize("activation", ["none", "relu", "gelu"])
@pytest.mark.parametrize(
    "shapes",
    [((3, 6), None), ((3, 1), None), (None, (3, 6)), (None, (6,)), ((6,), (3, 1)), (None, None)],
    ids=str,
)
def test_scale_with_each_kind_of_factor(device, shapes, activation):
    def bind(function):
        def run(x, *others):
            factors = iter(others)
            scale, shift = (shape and next(factors) for shape in shapes)
            return function(x, scale, shift, activation, 0.0, next(factors, None))

        return run

    def run_stock(x, scale, shift, activation, _, residual):
        z = x if scale is None else x * scale[..., None, None]
        z = z if shift is None else z + shift[..., None, None]
        return apply_reference_activation(z if residual is None else z + residual, activation)

    others = [torch.randn(shape) for shape in shapes if shape] or [torch.randn(SHAPE)]
    tensors, functions = [torch.randn(SHAPE), *others], (bind(ops.scale), bind(run_stock))
    assert_matches_stock(functions, tensors, device, to_channels_last)
    assert_close(*(compute_penalty_gradients(f, make_leaves(tensors, device)) for f in functions))


def test_scale_saves_only_what_torch_saves(device):
    x, scale, shift = (t.to(device) for t in make_operands())
    hidden = x.requires_grad_() * 1
    y = ops.scale(hidden, scale, shift, "relu")
    total = ops.scale(hidden, residual=y)
    assert total.grad_fn.saved_tensors == ()
    hidden.zero_()
    shift.zero_()
    assert_close(torch.autograd.grad(total.sum(), x)[0], 1 + (y > 0) * scale[:, None, None])


def test_the_instance_norm_fallback_takes_a_channels_last_gradient_at_batch_size_1():
    inputs = make_leaves([t.double() for t in make_operands((1, 6, 4, 5))], "cpu")
    run_op, run_stock = make_pair("instance_norm")
    grad = make_grad_output(inputs[0])
    expected = run_forward_backward(run_stock, inputs, grad)
    assert_close(run_forward_backward(run_op, inputs, to_channels_last(grad)), expected)


def test_instance_norm_lets_its_weight_be_overwritten(device):
    gradients = []
    tensors = make_operands()
    for function in make_pair("instance_norm", "relu"):
        x, weight, bias = make_leaves(tensors, device)
        y = function(x, weight, bias)
        with torch.no_grad():
            weight.zero_(), bias.zero_()
        gradients.append(torch.autograd.grad(y, (x, weight, bias), make_grad_output(y)))
    assert_close(*gradients)


@pytest.mark.parametrize(
    ("name", "shape", "parameter_count"),
    [
        ("group_norm", (2, 3, 4, 4), 3),
        ("group_norm", (2, 4, 4, 4), 3),
        ("group_norm", (1, 2, 1, 1), 2),
        ("instance_norm", (2, 4, 1, 1), 4),
        ("layer_norm", (2, 4, 4, 4), 3),
        ("scale", (2, 4, 4, 4), 3),
    ],
)
def test_invalid_arguments_raise_torchs_error(name, shape, parameter_count):
    tensors = torch.randn(shape), torch.ones(parameter_count), torch.ones(parameter_count)
    run_op, run_stock = make_pair(name)
    with pytest.raises((RuntimeError, ValueError)) as expected:
        run_stock(*tensors)
    with fastcnn.use_backend("cpu"), pytest.raises(expected.type) as actual:
        run_op(*tensors)
    assert str(actual.value) == str(expected.value)


def test_autocast_casts_to_float32_on_a_gpu_only(monkeypatch):
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda device_type: True)
    for device_type, dtype in (("cpu", torch.bfloat16), ("cuda", torch.float32)):
        spec = TensorSpec((1,), (1,), torch.bfloat16, torch.device(device_type))
        assert GROUP_NORM.cast_specs([spec])[0].dtype == dtype


@pytest.mark.parametrize(
    "mode", [("nearest", None), ("bilinear", None), ("bilinear", True)], ids=str
)
@pytest.mark.parametrize(
    "target",
    [(None, 2), (None, (1.7, 3.0)), (None, 0.5), ((13, 4), None), (1, None), ((7, 22), None)],
    ids=str,
)
def test_upsample(target, mode):
    functions = [lambda x, f=f: f(x, *target, *mode) for f in (ops.upsample, F.interpolate)]
    with fastcnn.use_backend("cpu"), record_plans() as runs:
        for to_layout, to_grad_layout in itertools.product(LAYOUTS, LAYOUTS):
            tensors = [to_layout(torch.randn(2, 3, 7, 11))]
            assert_matches_stock(functions, tensors, "cpu", to_grad_layout)
        assert_close(
            *(compute_penalty_gradients(f, make_leaves(tensors, "cpu")) for f in functions)
        )
    assert runs[0] == ["upsample"]


@pytest.mark.parametrize("name", [*AFFINE_OPS, "upsample"])
def test_compiled_calls_use_the_registered_operator(name):
    if name == "upsample":
        tensors = [torch.randn(SHAPE)]
        functions = [
            lambda x, f=f: f(x, None, 2, "bilinear") for f in (ops.upsample, F.interpolate)
        ]
    else:
        tensors, functions = make_operands(has_residual=True), make_pair(name, "relu")
    graphs = []

    def compile_graph(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    compiled = torch.compile(functions[0], backend=compile_graph, fullgraph=True)
    assert_matches_stock((compiled, functions[1]), tensors)
    assert f"fastcnn.{name}" in graphs[0]
