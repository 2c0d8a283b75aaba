"""Small networks with their training recipes, built from `torch.nn` or from `fastcnn.nn`."""

from dataclasses import dataclass, replace
from types import ModuleType

import torch

from .layers import AvgPool, Conv, Dense, Dropout, Layer, MaxPool, Shape, build_sequential


def _make_conv(filters: int, kernel: int, padding: int = 0, stride: int = 1) -> Conv:
    return Conv(filters, kernel, stride, padding, activation="relu")


def _make_dense(units: int) -> Dense:
    return Dense(units, "relu")


@dataclass(frozen=True)
class Network:
    """A classifier's hidden layers and its training hyperparameters."""

    layers: tuple[Conv | MaxPool | AvgPool | Dropout | Dense, ...]
    optimizer: str = "adam"
    lr: float = 1e-3
    batch_size: int = 64
    epochs: int = 10
    image: Shape = (1, 28, 28)
    xavier: bool = False  # Xavier uniform weights and zero biases, instead of torch's defaults.
    normalize: tuple[float, float] | bool = False  # A mean and a std, on the 0-to-1 scale.

    def list_layers(self, class_count: int = 10) -> list[Layer]:
        """Returns the hidden layers and the output layer, for `fastcnn.CNN`."""
        init = "xavier" if self.xavier else None
        return [
            replace(layer, init=init) if isinstance(layer, Conv | Dense) else layer
            for layer in (*self.layers, Dense(class_count))
        ]

    def build(
        self, nn: ModuleType, image: Shape | None = None, class_count: int = 10
    ) -> torch.nn.Sequential:
        """Returns the network as an `nn.Sequential` that maps images to logits."""
        return build_sequential(self.list_layers(class_count), nn, image or self.image)


_MAX_POOL, _AVG_POOL = MaxPool(2, 2), AvgPool(2, 2)

TUTORIAL = {
    "lenet": Network(
        (
            _make_conv(6, 5),
            _MAX_POOL,
            _make_conv(16, 3),
            _MAX_POOL,
            _make_dense(120),
            _make_dense(84),
        ),
        optimizer="sgd",
        lr=0.1,
        batch_size=256,
        xavier=True,
        normalize=(0.31, 0.31),
    ),
    "two-conv": Network(
        (_make_conv(32, 3, padding=1), _make_conv(16, 3, padding=1)), batch_size=256, epochs=25
    ),
    "avg-pool": Network(
        (_make_conv(16, 2), _AVG_POOL, _make_conv(8, 2), _make_dense(20)),
        optimizer="adamax",
        lr=0.01,
        batch_size=125,
        epochs=3,
    ),
    "mean-pool": Network(
        (
            _make_conv(16, 2, padding=1),
            _AVG_POOL,
            _make_conv(8, 2, padding=1),
            _AVG_POOL,
            _make_dense(20),
        ),
        lr=0.01,
        batch_size=100,
        epochs=1,
    ),
    "dropout": Network(
        (_make_conv(32, 5), _MAX_POOL, Dropout(0.2), _make_dense(128)), batch_size=200
    ),
    "wide": Network(
        (_make_conv(32, 3), _make_conv(64, 3), _MAX_POOL, _make_dense(128)), batch_size=200
    ),
}

_OVERLAPPING_POOL = MaxPool(3, 2)

# Other input shapes, so that the benchmark covers more than 28x28 grayscale images.
OTHER = {
    "colour": Network(
        (
            _make_conv(16, 3, padding=1),
            _MAX_POOL,
            _make_conv(32, 3, padding=1),
            _MAX_POOL,
            _make_dense(64),
        ),
        image=(3, 32, 32),
        batch_size=128,
    ),
    "non-square": Network(
        (
            _make_conv(8, 3),
            _MAX_POOL,
            _make_conv(16, 3),
            _MAX_POOL,
            _make_conv(24, 3),
            _MAX_POOL,
            _make_dense(48),
        ),
        image=(1, 40, 101),
    ),
    "photos": Network(
        (
            _make_conv(16, 3, 1),
            _MAX_POOL,
            _make_conv(32, 3, 1),
            _MAX_POOL,
            _make_conv(64, 3, 1),
            _MAX_POOL,
            _make_dense(128),
        ),
        image=(3, 180, 180),
        batch_size=32,
    ),
    "odd-batch": Network(
        (_make_conv(10, 5), _MAX_POOL, _make_conv(20, 5), _MAX_POOL, _make_dense(50)),
        image=(3, 31, 31),
        batch_size=37,
    ),
    "strided": Network(
        (
            _make_conv(16, 5, padding=2, stride=2),
            _make_conv(32, 3, padding=1, stride=2),
            _MAX_POOL,
            _make_dense(64),
        ),
        image=(3, 64, 64),
    ),
    "overlapping": Network(
        (
            _make_conv(16, 5, padding=2),
            _OVERLAPPING_POOL,
            _make_conv(32, 3, padding=1),
            _OVERLAPPING_POOL,
            _make_dense(64),
        ),
        image=(3, 32, 32),
        batch_size=100,
    ),
}
