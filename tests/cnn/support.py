"""Small models and datasets for the tests of the high-level API."""

import numpy as np
import pytest
import torch
from PIL import Image

import fastcnn
from fastcnn.layers import BatchNorm, Conv, Dense, Dropout, Flatten, MaxPool

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SHAPE = (3, 8, 7)
SMALL_LAYERS = (Conv(4, 3, activation="relu"), MaxPool(2), Flatten(), Dense(3))
STOCHASTIC_LAYERS = (
    Conv(4, 3, bias=False),
    BatchNorm(activation="relu"),
    MaxPool(2),
    Dropout(0.3),
    Dense(3),
)
COLORS = {"red": (200, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 200)}


def make_examples(count=21):
    """Returns uint8 images and their labels. A label is the index of the brightest channel."""
    generator = torch.Generator().manual_seed(count)
    x = torch.randint(128, (count, *SHAPE), generator=generator, dtype=torch.uint8)
    y = torch.arange(count) % 3
    x[torch.arange(count), y] += 127
    return x, y


def make_net(model=SMALL_LAYERS, **options):
    return fastcnn.CNN(model, **{"input_shape": SHAPE, "seed": 0, "device": "cpu"} | options)


def fit_net(model=SMALL_LAYERS, device="cpu", **options):
    net = make_net(model, device=device)
    return net, net.fit(*make_examples(), **{"batch_size": 8, "verbose": False} | options)


def have_same_weights(first, second):
    pairs = zip(
        first.module.state_dict().values(), second.module.state_dict().values(), strict=True
    )
    return all(torch.equal(*pair) for pair in pairs)


def write_photos(root, classes=tuple(COLORS), count=5):
    noise = np.random.default_rng(0)
    for name in classes:
        (root / name).mkdir(parents=True)
        for index in range(count):
            pixels = COLORS[name] + noise.integers(30, size=(12 + index, 20 - index, 3))
            extension = ("png", "JPG", "bmp")[index % 3]
            Image.fromarray(pixels.astype(np.uint8)).save(root / name / f"{index}.{extension}")
    return root
