"""Write a saved model, with its preprocessing, as a file that runs without fastcnn."""

from argparse import ArgumentParser, Namespace

from .. import cnn
from ..data.names import escape_unprintable
from . import argument_types


def configure_parser(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=argument_types.MODEL_HELP)
    parser.add_argument("output", metavar="FILE", help="a name that ends in .onnx or .pt2")


def run_command(arguments: Namespace) -> int:
    cnn.load(arguments.model, device="cpu").export(arguments.output)
    print(f"Exported the model to {escape_unprintable(arguments.output)}")
    return 0
