"""LeNet on the CUDA kernels alone. Needs the emulator: test_kernels.py starts it."""

import pytest
import torch

import fastcnn
from fastcnn import dispatch, nn


def make_lenet(nn):
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU()),
        nn.Linear(84, 10),
    )


def train_lenet(nn):
    torch.manual_seed(0)
    net, criterion = make_lenet(nn), nn.CrossEntropyLoss()
    images, labels = torch.randn(6, 1, 28, 28), torch.randint(10, (6,))
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    losses = []
    for _ in range(8):
        optimizer.zero_grad()
        loss = criterion(net(images), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def test_lenet_matches_reference_losses(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    dispatch.clear()
    with fastcnn.use_backend("cuda"):
        losses = train_lenet(nn)
    assert losses == pytest.approx(train_lenet(torch.nn), rel=1e-5)
    assert losses[-1] < 0.9 * losses[0]

    plans = dispatch.plans()
    assert {plan.problem.op_name for plan in plans} == {"conv", "linear", "loss"}
    for plan in plans:
        assert {name.split("/")[0] for name in plan.kernel_names} == {"cuda"}
