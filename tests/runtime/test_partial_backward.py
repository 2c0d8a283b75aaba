"""Backward passes that ask for only some gradients, and compiled autograd."""

import copy

import pytest
import torch

import fastcnn
from fastcnn import dispatch
from fastcnn.runtime import execution_plan
from tests.capture import support
from tests.support.calls import assert_close
from tests.support.model_pairs import make_classifier, make_images, make_model_pair

pytestmark = pytest.mark.no_launch_threshold


def make_normalized_net(nn):
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 3, bias=False), nn.BatchNorm2d(16), nn.SiLU()),
        *(nn.Conv2d(16, 16, 3, bias=False), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 2, 3)),
    )


@pytest.fixture
def large_plans(monkeypatch):
    """Makes every plan search for gradients to skip."""
    monkeypatch.setattr(execution_plan, "_LARGE_PLAN_FACTOR", 0)
    dispatch.clear()
    yield
    dispatch.clear()


@pytest.fixture
def callback_plans(monkeypatch):
    """Puts torch's kernels into plans of several steps, as cuDNN's and cuBLAS's are on a GPU."""
    monkeypatch.setattr(dispatch.Plan, "compare_with_fallback", lambda *_: None)
    with fastcnn.use_backend("torch"):
        yield
    dispatch.clear()


def test_layers_that_a_pass_skips_may_have_been_updated():
    results = []
    for net in make_model_pair(make_classifier):
        y = net(make_images()).square().sum()
        body, head = list(net[:7].parameters()), list(net[7:].parameters())
        y.backward(inputs=body, retain_graph=True)
        torch.optim.SGD(body, lr=0.1).step()
        y.backward(inputs=head, retain_graph=True)
        results.append([*(p.grad for p in net.parameters()), *torch.autograd.grad(y, head)])
    assert_close(results[1], results[0])


@pytest.mark.parametrize("target", ["weight", "output"])
def test_a_partial_pass_checks_the_tensors_that_it_reads(target):
    for net in make_model_pair(lambda nn: make_classifier(nn)[:9]):
        y = net(make_images())
        loss = y.sum()
        with torch.no_grad():
            net[0].weight.add_(1)
            (y if target == "output" else net[7].weight).add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward(inputs=[net[3].bias])


def test_a_partial_pass_through_a_freed_graph_is_an_error():
    _, net = make_model_pair(make_classifier)
    loss = net(make_images()).sum()
    loss.backward()
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward(inputs=[net[-1].weight])


@pytest.mark.usefixtures("large_plans")
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("build", [make_classifier, make_normalized_net])
def test_each_gradient_alone(build, create_graph):
    results = []
    for net in make_model_pair(build):
        x = support.make_images(2, 3, 10, 13).requires_grad_()
        loss = (net(x) / 50).sin().sum()
        options = {"retain_graph": True, "create_graph": create_graph}
        results.append([torch.autograd.grad(loss, t, **options)[0] for t in (x, *net.parameters())])
        if create_graph:
            results[-1] += torch.autograd.grad(results[-1][0].square().sum(), net[3].weight)
    assert_close(results[1], results[0])


@pytest.mark.usefixtures("large_plans")
def test_a_gradient_of_the_input_computes_none_of_the_weights():
    _, net = make_model_pair(make_classifier)
    y, computed = net(x := make_images().requires_grad_()), []
    y.grad_fn.register_hook(lambda gradients, _: computed.extend(g is not None for g in gradients))
    torch.autograd.grad(y.sum(), x)
    assert computed == [True] + [False] * 8


@pytest.mark.parametrize("has_head", [False, True])
@pytest.mark.parametrize("uses_callbacks", [False, True])
def test_two_summands_keep_separate_gradients(has_head, uses_callbacks, request):
    if uses_callbacks:
        request.getfixturevalue("callback_plans")
    reference = support.LambdaModule(
        lambda m, x: m.head((m.a.weight + m.b.weight).relu()),
        a=torch.nn.Linear(5, 4, bias=False),
        b=torch.nn.Linear(5, 4, bias=False),
        head=torch.nn.Linear(5, 2) if has_head else torch.nn.Identity(),
    )
    results = []
    for net in fastcnn.accelerate(copy.deepcopy(reference)), reference:
        for _ in range(2):
            net(make_images()).sum().backward()
        results.append([net.a.weight.grad, net.b.weight.grad])
    assert_close(*results)


@pytest.mark.usefixtures("callback_plans")
@pytest.mark.parametrize("create_graph", [False, True])
def test_autocast_inside_a_plan(create_graph):
    results = []
    for net in make_model_pair(make_classifier):
        leaves = [support.make_images(2, 3, 10, 13).requires_grad_(), net[0].weight, net[7].weight]
        with torch.autocast("cpu"):
            y = net(leaves[0])
        gradients = torch.autograd.grad(y.float().square().sum(), leaves, create_graph=create_graph)
        if create_graph:
            gradients += torch.autograd.grad(gradients[0].square().sum(), leaves)
        results.append((y, *gradients))
    assert len(y.grad_fn.plan.steps) == 4
    for actual, expected in zip(results[1], results[0], strict=True):
        assert actual.dtype == expected.dtype
        assert (actual - expected).norm() <= 2 * torch.finfo(torch.bfloat16).eps * expected.norm()


def test_compiled_autograd():
    reference, optimized = make_model_pair(make_normalized_net)
    reference(make_images()).square().sum().backward()
    loss = optimized(make_images()).square().sum()
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: loss.backward(), backend="eager")()
    assert_close([p.grad for p in optimized.parameters()], [p.grad for p in reference.parameters()])
