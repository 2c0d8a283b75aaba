"""The ops under each autograd feature."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import fastcnn
import fastcnn.nn.functional as F
from tests.support import torch_functional
from tests.support.calls import (
    assert_close,
    assert_same_bits,
    list_sample_calls,
    make_grad_output,
    make_integers,
    run_forward_backward,
)

for_each_call = pytest.mark.parametrize("call", list_sample_calls(), ids=repr)


def assert_matches_reference(scenario, call, device):
    """`scenario(function, inputs)` returns the same tensors with fastcnn as with CPU torch."""
    actual = scenario(call.bind_fastcnn(device), call.make_inputs(device))
    assert_close(actual, scenario(call.bind_reference(), call.make_inputs("cpu")))


@for_each_call
def test_first_order(device_per_backend, call):
    call.check(device_per_backend)


@for_each_call
def test_a_retained_graph_gives_the_same_gradients(device_per_backend, call):
    inputs = call.make_inputs(device_per_backend)
    y = call.bind_fastcnn(device_per_backend)(*inputs)
    grad = make_grad_output(y)
    first = [t.clone() for t in torch.autograd.grad(y, inputs, grad, retain_graph=True)]
    for gradient in torch.autograd.grad(y, inputs, torch.ones_like(y), retain_graph=True):
        gradient.zero_()  # The caller owns it.
    assert_close(torch.autograd.grad(y, inputs, grad), first)
    assert_same_bits([grad, *inputs], [make_grad_output(y), *call.make_inputs(device_per_backend)])


@for_each_call
def test_gradients_accumulate(device, call):
    def accumulate_twice(function, inputs):
        total = function(*inputs).sum()
        total.backward(retain_graph=True)
        (3 * total).backward()
        return [tensor.grad for tensor in inputs]

    assert_matches_reference(accumulate_twice, call, device)


@for_each_call
def test_the_unallocated_zero_gradient_of_sgn(device, call):
    def differentiate_sgn(function, inputs):
        return torch.autograd.grad(function(*inputs).sgn().sum(), inputs)

    assert_matches_reference(differentiate_sgn, call, device)


@for_each_call
def test_a_lazily_negated_gradient(device, call):
    def pass_negated_gradient(function, inputs):
        y = function(*inputs)
        return torch.autograd.grad(y, inputs, torch._neg_view(make_grad_output(y)))

    assert_matches_reference(pass_negated_gradient, call, device)


@for_each_call
def test_a_gradient_penalty(device, call):
    def compute_penalty_gradients(function, inputs):
        energy = function(*inputs).square().sum()
        gradients = torch.autograd.grad(energy, inputs, create_graph=True)
        total = energy + sum(gradient.square().sum() for gradient in gradients)
        return torch.autograd.grad(total, inputs)

    assert_matches_reference(compute_penalty_gradients, call, device)


@for_each_call
def test_a_hessian_vector_product(device, call):
    def compute_hvp(function, inputs):
        vectors = tuple(map(make_grad_output, inputs))
        return torch.autograd.functional.hvp(
            lambda *x: function(*x).square().sum(), tuple(inputs), vectors
        )[1]

    assert_matches_reference(compute_hvp, call, device)


@for_each_call
def test_batched_gradients(device, call):
    def compute_batched_gradients(function, inputs):
        y = function(*inputs)
        grads = torch.stack([make_grad_output(y), torch.ones_like(y)])
        return torch.autograd.grad(y, inputs, grads, is_grads_batched=True)

    assert_matches_reference(compute_batched_gradients, call, device)


@for_each_call
def test_vmap_over_a_backward_pass(device, call):
    def vmap_backward(function, inputs):
        y = function(*inputs)
        grads = torch.stack([make_grad_output(y), torch.ones_like(y)])
        return torch.vmap(lambda grad: torch.autograd.grad(y, inputs, grad))(grads)

    assert_matches_reference(vmap_backward, call, device)


@for_each_call
def test_per_sample_gradients(unforced_device, call):
    def compute_per_sample_gradients(function, inputs):
        stacks = [torch.stack([tensor, -tensor]).detach() for tensor in inputs]
        argnums = tuple(range(len(inputs)))
        return torch.vmap(torch.func.grad(lambda *x: function(*x).sum(), argnums))(*stacks)

    assert_matches_reference(compute_per_sample_gradients, call, unforced_device)


@for_each_call
def test_forward_mode(unforced_device, call):
    def compute_tangents(function, inputs):
        directions = tuple(map(make_grad_output, inputs))
        with forward_ad.dual_level():
            dual = function(*map(forward_ad.make_dual, inputs, directions))
            tangent = forward_ad.unpack_dual(dual).tangent
        return tangent, *torch.func.jvp(function, tuple(inputs), directions)

    assert_matches_reference(compute_tangents, call, unforced_device)


@for_each_call
def test_checkpointing(device, call):
    function = call.bind_fastcnn(device)
    actual = run_forward_backward(
        lambda *inputs: checkpoint(function, *inputs, use_reentrant=False), call.make_inputs(device)
    )
    assert_close(actual, call.run_reference())


@for_each_call
def test_saved_tensor_hooks_may_change_strides(device, call):
    def unpack(tensor):
        return torch.stack([tensor, tensor], -1)[..., 0]

    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, unpack):
        assert_close(
            run_forward_backward(call.bind_fastcnn(device), call.make_inputs(device)),
            call.run_reference(),
        )


@pytest.mark.parametrize("change", [lambda w: w.half(), lambda w: w[:1]], ids=["type", "shape"])
def test_a_weight_replaced_before_the_backward_pass(device, change):
    call = list_sample_calls()[0]
    inputs = call.make_inputs(device)
    y = call.bind_fastcnn(device)(*inputs)
    inputs[1].data = change(inputs[1].data)
    with pytest.raises(RuntimeError, match="saved for backward"):
        y.sum().backward()


@for_each_call
def test_inference_mode(device, call):
    function = call.bind_fastcnn(device)
    fastcnn.dispatch.clear()
    with torch.inference_mode():
        y = function(*(tensor.clone() for tensor in call.make_inputs(device)))
    assert y.is_inference()
    assert_close(y, call.run_reference()[0])
    call.check(device)  # A plan made in inference mode also serves training.


@for_each_call
def test_an_output_edited_in_place(device, call):
    def modify_output(function, inputs):
        return run_forward_backward(lambda *x: function(*x).mul_(2), inputs)

    if call.name == "batch_norm_relu":  # Laxer than torch, as backward does not read the output.
        doubled = [2 * tensor for tensor in call.run_reference()]
        assert_close(modify_output(call.bind_fastcnn(device), call.make_inputs(device)), doubled)
    elif call.name.endswith("relu"):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            modify_output(call.bind_fastcnn(device), call.make_inputs(device))
    else:
        assert_matches_reference(modify_output, call, device)


@for_each_call
def test_an_input_edited_in_place_gives_an_error_or_the_right_gradient(device, call):
    inputs = call.make_inputs(device)
    x = inputs[0].clone()
    y = call.bind_fastcnn(device)(x, *inputs[1:])
    x.zero_()
    if call.name.startswith(("conv", "linear", "batch_norm")):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()
    else:
        assert_close(torch.autograd.grad(y, inputs, make_grad_output(y)), call.run_reference()[1:])


@for_each_call
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("low_input", [False, True])
def test_autocast_on_the_cpu(call, dtype, low_input):
    def run_under_autocast(function, inputs):
        def run(x, *others):
            with torch.autocast("cpu", dtype):
                return function(x.to(dtype) if low_input else x, *others)

        return [t.to(dtype) if i else t for i, t in enumerate(run_forward_backward(run, inputs))]

    assert_matches_reference(run_under_autocast, call, "cpu")


@for_each_call
def test_autocast_leaves_float64_alone(call):
    inputs = [tensor.double() for tensor in call.make_inputs("cpu")]
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(call.bind_fastcnn("cpu")(*inputs), call.bind_reference()(*inputs))


@for_each_call
def test_a_backward_pass_inside_autocast(call):
    def run_backward_in_autocast(function, inputs):
        y = function(*inputs)
        with torch.autocast("cpu", torch.bfloat16):
            gradients = torch.autograd.grad(y, inputs, make_grad_output(y))
        return [gradient.bfloat16() for gradient in gradients]

    assert_matches_reference(run_backward_in_autocast, call, "cpu")


def test_a_tensor_subclass_keeps_its_type():
    class Tagged(torch.Tensor):
        pass

    x, weight = make_integers(2, 3, 6, 6), make_integers(4, 3, 3, 3)
    y = F.conv2d_relu_pool(x.as_subclass(Tagged), weight)
    assert type(y) is Tagged
    assert_close(y.as_subclass(torch.Tensor), torch_functional.conv2d_relu_pool(x, weight))


def test_threads_share_plans_but_no_scratch_memory():
    start = threading.Barrier(3)
    weight = make_integers(16, 16, 3, 3).requires_grad_()
    inputs = [[make_integers(17, 16, 10, 10).requires_grad_(), weight] for _ in range(3)]

    def run_steps(inputs):
        start.wait()
        with fastcnn.use_backend("cpu"):
            return [run_forward_backward(F.conv2d_relu_pool, inputs) for _ in range(10)]

    with ThreadPoolExecutor(3) as pool:
        for thread_inputs, results in zip(inputs, pool.map(run_steps, inputs), strict=True):
            assert_close(
                results,
                [run_forward_backward(torch_functional.conv2d_relu_pool, thread_inputs)] * 10,
            )
