"""Stock and fastcnn nets, trained side by side from the same weights."""

import pytest
import torch

from fastcnn import dispatch, nn
from tests.support.model_pairs import (
    assert_same_step,
    list_planned_ops,
    list_planned_problems,
    make_classifier,
    make_images,
    make_model_pair,
)

pytestmark = pytest.mark.no_launch_threshold

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def make_lenet(nn):
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 3), nn.MaxPool2d(2), nn.ReLU(inplace=True)),
        *(nn.Flatten(), nn.Linear(64, 24), nn.ReLU(), nn.Linear(24, 4)),
    )


def make_avg_pool_net(nn):
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 2, padding=1), nn.ReLU(), nn.AvgPool2d(2)),
        *(nn.Conv2d(8, 8, 2), nn.ReLU(), nn.Flatten(), nn.Linear(392, 4)),
    )


def make_batch_norm_net(nn):
    return nn.Sequential(
        nn.Sequential(nn.Conv2d(1, 8, 3, 2, 1), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
        nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.Conv2d(8, 12, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(12, 4)),
    )


@pytest.fixture(autouse=True)
def full_precision():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def train_model(nn, build, device, layout):
    torch.manual_seed(0)
    net = build(nn).to(device, memory_format=layout)
    labels = torch.randint(4, (20, 17))
    batches = torch.randn(4, 1, 16, 16)[labels] + 0.5 * torch.randn(20, 17, 1, 16, 16)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.8)
    criterion, losses = nn.CrossEntropyLoss(), []
    for x, y in zip(batches.to(device), labels.to(device), strict=True):
        optimizer.zero_grad()
        loss = criterion(net(x), y)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("build", "ops"),
    [
        (make_lenet, "conv+max conv+max linear+relu linear loss"),
        (make_avg_pool_net, "conv+avg conv+relu linear loss"),
        (make_batch_norm_net, "conv max_pool+relu conv norm conv+relu avg_pool linear loss"),
    ],
)
def test_losses_match_torch(build, ops, layout, device):
    expected = train_model(torch.nn, build, device, layout)
    dispatch.clear()
    losses = train_model(nn, build, device, layout)
    assert " ".join(list_planned_ops()).replace("conv_bn_training", "conv norm") == ops
    assert losses == pytest.approx(expected, rel=1e-3)
    assert losses[-1] < 0.9 * losses[0]


@pytest.mark.gpu
def test_gpu_convs_exchange_channels_last_tensors():
    reference, optimized = (net.cuda() for net in make_model_pair(make_classifier))
    for end in (6, 10):
        assert_same_step(reference[:end], optimized[:end], make_images().cuda())
        assert [p.output_channels_last for p in list_planned_problems() if p.op_name == "conv"] == [
            True,
            False,
        ]


@pytest.mark.gpu
def test_gpu_replica():
    reference, optimized = (net.cuda() for net in make_model_pair(make_classifier))
    (replica,) = nn.parallel.replicate(optimized, [0])
    dispatch.clear()
    for net in (reference, replica):
        net(make_images().cuda()).sum().backward()
    assert list_planned_ops() == ["conv+max", "conv+avg", "linear+relu", "linear"]
    torch.testing.assert_close(optimized[0].weight.grad, reference[0].weight.grad)
