"""Runs a script or a module under the emulator."""

import argparse
import os
import runpy
import sys

from . import emulator
from .build import SANITIZERS, build_library

parser = argparse.ArgumentParser(prog="python -m tests.kernels.cuda_emulation")
parser.add_argument("--sanitizer", choices=SANITIZERS, default="none")
parser.add_argument("--library", help="a finished build, whose sanitizer is already loaded")
parser.add_argument("-m", dest="is_module", action="store_true", help="the program is a module")
parser.add_argument("program", nargs=argparse.REMAINDER)
options = parser.parse_args()

if options.library is None:
    # A sanitizer's runtime must be loaded first, so re-execute with LD_PRELOAD.
    library = str(build_library(options.sanitizer))
    command = [sys.executable, "-m", __package__, "--library", library, *sys.argv[1:]]
    os.execve(sys.executable, command, emulator.make_environment(options.sanitizer))

del os.environ["LD_PRELOAD"]
emulator.install_library(options.library)
sys.argv = options.program
if options.is_module:
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
else:
    runpy.run_path(sys.argv[0], run_name="__main__")
