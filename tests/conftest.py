"""Markers and the process-wide settings of every test."""

import os
from pathlib import Path

import hypothesis
import pytest
import torch

from fastcnn.backends import cpu

pytest.register_assert_rewrite("tests.support")

from tests.support.threshold import use_launch_threshold  # noqa: E402

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

_ON_REQUEST = ("slow", "stress")
_KERNEL_SUITES = ("kernels", "ops", "stress")


def pytest_addoption(parser):
    for marker in _ON_REQUEST:
        parser.addoption(f"--{marker}", action="store_true", help=f"also run the {marker} tests")


def pytest_configure(config):
    for marker in _ON_REQUEST:
        config.addinivalue_line("markers", f"{marker}: runs only with --{marker} or -m {marker}")
    config.addinivalue_line("markers", "gpu: needs an NVIDIA GPU, and is skipped without one")
    config.addinivalue_line("markers", "no_launch_threshold: small tensors reach the kernels")
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    torch.set_num_threads(max(1, torch.get_num_threads() // workers))


def pytest_collection_modifyitems(config, items):
    skips = {}
    for marker in _ON_REQUEST:
        if not config.getoption(f"--{marker}") and marker not in config.getoption("-m"):
            skips[marker] = pytest.mark.skip(reason=f"{marker}: pass --{marker}")
    if not torch.cuda.is_available():
        skips["gpu"] = pytest.mark.skip(reason="no GPU")
    for item in items:
        for marker, skip in skips.items():
            if item.get_closest_marker(marker):
                item.add_marker(skip)


@pytest.fixture(scope="session", autouse=True)
def temporary_cache(tmp_path_factory):
    """Keeps the tests away from the user's autotuning results and downloads."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FASTCNN_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def launch_threshold(request):
    """Keeps the shipped threshold, below which a standalone op runs on torch, unless the test is
    marked `no_launch_threshold` or belongs to a suite of kernel tests."""
    suite = request.path.relative_to(Path(__file__).parent).parts[0]
    opts_out = suite in _KERNEL_SUITES or request.node.get_closest_marker("no_launch_threshold")
    with use_launch_threshold(not opts_out):
        yield


@pytest.fixture(params=cpu.supported_isas())
def isa(request):
    with cpu.use_isa(request.param):
        yield request.param


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
