"""Print the most probable class of each image, with its probability."""

from argparse import ArgumentParser, Namespace

from .. import cnn
from ..data.directories import image_files
from ..data.names import escape_unprintable
from . import argument_types


def configure_parser(parser: ArgumentParser) -> None:
    parser.epilog = (
        "Each line is a path, then a class and its probability, separated by tabs.\n"
        "A multi-label model prints each label whose probability is above 0.5.\n"
        "In segmentation a class's probability is its mean over the pixels.\n"
        "For a regression the line is a path, then the outputs."
    )
    argument_types.add_model_arguments(parser)
    add = parser.add_argument
    add("paths", nargs="+", metavar="PATH", help="an image, or a directory to search for images")
    add("--top", type=argument_types.parse_count, metavar="N", help="print the N most probable")


def run_command(arguments: Namespace) -> int:
    net = cnn.load(arguments.model, device=arguments.device)
    net.allow_dark_files |= arguments.allow_dark_files
    files = image_files(arguments.paths)
    if not files:
        raise ValueError(
            f"there are no images in {', '.join(map(escape_unprintable, arguments.paths))}"
        )
    predict = net.predict_proba if net.classifies else net.predict
    for file, row in zip(files, predict(files, batch_size=arguments.batch_size), strict=True):
        if net.classifies:
            names = net.classes or range(len(row))
            row = row.reshape(len(row), -1).mean(1)
            count = arguments.top or ((row > 0.5).sum() if net.is_multi_label else 1)
            top_indices = (-row).argsort(kind="stable")[:count]
            cells = [
                f"{escape_unprintable(names[index])}\t{row[index]:.4f}" for index in top_indices
            ]
        else:
            cells = [f"{value:.6g}" for value in row.ravel()]
        print(escape_unprintable(file), *cells, sep="\t")
    return 0
