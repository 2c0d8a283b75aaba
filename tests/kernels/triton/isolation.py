"""Runs a file of checks in a pytest process of its own.

Triton chooses between interpreting and compiling when a kernel is imported, and has one driver per
process. Such a file can also be run by hand: `TRITON_INTERPRET=1 pytest .../interpreted_checks.py`.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.subprocess_suite import assert_suite_passed

_DIRECTORY = Path(__file__).parent


def run_checks(name, config, **environment):
    pytest.importorskip("triton")
    options = ["--slow"] if config.getoption("--slow") else []
    # These files take the longest, and would otherwise end the run on one core.
    options += ["-n", "2", "--dist", "worksteal"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-ra", "--tb=short", *options, _DIRECTORY / name],
        cwd=config.rootpath,
        env={**os.environ, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert_suite_passed(done)
