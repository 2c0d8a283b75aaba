"""batch_norm, batch_norm_relu and the activations against stock torch."""

import pytest
import torch
from torch.nn import functional as torch_functional

import fastcnn
import fastcnn.nn.functional as F
from fastcnn import ops
from fastcnn.problems import ACTIVATIONS
from tests.support.calls import (
    Call,
    assert_close,
    make_grad_output,
    make_integers,
    run_forward_backward,
    to_channels_last,
)

SHAPE = 3, 5, 4, 6
MODES = pytest.mark.parametrize("training", [True, False])


def apply_reference_activation(z, activation):
    if activation == "leaky_relu":
        return torch_functional.leaky_relu(z, 0.3)
    if activation == "hardsigmoid":  # torch's own has no second derivative.
        return torch_functional.relu6(z + 3) / 6
    if activation == "gelu_tanh":
        return torch_functional.gelu(z, approximate="tanh")
    return z if activation == "none" else getattr(torch_functional, activation)(z)


def run_reference_block(
    x, mean, variance, weight, bias, training, momentum, eps, residual, activation, _
):
    z = torch_functional.batch_norm(x, mean, variance, weight, bias, training, momentum, eps)
    return apply_reference_activation(z if residual is None else z + residual, activation)


class Block:
    """A batch norm with its own running statistics. The inputs are x, weight, bias and residual."""

    def __init__(self, function, device, training=True, activation="relu", momentum=0.1):
        self.function, self.options = function, (training, momentum, 1e-5)
        self.activation = activation
        self.running = [torch.linspace(low, 2, SHAPE[1], device=device) for low in (-1, 0.5)]

    def __call__(self, x, weight, bias, residual=None):
        tail = residual, self.activation, 0.3
        return self.function(x, *self.running, weight, bias, *self.options, *tail)


def make_operands(residual=True):
    x = [torch.randn(SHAPE), 2 * torch.randn(SHAPE[1]), torch.randn(SHAPE[1])]
    return [*x, torch.randn(SHAPE)] if residual else x


def make_leaves(tensors, device):
    return [tensor.detach().to(device, copy=True).requires_grad_() for tensor in tensors]


def assert_matches_reference(scenario, device, tensors, wrap=lambda block: block, **options):
    """`scenario(block, inputs)` gives the same tensors and running statistics as with torch."""
    optimized, reference = (
        Block(ops.batch_norm, device, **options),
        Block(run_reference_block, "cpu", **options),
    )
    actual = scenario(wrap(optimized), make_leaves(tensors, device))
    assert_close(actual, scenario(reference, make_leaves(tensors, "cpu")))
    assert_close(optimized.running, reference.running)


def compute_penalty_gradients(function, inputs):
    y = function(*inputs)
    gradients = torch.autograd.grad((y * y * make_grad_output(y)).sum(), inputs, create_graph=True)
    return torch.autograd.grad(sum(gradient.square().sum() for gradient in gradients), inputs)


def run_inference(function, inputs):
    with torch.no_grad():
        return function(*inputs)


@MODES
@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_activation(device, training, residual, activation):
    for scenario in (run_forward_backward, run_inference, compute_penalty_gradients):
        assert_matches_reference(
            scenario, device, make_operands(residual), training=training, activation=activation
        )


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("activation", ACTIVATIONS[1:])
def test_an_activation_alone(device, count, activation):
    tensors = [3 * make_integers(*SHAPE), make_integers(*SHAPE)][:count]
    for scenario in (run_forward_backward, run_inference, compute_penalty_gradients):
        actual = scenario(
            lambda x, *residual: ops.activate(x, activation, 0.3, *residual),
            make_leaves(tensors, device),
        )
        expected = scenario(
            lambda *terms: apply_reference_activation(sum(terms), activation),
            make_leaves(tensors, "cpu"),
        )
        assert_close(actual, expected)


@pytest.mark.parametrize("activation", ACTIVATIONS[1:])
def test_activations_over_their_whole_range(device, activation):
    x = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([-1e30, -200, 200, 1e30])])[None]
    ones = torch.ones_like(x)
    results = run_forward_backward(
        lambda x: ops.activate(x, activation, 0.3), make_leaves([x], device), ones
    )
    expected = run_forward_backward(
        lambda x: apply_reference_activation(x, activation),
        make_leaves([x.double()], "cpu"),
        ones.double(),
    )
    for actual, expected_tensor in zip(results, expected, strict=True):
        torch.testing.assert_close(actual.cpu(), expected_tensor.float(), rtol=2e-6, atol=1e-6)


@pytest.mark.parametrize("name", ["batch_norm", "batch_norm_relu"])
@pytest.mark.parametrize("shape", [(6, 3), (2, 3, 5), (2, 3, 1, 1), (2, 3, 2, 3, 2)], ids=str)
def test_other_ranks(device, name, shape):
    Call(name, torch.randn(shape), None, None, torch.randn(3), torch.randn(3), True).check(device)


@pytest.mark.parametrize(
    "view",
    [
        to_channels_last,
        lambda x: to_channels_last(x)[:, 1:4, 1:],
        lambda x: to_channels_last(x[:, :1]),
        lambda x: x[0].permute(2, 0, 1).unsqueeze(0),
        lambda x: x.transpose(2, 3),
        lambda x: x[:1].expand(SHAPE),
    ],
)
def test_strided_images(view):
    with fastcnn.use_backend("cpu"):
        Call("batch_norm_relu", view(torch.randn(SHAPE)), None, None, training=True).check("cpu")


def test_a_residual_in_the_other_layout(device):
    x, weight, bias, residual = make_operands()
    assert_matches_reference(
        run_forward_backward, device, [to_channels_last(x), weight, bias, residual]
    )


@pytest.mark.parametrize("residual", [torch.ones(5, 1, 1), torch.ones(SHAPE).double(), 2.0])
def test_a_residual_that_broadcasts_or_promotes(residual):
    x = torch.randn(SHAPE)
    Call("batch_norm_relu", x, None, None, training=True, residual=residual).check("cpu")


def test_a_bias_without_a_weight(device):
    Call("batch_norm", torch.randn(SHAPE), None, None, None, torch.randn(5), True).check(device)


def test_strided_running_statistics_are_updated(unforced_device):
    x, both = (
        torch.randn(SHAPE, device=unforced_device),
        torch.ones(2, 5, 2, device=unforced_device),
    )
    for namespace, running in zip((F, torch_functional), both, strict=True):
        namespace.batch_norm(x, *running.unbind(1), training=True)
    assert_close(both[0], both[1])


@pytest.mark.parametrize("momentum", [0.1, 1 / 3])
def test_two_forward_passes_then_one_backward(device, momentum):
    block, inputs = (
        Block(ops.batch_norm, device, momentum=momentum),
        make_leaves(make_operands(), device),
    )
    first, second = block(*inputs), block(*inputs)
    assert [tensor._version for tensor in block.running] == [0, 0]
    assert_close(*(torch.autograd.grad(y, inputs, make_grad_output(y)) for y in (first, second)))


def test_a_changing_momentum_makes_no_new_plan(device):
    fastcnn.dispatch.clear()
    for step in (3, 6, 7, 9):
        assert_matches_reference(run_forward_backward, device, make_operands(), momentum=1 / step)
    assert len(fastcnn.dispatch.plans()) == 1


@pytest.mark.parametrize("activation", ["none", "leaky_relu", "silu"])
def test_the_output_and_the_residual_may_change_before_backward(device, activation):
    def overwrite_before_backward(block, inputs):
        residual = inputs[3] * 1
        y = block(*inputs[:3], residual)
        residual.mul_(2)
        return torch.autograd.grad(y.mul_(3), inputs, make_grad_output(y))

    assert_matches_reference(
        overwrite_before_backward, device, make_operands(), activation=activation
    )


def test_the_input_may_not_change_before_backward(device):
    x, weight, bias = make_leaves(make_operands(residual=False), device)
    x = x * 1
    y = Block(ops.batch_norm, device)(x, weight, bias)
    x.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_accumulated_gradients_do_not_share_memory(device):
    x, residual = make_leaves([make_integers(*SHAPE), make_integers(*SHAPE)], device)
    for _ in range(2):
        ops.activate(x, "relu", residual=residual).sum().backward()
    assert_close([x.grad, residual.grad], [2.0 * (x + residual > 0)] * 2)


@pytest.mark.parametrize("to_layout", [torch.clone, to_channels_last])
def test_constant_and_huge_channels(device, to_layout):
    x = torch.stack([torch.full((4, 16, 16), 1000.1), 1e30 * torch.randn(4, 16, 16)], 1)
    mean, variance = torch.zeros(2, device=device), torch.ones(2, device=device)
    y = F.batch_norm(to_layout(x).to(device), mean, variance, training=True)
    assert not y[:, 0].any()
    assert variance.isfinite().tolist() == [True, False]


@pytest.mark.parametrize("to_layout", [torch.clone, to_channels_last])
def test_an_outlier_anywhere_costs_no_accuracy(device, to_layout):
    """Each channel's outlier is at a different index, so any sampled pivot hits one of them."""
    x = 1000 * torch.eye(900).view(1, 900, 30, 30) + torch.randn(1, 900, 30, 30)
    mean, variance = torch.zeros(2, 900, device=device)
    F.batch_norm(to_layout(x).to(device), mean, variance, training=True, momentum=1)
    expected = x.double().var((0, 2, 3)).float()
    torch.testing.assert_close(variance.cpu(), expected, rtol=5e-6, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@MODES
def test_autocast_keeps_the_images_type(unforced_device, dtype, training):
    def run_under_autocast(block, inputs):
        with torch.autocast(inputs[0].device.type, dtype):
            y = block(inputs[0].to(dtype), *inputs[1:])
        assert y.dtype == dtype
        return y, *(t.to(dtype) for t in torch.autograd.grad(y, inputs, make_grad_output(y)))

    tensors = make_operands(residual=False)
    assert_matches_reference(
        run_under_autocast, unforced_device, tensors, training=training, activation="silu"
    )


@pytest.mark.parametrize(
    ("training", "activation"), [(True, "relu"), (True, "none"), (True, "gelu"), (False, "relu")]
)
def test_compiled_calls_update_the_running_statistics(device, training, activation):
    def compile_block(block):
        return torch.compile(block, backend="aot_eager", fullgraph=True)

    torch.compiler.reset()
    fastcnn.dispatch.clear()
    options = {"training": training, "activation": activation}
    assert_matches_reference(
        run_forward_backward, device, make_operands(), compile_block, **options
    )
    assert all(plan.kernel_names for plan in fastcnn.dispatch.plans()) and fastcnn.dispatch.plans()


@pytest.mark.parametrize(("statistics", "activation"), [("running", "none"), ("none", "relu")])
def test_opcheck_where_a_kernel_shares_gradients(device, statistics, activation):
    x, weight, bias, residual = make_leaves(make_operands(), device)
    vectors = [weight, bias, *Block(None, device).running]
    weight, bias, *running = [None] * 4 if statistics == "none" else vectors
    arguments = x, weight, bias, residual, *running, statistics, 0.0, 1e-5, activation, 0.0, True
    torch.library.opcheck(torch.ops.fastcnn.norm.default, arguments)


def test_the_registered_operator_writes_no_argument():
    x, *_ = make_operands()
    running = Block(None, "cpu").running
    with pytest.raises(RuntimeError, match="fastcnn::norm cannot take"):
        torch.ops.fastcnn.norm(x, None, None, None, *running, "batch", 0.1, 1e-5, "none", 0, False)


def test_an_unknown_activation_is_named():
    with pytest.raises(ValueError, match="softsign"):
        ops.activate(torch.ones(SHAPE), "softsign")


@pytest.mark.parametrize("activation", ["sigmoid", "tanh"])
def test_the_input_of_an_activation_that_saves_its_output_may_be_overwritten(device, activation):
    def bind(activate):
        def run(x):
            hidden = x * 2
            return hidden.mul_(activate(hidden, activation))

        return run

    inputs = make_leaves([torch.randn(SHAPE)], device)
    functions = bind(ops.activate), bind(apply_reference_activation)
    assert_close(*(run_forward_backward(function, inputs) for function in functions))
