"""Starts the tests that need the emulator, each group in a process of its own."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.support.subprocess_suite import assert_suite_passed

from .build import ROOT, SOURCE_DIRECTORY, TEST_DIRECTORY

pytestmark = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs the toolkit's headers")

SLOW = pytest.mark.slow
NVCC_OPTIONS = "-std=c++17", "--expt-relaxed-constexpr", f"-I{SOURCE_DIRECTORY}"


def run_pytest(sanitizer, file, selection=""):
    emulated = [sys.executable, "-m", "tests.kernels.cuda_emulation", "--sanitizer", sanitizer]
    # A sanitizer's report would be lost with the process if pytest captured the descriptor.
    options = [
        "-q",
        "-ra",
        "--capture=sys",
        "--maxfail=5",
        "-p",
        "no:cacheprovider",
        "-k",
        selection,
    ]
    command = [*emulated, "-m", "pytest", TEST_DIRECTORY / file, *options]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert_suite_passed(process)


@pytest.mark.parametrize(
    ("sanitizer", "selection"),
    [
        ("none", "not sanitized"),
        ("address", "sanitized or misaligned or bad_target"),
        pytest.param("thread", "sanitized", marks=SLOW),
        pytest.param("address", "float32 or half_precision or tf32", marks=SLOW),
        pytest.param("thread", "half_precision or tf32 or misaligned", marks=SLOW),
    ],
)
def test_kernels(sanitizer, selection):
    run_pytest(sanitizer, "emulated_kernels.py", selection)


@SLOW
def test_turing_uses_float32_fma_instead_of_tf32_mma():
    options = *NVCC_OPTIONS, "-arch=sm_75", "--ptx"
    command = ["nvcc", *options, SOURCE_DIRECTORY / "conv" / "direct_wgrad.cu", "-o", "/dev/stdout"]
    ptx = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "fma.rn.f32" in ptx and "mma.sync" not in ptx


@SLOW
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize(
    ("source", "kernel_pattern", "kernel_count"),
    [("conv/direct_half.cu", "conv_half_", 8), ("gemm/linear.cu", "ward_kernel.*(half|bf)", 4)],
)
def test_half_tiles_use_their_instructions_without_spills(
    tmp_path, architecture, source, kernel_pattern, kernel_count
):
    cuobjdump = pytest.importorskip("triton").knobs.nvidia.cuobjdump.path
    cubin = tmp_path / "kernels.cubin"
    options = *NVCC_OPTIONS, f"-arch={architecture}", "--cubin"
    subprocess.run(["nvcc", *options, SOURCE_DIRECTORY / source, "-o", cubin], check=True)
    listing = subprocess.check_output([cuobjdump, "-sass", cubin], text=True)
    kernels = [
        code
        for code in listing.split("Function : ")[1:]
        if re.search(kernel_pattern, code.partition("\n")[0])
    ]
    assert len(kernels) == kernel_count
    for code in kernels:
        assert all(name in code for name in ("HMMA.16816.F32", "LDSM.16.M", "LDGSTS.E.BYPASS"))
        assert not re.search(r"TF32|\b(STL|LDL)\b", code)


def test_training():
    run_pytest("none", "emulated_training.py")


def test_execution_plans():
    run_pytest("none", "emulated_plans.py")
