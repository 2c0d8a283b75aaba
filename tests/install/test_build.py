"""What the build does with each kind of compiler. `.ci/try-install` makes whole installs."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from fastcnn.backends import cpu

from .conftest import ROOT

GCC = {"__GNUC__": 11}
CLANG = {"__GNUC__": 4, "__clang_major__": 14}
NVCC = {**GCC, "__CUDACC_VER_MAJOR__": 12, "__CUDACC_VER_MINOR__": 6}


def test_supported_compilers_build_both_modules_and_a_later_build_drops_one(sources):
    sources.add_compiler("c++", CLANG, compiles=True)
    sources.add_compiler("nvcc", NVCC, compiles=True)
    assert sources.build().returncode == 0
    assert sources.list_modules() == ["_cpu", "_cuda", "_executor"]
    sources.add_compiler("nvcc", {**NVCC, "__CUDACC_VER_MINOR__": 5})
    result = sources.build()
    assert result.returncode == 0
    assert "without its cuda backend: nvcc 12.5 is older than 12.6" in result.stdout
    assert sources.list_modules() == ["_cpu", "_executor"]


@pytest.mark.parametrize(
    ("macros", "cause"),
    [
        ({"__GNUC__": 10}, "GCC 10 is older than 11"),
        ({**CLANG, "__clang_major__": 13}, "Clang 13 is older than 14"),
    ],
)
def test_an_old_compiler_is_skipped(sources, macros, cause):
    sources.add_compiler("c++", macros)
    result = sources.build()
    assert result.returncode == 0
    assert f"without its cpu backend: {cause}" in result.stdout
    assert sources.list_modules() == []


@pytest.mark.parametrize(("name", "macros"), [("c++", GCC), ("nvcc", NVCC)])
def test_a_failed_compile_fails_the_build(sources, name, macros):
    sources.add_compiler(name, macros)
    result = sources.build()
    assert result.returncode == 1
    assert "injected error" in result.stdout


def test_a_requested_module_is_never_skipped(sources):
    result = sources.build(FASTCNN_BUILD="cpu")
    assert result.returncode == 1
    assert "FASTCNN_BUILD asks for cpu, but c++ is not on the PATH" in result.stdout


@pytest.mark.parametrize(
    ("architectures", "expected"),
    [
        ("7.5 8.0 8.6 9.0 10.0 12.0+PTX", "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120 compute_120"),
        ("Volta;Ampere;8.0;Ampere+Tegra+PTX", "sm_80 sm_86 compute_86 sm_87 compute_87"),
        ("5.2 7.0+PTX 9.0a native", "sm_90a native"),
    ],
)
def test_torchs_architecture_lists_are_accepted(sources, architectures, expected):
    sources.add_compiler("nvcc", NVCC, compiles=True)
    assert sources.build(TORCH_CUDA_ARCH_LIST=architectures).returncode == 0
    (script,) = sources.directory.glob("build/*/fastcnn._cuda/build.ninja")
    compile_command = re.search(r"command = .*", script.read_text())[0]
    assert re.findall(r"(?:,code|-arch)=(\w+)", compile_command) == expected.split()


@pytest.mark.parametrize(
    ("architectures", "status", "message"),
    [("6.1;Volta", 0, "no architecture of 7.5 or later"), ("sm_90", 1, "has sm_90; expected")],
)
def test_an_unusable_architecture_list_is_explained(sources, architectures, status, message):
    sources.add_compiler("nvcc", NVCC, compiles=True)
    result = sources.build(TORCH_CUDA_ARCH_LIST=architectures)
    assert (result.returncode, sources.list_modules()) == (status, [])
    assert message in result.stdout


@pytest.mark.parametrize("compiles", [True, False])
def test_nvcc_from_pypi_is_used_if_it_compiles(sources, compiles):
    sources.add_compiler("nvcc", NVCC, compiles=compiles)
    site = sources.directory / "site"
    metadata, program = site / "nvidia_cuda_nvcc-13.0.dist-info", site / "nvidia/cu13/bin/nvcc"
    for directory in metadata, program.parent:
        directory.mkdir(parents=True)
    (sources.programs / "nvcc").rename(program)
    (metadata / "METADATA").write_text("Name: nvidia-cuda-nvcc\nVersion: 13.0\n")
    (metadata / "RECORD").write_text("nvidia/cu13/bin/nvcc,,\n")
    assert sources.build(PYTHONPATH=os.pathsep.join([str(site), *sys.path])).returncode == 0
    assert sources.list_modules() == ["_cuda", "_executor"] * compiles


@pytest.mark.skipif(sys.platform != "linux", reason="the CUDA module is for Linux")
@pytest.mark.parametrize(
    ("driver", "requested", "has_nvcc", "limit"),
    [
        (13_020, "", False, "13.3"),
        (0, "cpu,cuda", False, "13.1"),
        (0, "", False, None),
        (12_080, "", False, None),
        (13_020, "cpu", False, None),
        (13_020, "", True, None),
    ],
)
def test_nvcc_is_requested_at_a_version_that_the_driver_runs(
    monkeypatch, driver, requested, has_nvcc, limit
):
    monkeypatch.syspath_prepend(ROOT / "build_support")
    monkeypatch.setattr("build_backend.get_driver_cuda_version", lambda: driver)
    monkeypatch.setattr("shutil.which", lambda _: has_nvcc)
    monkeypatch.setenv("FASTCNN_BUILD", requested)
    requirements = sys.modules["build_backend"].get_requires_for_build_wheel()
    assert [text.partition("<")[2] for text in requirements] == [limit] * bool(limit)


FIRST_USE_SCRIPT = """
import sys, torch, fastcnn
from fastcnn import nn

print("imported", file=sys.stderr)
def layers(nn):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2),
        nn.ConvTranspose2d(4, 4, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3),
    )
def results(nn):
    net, x = layers(nn), torch.randn(5, 2, 8, 8)
    loss = nn.CrossEntropyLoss()(net(x), torch.arange(5) % 3)
    with torch.no_grad():
        y = net.eval()(x)
    return loss, torch.autograd.grad(loss, net[0].weight), y
torch.testing.assert_close(results(nn), results(torch.nn))

x = torch.ones(10, 10, 10, 10).to(memory_format=torch.channels_last).requires_grad_()
for y in nn.Dropout(0.2)(x), torch.ops.fastcnn.dropout(x, torch.tensor(7), 0.2, True)[0]:
    assert y.unique().tolist() == [0, 1.25] and abs(y.mean() - 1) < 0.03
    assert torch.equal(torch.autograd.grad(y, x, torch.ones(x.shape))[0], y)
"""


def test_without_kernels_it_warns_once_and_matches_torch(package_without_kernels):
    # Without `site`, an editable install cannot supply the checkout's extension module.
    script = f"import sys; sys.path += {sys.path!r}\n{FIRST_USE_SCRIPT}"
    result = subprocess.run(
        [sys.executable, "-S", "-Walways::RuntimeWarning", "-c", script],
        cwd=package_without_kernels,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    at_import, in_use = result.stderr.split("imported")
    assert "fastcnn" not in at_import
    assert in_use.count("without its CPU backend: it was not built") == 1


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_kernels_share_torchs_openmp_library():
    module = Path(cpu.load_extension().__file__).read_bytes()
    assert set(re.findall(rb"lib[gi]?omp[\w.-]*\.so[.\d]*", module)) == {b"libgomp.so.1"}
    maps = Path("/proc/self/maps").read_text()
    assert len(set(re.findall(r"\S*/libgomp\.so\S*", maps))) == 1
