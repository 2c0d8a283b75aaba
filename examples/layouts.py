"""Trains on the same images in channels-first and channels-last layout, with the same result."""

import argparse

import torch

import fastcnn
from fastcnn.layers import Conv, Dense

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", help="fashion-mnist, mnist or a directory (default: a sample)")
parser.add_argument("--epochs", type=int, default=3)
arguments = parser.parse_args()

train, _ = fastcnn.data.load(arguments.data) if arguments.data else fastcnn.data.sample()
layers = [
    Conv(32, 3, padding="same", activation="relu"),
    Conv(16, 3, padding="same", activation="relu"),
    Dense(10),
]

# An array's axes and a module's memory format are separate choices. `fit` finds the channel axis
# by its size. The memory format changes only how the kernels lay out their tensors.
for name, images, memory_format in (
    ("channels-first", train.images, torch.contiguous_format),
    ("channels-last", train.images.permute(0, 2, 3, 1).numpy(), torch.channels_last),
):
    net = fastcnn.CNN(layers, input_shape=images.shape[1:], seed=0)
    net.module.to(memory_format=memory_format)
    history = net.fit(
        images, train.labels, epochs=arguments.epochs, batch_size=256, validation=0.2, verbose=False
    )
    print(f"{name:14}  {tuple(images.shape)}  {history[-1]}")
