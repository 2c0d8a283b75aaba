"""The tutorial networks with their recipes: python examples/tutorial.py lenet"""

import argparse
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

import fastcnn
from fastcnn.layers import AvgPool, Conv, Dense, Dropout, Flatten, MaxPool

Recipe = tuple[fastcnn.CNN, dict[str, Any]]  # A model and the arguments for its `fit`.


def lenet() -> Recipe:
    layers = [
        Conv(6, 5, activation="relu", init="xavier"),
        MaxPool(2),
        Conv(16, 3, activation="relu", init="xavier"),
        MaxPool(2),
        Flatten(),
        Dense(120, activation="relu", init="xavier"),
        Dense(84, activation="relu", init="xavier"),
        Dense(10, init="xavier"),
    ]
    net = fastcnn.CNN(layers, normalize=(0.31, 0.31), seed=0)
    return net, {"optimizer": "sgd", "lr": 0.1, "batch_size": 256, "epochs": 10}


def two_conv() -> Recipe:
    layers = [
        Conv(32, 3, padding="same", activation="relu"),
        Conv(16, 3, padding="same", activation="relu"),
        Flatten(),
        Dense(10, activation="softmax"),
    ]
    return fastcnn.CNN(layers, seed=0), {"batch_size": 256, "epochs": 25}


def _make_avg_pool_features() -> list[fastcnn.layers.Layer]:
    return [Conv(16, 2, activation="relu"), AvgPool(2), Conv(8, 2, activation="relu"), Flatten()]


def avg_pool() -> Recipe:
    net = fastcnn.CNN([*_make_avg_pool_features(), Dense(20, activation="relu"), Dense(10)], seed=0)
    return net, {"optimizer": "adamax", "lr": 0.01, "batch_size": 125, "epochs": 3}


def avg_pool_small() -> Recipe:
    net = fastcnn.CNN([*_make_avg_pool_features(), Dense(10)], seed=0)
    return net, {"optimizer": "adamax", "lr": 0.01, "batch_size": 32, "epochs": 5}


def mean_pool() -> Recipe:
    layers = [
        Conv(16, 2, padding=1, activation="relu"),
        AvgPool(2),
        Conv(8, 2, padding=1, activation="relu"),
        AvgPool(2),
        Flatten(),
        Dense(20, activation="relu"),
        Dense(10),
    ]
    return fastcnn.CNN(layers, seed=0), {"lr": 0.01, "batch_size": 100, "epochs": 1}


def dropout() -> Recipe:
    layers = [
        Conv(32, 5, activation="relu"),
        MaxPool(2),
        Dropout(0.2),
        Flatten(),
        Dense(128, activation="relu"),
        Dense(10, activation="softmax"),
    ]
    return fastcnn.CNN(layers, seed=0), {"batch_size": 200, "epochs": 10}


class Wide(nn.Module):
    """Plain PyTorch, which `CNN` accelerates."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 32, 3), nn.Conv2d(32, 64, 3)
        self.hidden, self.head = nn.Linear(9216, 128), nn.Linear(128, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = F.max_pool2d(F.relu(self.conv2(F.relu(self.conv1(x)))), 2)
        return F.log_softmax(self.head(F.relu(self.hidden(x.flatten(1)))), dim=1)


def wide() -> Recipe:
    torch.manual_seed(0)
    return fastcnn.CNN(Wide(), seed=0), {"batch_size": 200, "epochs": 10}


RECIPES = {
    recipe.__name__.replace("_", "-"): recipe
    for recipe in (lenet, two_conv, avg_pool, avg_pool_small, mean_pool, dropout, wide)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=RECIPES)
    parser.add_argument("--data", help="fashion-mnist, mnist or a directory (default: a sample)")
    parser.add_argument("--epochs", type=int)
    arguments = parser.parse_args()

    train, test = fastcnn.data.load(arguments.data) if arguments.data else fastcnn.data.sample()
    net, recipe = RECIPES[arguments.name]()
    recipe["epochs"] = arguments.epochs or recipe["epochs"]
    net.summary(input_shape=(28, 28))
    net.fit(train.images, train.labels, validation=test, **recipe)
    print(net.evaluate(test or train))
