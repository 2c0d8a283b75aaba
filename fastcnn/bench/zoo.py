"""Models written in plain torch, as users write them, for benchmarking `accelerate`."""

import functools
import importlib
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import networks

_POOLS: dict[type, Callable[..., Tensor]] = {
    networks.MaxPool: F.max_pool2d,
    networks.AvgPool: F.avg_pool2d,
}


class Handwritten(nn.Module):
    """A small network whose `forward` uses functional ops for all layers without weights."""

    def __init__(self, network: networks.Network, image: networks.Shape) -> None:
        super().__init__()
        self.recipe = network.layers
        layers = network.build(nn, image)
        self.weighted_layers = nn.ModuleList(
            m for m in layers if isinstance(m, nn.Conv2d | nn.Linear)
        )

    def forward(self, x: Tensor) -> Tensor:
        weighted_layers = iter(self.weighted_layers)
        for layer in self.recipe:
            if isinstance(layer, networks.Conv):
                x = F.relu(next(weighted_layers)(x))
            elif isinstance(layer, networks.Dense):
                x = F.relu(next(weighted_layers)(torch.flatten(x, 1)))
            elif isinstance(layer, networks.Dropout):
                x = F.dropout(x, layer.p, self.training)
            else:
                x = _POOLS[type(layer)](x, layer.size, layer.stride)
        return next(weighted_layers)(torch.flatten(x, 1))


def _build_double_conv(in_channels: int, out_channels: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for width in (in_channels, out_channels):
        conv = nn.Conv2d(width, out_channels, 3, padding=1, bias=False)
        layers += [conv, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)


class UNet(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        widths = width, 2 * width
        self.stem = _build_double_conv(3, width)
        self.down = nn.ModuleList(_build_double_conv(w, 2 * w) for w in widths)
        self.upsample = nn.ModuleList(nn.ConvTranspose2d(2 * w, w, 2, 2) for w in widths[::-1])
        self.up = nn.ModuleList(_build_double_conv(2 * w, w) for w in widths[::-1])
        self.head = nn.Conv2d(width, 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        x, skips = self.stem(x), []
        for block in self.down:
            skips.append(x)
            x = block(F.max_pool2d(x, 2))
        for upsample, block in zip(self.upsample, self.up, strict=True):
            x = block(torch.cat([skips.pop(), upsample(x)], dim=1))
        return self.head(x)


class DCGAN(nn.Module):
    """A generator of 32x32 images, followed by its discriminator."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.generator = nn.Sequential(nn.ConvTranspose2d(100, 4 * width, 4, bias=False))
        for in_channels, out_channels in ((4 * width, 2 * width), (2 * width, width), (width, 3)):
            conv = nn.ConvTranspose2d(in_channels, out_channels, 4, 2, 1, bias=False)
            self.generator.extend([nn.BatchNorm2d(in_channels), nn.ReLU(True), conv])
        self.discriminator = nn.Sequential(nn.Conv2d(3, width, 4, 2, 1), nn.LeakyReLU(0.2, True))
        for in_channels in (width, 2 * width):
            self.discriminator.append(nn.Conv2d(in_channels, 2 * in_channels, 4, 2, 1, bias=False))
            self.discriminator.extend([nn.BatchNorm2d(2 * in_channels), nn.LeakyReLU(0.2, True)])
        self.discriminator.append(nn.Conv2d(4 * width, 1, 4))

    def forward(self, noise: Tensor) -> Tensor:
        return self.discriminator(self.generator(noise).tanh()).view(-1, 1)


class DQN(nn.Module):
    """Maps four stacked 84x84 frames to one value per action."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(4, 32, 8, 4)
        self.conv2 = nn.Conv2d(32, 64, 4, 2)
        self.conv3 = nn.Conv2d(64, 64, 3)
        self.hidden = nn.Linear(64 * 7 * 7, 512)
        self.head = nn.Linear(512, 6)

    def forward(self, x: Tensor) -> Tensor:
        x = F.relu(self.conv3(F.relu(self.conv2(F.relu(self.conv1(x))))))
        return self.head(F.relu(self.hidden(x.reshape(x.size(0), -1))))


def _build_torchvision_model(name: str, **options: object) -> nn.Module:
    return importlib.import_module("torchvision").models.get_model(name, num_classes=10, **options)


def _build_vgg() -> nn.Module:
    """VGG-11 with a global pool and one linear layer as its head."""
    features = _build_torchvision_model("vgg11_bn").get_submodule("features")
    return nn.Sequential(features, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10))


def _build_timm_resnet() -> nn.Module:
    return importlib.import_module("timm").create_model("resnet18", num_classes=10)


def _build_hugging_face_resnet() -> nn.Module:
    transformers = importlib.import_module("transformers")
    return transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=10))


class ModelSpec(NamedTuple):
    build: Callable[[], nn.Module]
    image: networks.Shape = (3, 128, 128)


def _make_torchvision_spec(name: str, **options: object) -> ModelSpec:
    return ModelSpec(functools.partial(_build_torchvision_model, name, **options))


MODELS = {
    "resnet18": _make_torchvision_spec("resnet18"),
    "vgg11_bn": ModelSpec(_build_vgg, (3, 64, 64)),
    "mobilenet_v2": _make_torchvision_spec("mobilenet_v2"),
    "alexnet": _make_torchvision_spec("alexnet"),
    "squeezenet1_1": _make_torchvision_spec("squeezenet1_1"),
    "densenet121": _make_torchvision_spec("densenet121"),
    "googlenet": _make_torchvision_spec("googlenet", aux_logits=False, init_weights=False),
    "efficientnet_b0": _make_torchvision_spec("efficientnet_b0"),
    "timm-resnet18": ModelSpec(_build_timm_resnet),
    "hf-resnet50": ModelSpec(_build_hugging_face_resnet),
    "unet": ModelSpec(UNet, (3, 64, 64)),
    "dcgan": ModelSpec(DCGAN, (100, 1, 1)),
    "dqn": ModelSpec(DQN, (4, 84, 84)),
}
