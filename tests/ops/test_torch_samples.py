"""Importing torch's sample databases freezes its backend flags, so they get their own process."""

import subprocess
import sys
from pathlib import Path

from tests.support.subprocess_suite import assert_suite_passed


def test_torchs_own_samples_and_error_inputs():
    samples = Path(__file__).with_name("torch_samples.py")
    command = [sys.executable, "-m", "pytest", "-q", "-ra", "--tb=short", str(samples)]
    done = subprocess.run(command, cwd=samples.parents[2], capture_output=True, text=True)
    assert_suite_passed(done)
