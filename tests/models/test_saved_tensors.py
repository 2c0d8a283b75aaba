"""A tensor that stock torch does not save may be overwritten before the backward pass."""

import pytest
import torch

import fastcnn
from tests.support.threshold import use_launch_threshold


@pytest.fixture(params=[True, False], ids=["shipped threshold", "no threshold"])
def either_threshold(request):
    with use_launch_threshold(request.param):
        yield


@pytest.fixture(params=[1, 2], ids=["first order", "second order"])
def order(request):
    return request.param


def overwrite(tensor):
    with torch.no_grad():
        tensor.add_(1)


def overwrite_without_version_bump(tensor):
    tensor.data.add_(1)


def compute_gradients(loss, leaves, order):
    gradients = torch.autograd.grad(loss, leaves, create_graph=order == 2)
    if order == 2:
        loss = loss + sum(g.square().sum() for g in gradients)
        gradients = torch.autograd.grad(loss, leaves)
    return gradients


def assert_matches_stock(run):
    """`run(nn)` returns gradients, for `nn` either torch's namespace or fastcnn's."""
    results = []
    fastcnn.dispatch.clear()
    for namespace in torch.nn, fastcnn.nn:
        torch.manual_seed(0)
        results.append(torch.cat([gradient.flatten() for gradient in run(namespace)]))
    expected, actual = results
    assert (actual - expected).norm() <= 1e-5 * expected.norm()
    assert any(plan.kernel_names for plan in fastcnn.dispatch.plans())


@pytest.mark.no_launch_threshold
@pytest.mark.parametrize("write", [overwrite, overwrite_without_version_bump])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("activation", ["ReLU", "SiLU"])
@pytest.mark.parametrize("selection", [slice(1, 3), slice(3), slice(None)], ids=str)
def test_biases(selection, activation, training, write, order):
    def run(nn):
        layers = nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16), getattr(nn, activation)()
        model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(256, 4), nn.ReLU(), nn.Linear(4, 2))
        model = model[selection].train(training)
        x = torch.randn(2, 16, 6, 6, requires_grad=True)
        loss = (model(x) - 1).square().mean()
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                write(parameter)
        return compute_gradients(loss, [x, *model.parameters()], order)

    assert_matches_stock(run)


@pytest.mark.usefixtures("either_threshold")
@pytest.mark.parametrize("pool", [(2,), (3, 1, 1)], ids=str)
@pytest.mark.parametrize("inplace", [True, False])
def test_the_output_of_a_relu_and_a_max_pool(inplace, pool, order):
    def run(nn):
        layers = nn.Conv2d(16, 16, 1), nn.ReLU(inplace), nn.MaxPool2d(*pool), nn.ReLU(True)
        x = torch.randn(1, 16, 8, 8, requires_grad=True)
        return compute_gradients(nn.Sequential(*layers)(x).square().sum(), [x], order)

    assert_matches_stock(run)


@pytest.mark.no_launch_threshold
@pytest.mark.parametrize("layer_count", [1, 3])
@pytest.mark.parametrize("frozen", ["input", "weight"])
def test_the_linear_operand_that_only_a_frozen_tensor_needs(frozen, layer_count, order):
    def run(nn):
        model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 4))[:layer_count]
        model[0].weight.requires_grad_(frozen != "weight")
        leaf = torch.randn(3, 8, requires_grad=frozen != "input")
        loss = model(x := leaf * 1).square().sum()
        if frozen == "weight":
            x.mul_(3)
        else:
            overwrite(model[0].weight)
        leaves = [t for t in (leaf, *model.parameters()) if t.requires_grad]
        return compute_gradients(loss, leaves, order)

    assert_matches_stock(run)


@pytest.mark.no_launch_threshold
@pytest.mark.parametrize("write", [lambda t: t.mul_(3), overwrite_without_version_bump])
@pytest.mark.parametrize("shape", [(5, 7), (2, 7, 3, 4)], ids=str)
@pytest.mark.parametrize(
    "options", [{}, {"reduction": "none", "ignore_index": 1}, {"label_smoothing": 0.2}], ids=str
)
def test_logits(options, shape, write, order):
    def run(nn):
        leaf = torch.randn(shape, requires_grad=True)
        target = torch.randint(3, (shape[0], *shape[2:]))
        loss = nn.CrossEntropyLoss(torch.rand(7), **options)(logits := leaf * 2, target).sum()
        write(logits[:, :2])
        return compute_gradients(loss, [leaf], order)

    assert_matches_stock(run)


@pytest.mark.no_launch_threshold
def test_masked_logits_have_a_finite_second_derivative():
    def run(nn):
        leaf = torch.randn(5, 7, requires_grad=True)
        logits = leaf + torch.tensor([0, 0, 0, 0, -30, -200, -torch.inf])
        return compute_gradients(nn.CrossEntropyLoss()(logits, torch.arange(5)), [leaf], 2)

    assert_matches_stock(run)
