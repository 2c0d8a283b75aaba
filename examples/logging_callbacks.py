"""Logs each epoch to a CSV file and to TensorBoard. It needs `pip install tensorboard`."""

import argparse
import csv
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

import fastcnn
from fastcnn.cnn import History
from fastcnn.layers import Conv, Dense, MaxPool

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--directory", type=Path, default="runs", help="for `tensorboard --logdir`")
parser.add_argument("--epochs", type=int, default=10)
arguments = parser.parse_args()


def write_csv(net: fastcnn.CNN, history: History) -> None:
    """Rewrites the whole history, so the file is also complete after a resumed run."""
    rows = [{"epoch": number, **epoch.logs} for number, epoch in enumerate(history, 1)]
    with (arguments.directory / "log.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[-1].keys())
        writer.writeheader()
        writer.writerows(rows)


def write_tensorboard(net: fastcnn.CNN, history: History) -> None:
    for name, value in history[-1].logs.items():
        summary_writer.add_scalar(name, value, len(history))
    summary_writer.flush()


train, test = fastcnn.data.sample()
net = fastcnn.CNN([Conv(8, 3, activation="relu"), MaxPool(2), Dense(10)], seed=0)
with SummaryWriter(arguments.directory) as summary_writer:
    net.fit(
        train, epochs=arguments.epochs, validation=test, callbacks=[write_csv, write_tensorboard]
    )
