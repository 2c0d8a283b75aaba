"""A copy of the sources to build in."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


class Sources:
    def __init__(self, directory):
        self.directory = directory
        self.built = directory / "built"
        self.programs = directory / "programs"
        self.programs.mkdir()
        skipped = shutil.ignore_patterns("__pycache__", "*.so")
        for name in ("csrc", "fastcnn", "triton_kernels"):
            shutil.copytree(ROOT / name, directory / name, symlinks=True, ignore=skipped)
        for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
            shutil.copy(ROOT / name, directory)

    def add_compiler(self, name, macros, compiles=False):
        """A program that defines these macros, and that either fails or writes empty outputs."""
        defines = "".join(f"#define {macro} {value}\\n" for macro, value in macros.items())
        compile_ = 'while [ "$1" != -o ]; do shift; done; : >"$2"'
        script = self.programs / name
        script.write_text(
            f'#!/bin/sh\ncase " $* " in *" -E "*) printf "{defines}"; exit;; esac\n'
            + (compile_ if compiles else "echo injected error >&2; exit 1")
        )
        script.chmod(0o755)

    def build(self, **variables):
        """Builds with no programs but those added."""
        return subprocess.run(
            [sys.executable, "setup.py", "--quiet", "build", "--build-lib", self.built],
            cwd=self.directory,
            env={"PATH": str(self.programs), "PYTHONPATH": os.pathsep.join(sys.path), **variables},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def list_modules(self):
        return sorted(path.name.split(".")[0] for path in self.built.glob("fastcnn/*.so"))


@pytest.fixture
def sources(tmp_path):
    return Sources(tmp_path)


@pytest.fixture(scope="session")
def package_without_kernels(tmp_path_factory):
    """A directory with the package as it is installed on a machine with no compiler."""
    sources = Sources(tmp_path_factory.mktemp("plain"))
    result = sources.build()
    assert result.returncode == 0, result.stdout
    return sources.built
