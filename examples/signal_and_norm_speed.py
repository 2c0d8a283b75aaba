"""Benchmarks `accelerate` against stock eager on 1-D networks and on group and instance norm.

Each value is the median time of a forward and a backward pass on the CPU.
"""

import argparse
import copy
import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

import fastcnn
from fastcnn import timing

Network = tuple[nn.Module, Tensor]  # With its input.


def make_block(
    channels: int, filters: int, size: int, stride: int = 1, dilation: int = 1
) -> nn.Module:
    conv = nn.Conv1d(channels, filters, size, stride, dilation * (size // 2), dilation, bias=False)
    return nn.Sequential(conv, nn.BatchNorm1d(filters), nn.ReLU())


def make_classifier(layers: list[nn.Module], width: int, input_shape: tuple[int, ...]) -> Network:
    head = nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(width, 10)
    return nn.Sequential(*layers, *head), torch.randn(input_shape)


def make_ecg_network() -> Network:
    layers: list[nn.Module] = []
    for channels, filters, size in (1, 16, 7), (16, 32, 5), (32, 64, 3):
        layers += nn.Conv1d(channels, filters, size, padding="same"), nn.ReLU(), nn.MaxPool1d(2)
    return make_classifier(layers[:-1], 64, (64, 1, 1000))


def make_audio_network() -> Network:
    layers: list[nn.Module] = []
    for arguments in (1, 32, 80, 16), (32, 32, 3), (32, 64, 3), (64, 64, 3):
        layers += make_block(*arguments), nn.MaxPool1d(4)
    return make_classifier(layers, 64, (64, 1, 8000))


def make_dilated_network() -> Network:
    blocks = [make_block(32, 32, 3, dilation=dilation) for dilation in (2, 4, 8, 16)]
    return make_classifier([make_block(8, 32, 3), *blocks], 32, (32, 8, 512))


def make_separable_network() -> Network:
    layers = [make_block(64, 128, 1)]
    for size in 11, 33:
        depthwise = nn.Conv1d(128, 128, size, padding="same", groups=128, bias=False)
        layers += depthwise, make_block(128, 128, 1)
    return make_classifier(layers, 128, (16, 64, 400))


def make_wide_network() -> Network:
    blocks = [make_block(3, 128, 7), make_block(128, 256, 5), make_block(256, 128, 3)]
    return make_classifier(blocks, 128, (16, 3, 256))


class TextClassifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(5000, 128)
        self.convs = nn.ModuleList(nn.Conv1d(128, 100, size) for size in (3, 4, 5))
        self.linear = nn.Linear(300, 10)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens).transpose(1, 2)
        features = [conv(x).relu() for conv in self.convs]
        maxima = [torch.max_pool1d(y, y.size(2)).squeeze(2) for y in features]
        return self.linear(torch.cat(maxima, 1))


def make_norm_network(make_norm: Callable[[int], nn.Module]) -> Network:
    layers: list[nn.Module] = []
    for channels, filters in (3, 32), (32, 32), (32, 64), (64, 64):
        layers += nn.Conv2d(channels, filters, 3, padding=1), make_norm(filters), nn.SiLU()
    return nn.Sequential(*layers), torch.randn(8, 3, 64, 64)


NETWORKS: dict[str, Callable[[], Network]] = {
    "ecg": make_ecg_network,
    "audio": make_audio_network,
    "dilated": make_dilated_network,
    "separable": make_separable_network,
    "wide": make_wide_network,
    "text": lambda: (TextClassifier(), torch.randint(5000, (50, 60))),
    "group-norm": lambda: make_norm_network(functools.partial(nn.GroupNorm, 8)),
    "instance-norm": lambda: make_norm_network(functools.partial(nn.InstanceNorm2d, affine=True)),
}


def run_step(model: nn.Module, x: Tensor) -> None:
    model.zero_grad()
    model(x).square().mean().backward()


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("networks", nargs="*", choices=list(NETWORKS), help="default: all")
for name in parser.parse_args().networks or NETWORKS:
    model, x = NETWORKS[name]()
    models = {"stock": model, "fastcnn": fastcnn.accelerate(copy.deepcopy(model))}
    candidates = {
        key: timing.Candidate(functools.partial(run_step, each, x)) for key, each in models.items()
    }
    stock, accelerated = timing.time_interleaved(candidates, x.device, budget=1).values()
    print(
        f"{name:14} stock {stock * 1e3:7.1f} ms  fastcnn {accelerated * 1e3:7.1f} ms"
        f" {stock / accelerated:6.2f}x",
        flush=True,
    )
