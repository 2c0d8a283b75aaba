"""Builds csrc/cuda against the shim, once for each sanitizer."""

import fcntl
import functools
import re
import subprocess
import sysconfig
from pathlib import Path

import ninja
import pybind11

TEST_DIRECTORY = Path(__file__).resolve().parent
ROOT = TEST_DIRECTORY.parents[2]
SOURCE_DIRECTORY = ROOT / "csrc" / "cuda"
BUILD_DIRECTORY = ROOT / "build" / "cuda_emulation"

SANITIZERS = {
    "none": "",
    "address": "-g1 -fsanitize=address,undefined -fno-sanitize-recover=all",
    "thread": "-g1 -fsanitize=thread",
}


@functools.cache
def _list_toolkit_includes():
    """nvcc may be a wrapper script, so the include paths are read from its dry run."""
    command = ["nvcc", "--dryrun", "-E", "-x", "cu", "/dev/null"]
    dry_run = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    lines = "".join(re.findall(r"^#\$ (?:SYSTEM_)?INCLUDES=.*", dry_run, re.MULTILINE))
    return re.findall(r'"(?:-I)?(/[^"]+)"', lines)


def _get_library_path(sanitizer):
    return BUILD_DIRECTORY / sanitizer / "_cuda.so"


def _write_build_rules(writer):
    system = [*_list_toolkit_includes(), pybind11.get_include(), sysconfig.get_path("include")]
    common = (
        "-std=c++17 -fPIC -fvisibility=hidden -fno-strict-aliasing -DFASTCNN_HOST_EMULATION "
        f"-I{TEST_DIRECTORY / 'shim'} -I{SOURCE_DIRECTORY} "
        + " ".join(f"-isystem {path}" for path in system)
    )
    command = f"g++ {common} $flags -MMD -MF $out.d -c $in -o $out"
    writer.rule("compile", command, depfile="$out.d", deps="gcc")
    writer.rule("link", "g++ -shared $flags $in -o $out")

    def compile_all(sources, directory, flags):
        objects = [
            str(BUILD_DIRECTORY / directory / f"{source.relative_to(ROOT)}.o") for source in sources
        ]
        for source, output in zip(sources, objects, strict=True):
            writer.build(output, "compile", str(source), variables={"flags": flags})
        return objects

    shim = compile_all(
        sorted(TEST_DIRECTORY.glob("shim/*.cpp")), "shared", "-O2 -fcf-protection=none"
    )
    bindings = compile_all(sorted(SOURCE_DIRECTORY.glob("*.cpp")), "shared", "")
    kernels = sorted([*SOURCE_DIRECTORY.rglob("*.cu"), *TEST_DIRECTORY.glob("*.cu")])
    for sanitizer, flags in SANITIZERS.items():
        objects = compile_all(kernels, sanitizer, f"{flags} -include cuda_runtime.h -x c++")
        inputs = objects + shim + bindings
        writer.build(str(_get_library_path(sanitizer)), "link", inputs, variables={"flags": flags})


def build_library(sanitizer):
    """Brings one build up to date, and returns the extension module's path."""
    BUILD_DIRECTORY.mkdir(parents=True, exist_ok=True)
    with open(BUILD_DIRECTORY / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with open(BUILD_DIRECTORY / "build.ninja", "w") as file:
            _write_build_rules(ninja.Writer(file))
        command = [
            Path(ninja.BIN_DIR) / "ninja",
            "--quiet",
            "-C",
            BUILD_DIRECTORY,
            _get_library_path(sanitizer),
        ]
        subprocess.run(command, check=True)
    return _get_library_path(sanitizer)
