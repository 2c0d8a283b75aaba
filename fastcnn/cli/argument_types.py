"""The argparse `type=` functions and the arguments that the commands share."""

import math
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable

import torch

from ..backends import gpu

MODEL_HELP = "from `fastcnn train --save` or CNN.save"


def add_device_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--device", type=parse_device, default="auto", help="default: the GPU if there is one"
    )


def add_model_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("--batch-size", type=parse_count, default=256)
    add_dark_files_argument(parser)
    add_device_argument(parser)


def add_dark_files_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--allow-dark-files",
        action="store_true",
        help="16-bit files whose values fit in fewer bits are dark, and not of a lower bit depth",
    )


def parse_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text!r} is not an integer above 0")
    return int(text)


def parse_positive_float(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ArgumentTypeError(f"{text!r} is not a number above 0")
    return float(text)


def parse_fraction(text: str) -> float:
    if not 0 <= float(text) < 1:
        raise ArgumentTypeError(f"{text!r} is not at least 0 and below 1")
    return float(text)


def make_list_parser(choices: tuple[str, ...]) -> Callable[[str], tuple[str, ...]]:
    def parse_list(text: str) -> tuple[str, ...]:
        items = tuple(dict.fromkeys(text.split(",")))
        if not set(items) <= set(choices):
            raise ArgumentTypeError(f"{text!r} is not a list from {','.join(choices)}")
        return items

    return parse_list


def parse_device(text: str) -> torch.device:
    """Parses "cpu", "cuda", "cuda:N" or "auto", which selects the GPU if there is one."""
    gpu_count = torch.cuda.device_count() if gpu.is_available() else 0
    available_devices = [
        "cpu",
        *(["cuda"] if gpu_count else []),
        *(f"cuda:{index}" for index in range(gpu_count)),
    ]
    if text == "auto":
        text = "cuda" if gpu_count else "cpu"
    if text not in available_devices:
        raise ArgumentTypeError(
            f"there is no device {text!r}: choose from {', '.join(available_devices)}"
        )
    return torch.device(text)
