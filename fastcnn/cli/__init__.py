"""The `fastcnn` command."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence

import torch

from ..version import __version__
from . import bench, check, evaluate, export, predict, train

COMMANDS = {
    "train": train,
    "evaluate": evaluate,
    "predict": predict,
    "export": export,
    "bench": bench,
    "check": check,
}

_EXIT_ERROR = 2
_EXIT_SIGINT, _EXIT_SIGPIPE = 130, 141  # 128 plus the signal number, as shells report it.


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="fastcnn", description="Faster CNN layers for PyTorch.")
    parser.add_argument("--version", action="version", version=f"fastcnn {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        command.configure_parser(
            commands.add_parser(
                name,
                help=command.__doc__,
                description=command.__doc__,
                formatter_class=argparse.RawDescriptionHelpFormatter,
            )
        )
    arguments = parser.parse_args(argv)

    def print_diagnostic(severity: str, message: object) -> None:
        print(f"fastcnn {arguments.command}: {severity}: {message}", file=sys.stderr)

    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print_diagnostic("warning", message)
            return COMMANDS[arguments.command].run_command(arguments)
    except BrokenPipeError:  # As with `| head`. Redirect stdout, which Python flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _EXIT_SIGPIPE
    except (MemoryError, torch.OutOfMemoryError) as error:
        print_diagnostic("error", f"out of memory; try a smaller batch or image. {error}")
        return _EXIT_ERROR
    except (ValueError, OSError, ModuleNotFoundError) as error:
        print_diagnostic("error", error)
        return _EXIT_ERROR
    except KeyboardInterrupt:
        return _EXIT_SIGINT
