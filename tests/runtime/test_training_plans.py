"""In training, a partition of a graph is one node of autograd's graph."""

import copy
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fastcnn
from fastcnn import dispatch, nn
from fastcnn.graph import partition
from tests.capture import support
from tests.support.calls import assert_close, assert_same_bits
from tests.support.model_pairs import make_classifier, make_images, make_model_pair
from tests.support.plans import record_plans

pytestmark = pytest.mark.no_launch_threshold


def has_several_steps(y):
    return len(y.grad_fn.plan.steps) > 1


def make_batch_norm_net(nn):
    return nn.Sequential(
        *(nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.SiLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(4, 5, 2), nn.ReLU(), nn.Flatten(), nn.Linear(60, 3)),
    )


def make_dropout_net():
    return nn.Sequential(nn.Linear(13, 40), nn.Dropout(), nn.Linear(40, 2))


def test_a_net_is_one_node():
    _, optimized = make_model_pair(make_classifier)
    y = optimized(make_images())
    assert has_several_steps(y)
    assert all(
        type(f).__name__ in ("AccumulateGrad", "NoneType") for f, _ in y.grad_fn.next_functions
    )


@pytest.mark.parametrize("build", [make_classifier, make_batch_norm_net])
def test_second_derivatives(build):
    def compute_penalty_gradients(net):
        x = support.make_images(2, 3, 10, 13).requires_grad_()
        y = net(x)
        (input_gradient,) = torch.autograd.grad((y / 50).sin().sum(), x, create_graph=True)
        results = torch.autograd.grad(input_gradient.square().sum(), [x, *net.parameters()])
        return y, *results, *net.buffers()

    reference, optimized = make_model_pair(build)
    results = compute_penalty_gradients(optimized)
    assert has_several_steps(results[0])
    assert_close(results, compute_penalty_gradients(reference))


def test_a_second_derivative_ignores_an_overwritten_input_that_no_op_saves():
    net = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(3, 2, 3))

    def compute_penalty_gradient(factor):
        leaf = make_images().requires_grad_()
        y = net(x := leaf * 1)
        assert has_several_steps(y)
        x.mul_(factor)
        (grad,) = torch.autograd.grad(y.square().sum(), net[1].weight, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), leaf)

    assert_same_bits(compute_penalty_gradient(-3), compute_penalty_gradient(1))


def test_frozen_and_tied_layers():
    def build(nn):
        tied = nn.Conv2d(4, 4, 1)
        return nn.Sequential(nn.Conv2d(3, 4, 3).requires_grad_(False), nn.ReLU(), tied, tied)

    results = []
    for net in make_model_pair(build):
        y = net(make_images())
        y.mul_(2).square().sum().backward()
        results.append([parameter.grad for parameter in net.parameters()])
    assert_close(results[1], results[0])


def test_a_block_with_a_residual():
    convs = {name: torch.nn.Conv2d(3, 3, 3, padding=1, bias=False) for name in "ab"}
    block = support.LambdaModule(
        lambda m, x: (m.norm(m.b(m.a(x).relu())) + x).relu(), **convs, norm=torch.nn.BatchNorm2d(3)
    )
    reference, optimized = copy.deepcopy(block), fastcnn.accelerate(block)
    support.assert_same_step(reference, optimized)
    assert has_several_steps(optimized(make_images()))


def test_dropout_mask_is_the_same_in_a_plan_and_standalone():
    net, results = make_dropout_net(), []
    dispatch.clear()
    for run in net, net, lambda x: net[2](net[1](net[0](x))):
        torch.manual_seed(3)
        y = run(make_images(5, 13))
        results.append([y, *torch.autograd.grad(y.sum(), net.parameters()), torch.rand(1)])
    assert has_several_steps(results[0][0]) and not has_several_steps(results[2][0])
    assert_same_bits(results[0], results[1])
    assert_same_bits(results[0], results[2])


def test_a_second_derivative_sees_the_same_dropout():
    net, x = make_dropout_net(), make_images(5, 13).requires_grad_()
    y = net(x)
    first = torch.autograd.grad(y.sum(), net.parameters(), retain_graph=True)
    assert_close(torch.autograd.grad(y.sum(), net.parameters(), create_graph=True), first)


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_first_call_may_be_in_a_checkpoint(reentrant):
    net, results = make_dropout_net(), []
    dispatch.clear()
    for run in lambda x: checkpoint(net, x, use_reentrant=reentrant), net:
        torch.manual_seed(3)
        run(x := make_images(5, 13).requires_grad_()).square().sum().backward()
        results.append([x.grad])
    assert_same_bits(*results)


def test_a_finished_graph_holds_no_input():
    _, optimized = make_model_pair(make_classifier)
    x = make_images()
    y, alive = optimized(x), weakref.ref(x)
    del x
    y.sum().backward()
    assert alive() is None


def test_a_checkpoint_frees_the_inputs_of_its_plans():
    net, inputs = nn.Sequential(nn.Conv2d(3, 3, 1), nn.ReLU(), nn.Conv2d(3, 3, 1)), []

    def region(x):
        for _ in range(3):
            x = x * 2
            inputs.append(weakref.ref(x))
            x = net(x)
        return x

    y = checkpoint(region, make_images().requires_grad_(), use_reentrant=False)
    assert y.requires_grad and [alive() for alive in inputs] == [None] * 3


@pytest.mark.parametrize("layers", [3, 8])
def test_a_checkpoint_counts_batches_as_torch_does(layers):
    nets = [net[:layers] for net in make_model_pair(make_batch_norm_net)]
    for net in nets:
        checkpoint(net, make_images().requires_grad_(), use_reentrant=False).sum().backward()
    assert nets[1][1].num_batches_tracked == nets[0][1].num_batches_tracked == 2


def test_a_large_net_returns_its_gradients_in_parts(monkeypatch):
    """DistributedDataParallel can then reduce some while the backward pass computes the rest."""
    monkeypatch.setattr(partition, "MAX_GRADIENT_BYTES", 2 * 13 * 14 * 4)
    net = nn.Sequential(*(nn.Linear(13, 13) for _ in range(6)))
    with record_plans() as runs:
        net(make_images(5, 13))
    assert runs == [["linear", "linear"]] * 3


def test_a_returned_activation_gets_the_gradient_of_later_layers():
    convs = {name: torch.nn.Conv2d(3, 3, 3) for name in "abc"}
    reference = support.LambdaModule(lambda m, x: (y := m.b(m.a(x).relu()), m.c(y)), **convs)
    results = []
    for net in fastcnn.accelerate(copy.deepcopy(reference)), reference:
        features, y = net(make_images())
        results.append(torch.autograd.grad(y.square().sum(), features))
    assert_close(*results)


def test_independent_branches_have_backward_passes_of_their_own():
    convs = {name: torch.nn.Conv2d(3, 3, 3) for name in "abcd"}
    net = fastcnn.accelerate(support.LambdaModule(lambda m, x: (m.b(m.a(x)), m.d(m.c(x))), **convs))
    first, second = net(make_images())
    assert has_several_steps(first) and has_several_steps(second)
    first.sum().backward()
    assert net.a.weight.grad is not None and net.c.weight.grad is None
    second.sum().backward()
    assert net.c.weight.grad is not None


def test_third_derivatives():
    results = []
    for net in make_model_pair(make_classifier):
        x = support.make_images(2, 3, 10, 13).requires_grad_()
        y = net(x) / 50
        for _ in range(3):
            (y,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
        results.append(y)
    assert_close(results[1], results[0])


def test_a_shared_batch_norm_counts_each_of_its_calls():
    norm = nn.BatchNorm2d(3)
    assert has_several_steps(nn.Sequential(norm, nn.Conv2d(3, 3, 1), norm)(make_images()))
    assert norm.num_batches_tracked == 2


def test_a_parameter_that_is_replaced_before_backward_is_an_error():
    _, net = make_model_pair(make_classifier)
    y = net(make_images())
    net[3].weight.data = torch.ones(1)
    with pytest.raises(RuntimeError, match="saved for backward"):
        y.sum().backward()
