"""Print a saved model's loss, accuracy, per-class scores and confusion matrix."""

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path

from .. import cnn, data
from ..data import directories, download
from ..data.names import escape_unprintable
from . import argument_types


def configure_parser(parser: ArgumentParser) -> None:
    argument_types.add_model_arguments(parser)
    add = parser.add_argument
    add(
        "data",
        metavar="DATA",
        help="as `fastcnn train --data`; of several splits, the held-out one is used",
    )
    add("--nested", action="store_true", help="DATA holds classes, even if they look like splits")


def run_command(arguments: Namespace) -> int:
    net = cnn.load(arguments.model, device=arguments.device)
    net.allow_dark_files |= arguments.allow_dark_files
    source = os.path.expanduser(arguments.data)
    examples: data.Split | data.Folder
    if download.is_idx_source(source):
        dataset = data.load(source)
        examples = dataset.test or dataset.train
    else:
        directory = Path(source)
        if not arguments.nested and (
            held_out := directories.find_training_directories(directory)[1]
        ):
            print(f"Evaluating on {escape_unprintable(directory := held_out)}")
        channels, *size = net.get_file_shape()
        examples = data.folder(directory, size, channels=channels, nested=arguments.nested)
    print(net.evaluate(examples, batch_size=arguments.batch_size, layout="NCHW"))
    return 0
