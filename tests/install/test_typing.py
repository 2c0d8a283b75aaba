"""Editors see the names that fastcnn.nn takes from torch at run time, and fastcnn's lazy ones."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    "checker",
    [
        ["pyright", "--pythonpath", sys.executable],
        pytest.param(["mypy", "--python-executable", sys.executable], marks=pytest.mark.slow),
    ],
    ids=lambda checker: checker[0],
)
def test_a_type_checker_sees_every_kind_of_name(checker, package_without_kernels, tmp_path):
    pytest.importorskip(checker[0])
    assert (package_without_kernels / "fastcnn/py.typed").exists()
    program = shutil.copy(Path(__file__).with_name("typed_use.py"), tmp_path)
    # The second variable stops pyright from asking the network for a newer version.
    variables = {"PYTHONPATH": str(package_without_kernels), "PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}
    result = subprocess.run(
        [sys.executable, "-m", *checker, program],
        cwd=tmp_path,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
