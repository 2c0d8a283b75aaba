"""Trains and saves a classifier from a directory with a subdirectory of photos for each class."""

import argparse

import fastcnn
from fastcnn.layers import Conv, Dense, Dropout, Flatten, MaxPool

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("directory")
parser.add_argument("--epochs", type=int, default=25)
parser.add_argument("--save", default="photos.safetensors")
arguments = parser.parse_args()

photos = fastcnn.data.folder(arguments.directory, size=64)
layers = [
    Conv(32, 5, activation="relu"),
    MaxPool(2),
    Dropout(0.2),
    Flatten(),
    Dense(128, activation="relu"),
    Dense(len(photos.classes), activation="softmax"),
]
net = fastcnn.CNN(layers, normalize=True, seed=0)
net.fit(
    photos,
    epochs=arguments.epochs,
    batch_size=32,
    validation=0.2,
    early_stopping=5,
    augment=fastcnn.data.Augment(flip=True, shear=0.2, zoom=0.2),
)
net.save(arguments.save)

# The file holds the layers, the class names, the image size and the normalization.
print(fastcnn.load(arguments.save).predict(photos.paths[:3]))
