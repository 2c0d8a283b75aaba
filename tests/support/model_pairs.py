"""Builds a model from torch's layers and from fastcnn's, and compares the two."""

import torch

from fastcnn import dispatch, nn


def make_model_pair(build):
    """`build` takes an `nn` namespace. Small integer weights make ReLU and pool masks exact."""
    reference, optimized = build(torch.nn), build(nn)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in reference.parameters():
            parameter.copy_(torch.randint(-2, 3, parameter.shape, generator=generator))
    optimized.load_state_dict(reference.state_dict())
    return reference, optimized


def make_conv_block(nn):
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.MaxPool2d(2))


def make_classifier(nn):
    return nn.Sequential(
        *make_conv_block(nn),
        nn.Conv2d(4, 5, 2, padding=1),
        nn.ReLU(),
        nn.AvgPool2d(2),
        nn.Flatten(),
        nn.Linear(30, 7),
        nn.ReLU(),
        nn.Linear(7, 3),
    )


def make_images(*shape):
    generator = torch.Generator().manual_seed(1)
    return torch.randint(-3, 4, shape or (2, 3, 10, 13), generator=generator).float()


def assert_close(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    tolerance = max(1e-5, 2 * torch.finfo(expected.dtype).eps)
    error = (actual.double() - expected.double()).norm()
    assert error <= tolerance * expected.double().norm()


def run_step(net, x):
    """The output, then the gradients of the input and the parameters."""
    x = x.detach().requires_grad_()
    y = net(x)
    return y, *torch.autograd.grad(y, [x, *net.parameters()], make_images(*y.shape).to(y))


def assert_same_step(reference, optimized, x=None):
    """Compares a step of each, and returns the ops that fastcnn ran."""
    x = make_images() if x is None else x
    expected = run_step(reference, x)
    dispatch.clear()
    actual = run_step(optimized, x)
    assert actual[0].stride() == expected[0].stride()
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert_close(actual_tensor, expected_tensor)
    return list_planned_ops()


def list_planned_problems():
    return [plan.problem for plan in dispatch.plans()]


def list_planned_ops():
    """The ops planned since `dispatch.clear()`, such as "conv+max" or "max_pool+relu"."""
    return [_get_op_name(problem) for problem in list_planned_problems()]


def _get_op_name(problem):
    if problem.op_name == "conv":
        return "conv" if problem.epilogue == "none" else f"conv+{problem.epilogue}"
    name = f"{problem.kind}_pool" if problem.op_name == "pool" else problem.op_name
    return f"{name}+relu" if getattr(problem, "relu", False) else name
