"""The real launches, compiled for a mock GPU. Needs TRITON_INTERPRET unset or 0."""

import contextlib
import re
from dataclasses import replace

import pytest
import torch

from fastcnn.backends import gpu
from tests.support import affine_cases, cases
from tests.support.cases import CHANNELS_LAST

from . import compiler, configurations
from .compiler import H100, META

HALF, BFLOAT = {"dtype": torch.float16}, {"dtype": torch.bfloat16}
SMALLEST_GPU = gpu.DeviceProperties("A10", (8, 6), 72, 99 * 1024)
VECTOR_LOAD, SCALAR_LOAD = r"LDG.*\.128", r"LDG(STS)?\.(?!.*\.(64|128))"
TENSOR_CORES = r"wgmma\.mma_async|mma\.sync"


@pytest.fixture(scope="module")
def installed_driver():
    with pytest.MonkeyPatch.context() as patch:
        driver = compiler.Driver(H100)
        driver.install(patch)
        yield driver


@pytest.fixture
def driver(installed_driver):
    installed_driver.properties, installed_driver.stream = H100, 0
    return installed_driver


def list_passes(problem):
    is_gemm = problem.op_name in ("conv", "linear")
    return ("forward", "dx", "dweight") if is_gemm else ("forward", "dx")


def mark_slow(*problems):
    return [pytest.param(problem, marks=pytest.mark.slow) for problem in problems]


def record_launches(driver, problem, pass_name, name=None):
    """The launches of the kernel called `name`, or of the first kernel listed."""
    problem = replace(problem, device=META)
    kernel = next(
        k for k in configurations.list_kernels(problem, pass_name) if name in (None, k.name)
    )
    arguments = compiler.make_arguments(
        problem, configurations.make_backward_config(problem, pass_name)
    )
    return driver.record(kernel, arguments)


def assert_fits(launched):
    assert launched
    for binary in {launch.binary for launch in launched}:
        assert not binary.spills, f"{binary.name} spills: {binary.resources}"
        assert binary.shared <= SMALLEST_GPU.shared_memory
        assert not binary.count(r"VI.*16x2"), f"ptxas may have miscompiled {binary.name}"


def list_configurations():
    with pytest.MonkeyPatch.context() as patch:
        compiler.Driver(H100).install(patch)
        # Each takes most of a second to compile.
        return configurations.select_default(configurations.list_all(META), interval=4)


@pytest.mark.parametrize("configuration", list_configurations())
def test_every_configuration(driver, configuration):
    problem = replace(configuration.problem, batch_size=256)
    launched = record_launches(driver, problem, configuration.pass_name, configuration.name)
    assert_fits(launched)
    if problem.op_name in ("conv", "linear") and "depthwise" not in configuration.name:
        may_round = problem.tf32 or problem.dtype != torch.float32
        assert bool(re.search(TENSOR_CORES, launched[0].binary.ptx)) == may_round


@pytest.mark.parametrize(
    "problem",
    [
        cases.make_conv(
            64, 128, 28, 128, 3, stride=2, padding=1, has_bias=False, **CHANNELS_LAST, **BFLOAT
        ),
        cases.make_conv(
            64, 24, 14, 40, 3, "relu", padding=1, has_bias=False, **CHANNELS_LAST, **HALF
        ),
        cases.make_conv(
            64,
            32,
            26,
            64,
            3,
            has_bias=False,
            input_channels_last=True,
            output_channels_last=True,
            **HALF,
        ),
        cases.make_linear(256, 400, 120, relu=True, has_bias=False, **BFLOAT),
    ],
    ids=cases.get_test_id,
)
def test_many_channels_use_only_vector_loads_and_hopper_tensor_cores(driver, problem):
    for pass_name in list_passes(problem):
        binary = record_launches(driver, problem, pass_name)[0].binary
        assert binary.count("HGMMA") and binary.count(VECTOR_LOAD), pass_name
        assert not binary.count(SCALAR_LOAD), pass_name


def test_odd_channels_do_not_spill(driver):
    problem = cases.make_conv(
        8, 67, 15, 131, 3, "relu", input_channels_last=True, output_channels_last=True, **HALF
    )
    for pass_name in list_passes(problem):
        assert_fits(record_launches(driver, problem, pass_name))


def test_indices_that_llvm_packs_in_pairs_are_unpacked(driver):
    problem = cases.make_conv(
        2, 3, (65, 63), 24, 7, "relu", stride=2, padding=3, tf32=True, **CHANNELS_LAST
    )
    launched = record_launches(driver, problem, "forward")
    assert ".reg .b16 a<2>" in launched[0].binary.ptx
    assert_fits(launched)


def test_a_gather_runs_along_the_pixels(driver):
    """Along the channels, each load takes a division, and the code is about three times as long."""
    problem = cases.make_conv(256, 32, 28, 16, 3, padding=1, tf32=True)
    for pass_name in list_passes(problem):
        binary = record_launches(driver, problem, pass_name)[0].binary
        assert len(binary.instructions) < 18 * binary.count("LDG|STG"), pass_name


@pytest.mark.parametrize(
    "problem",
    [
        cases.make_pool("max", 64, 64, 112, 3, 2, padding=1, channels_last=True, **BFLOAT),
        cases.make_pool("avg", 64, 64, 56, 2, channels_last=True),
        cases.make_pool("avg", 64, 512, 7, 7, channels_last=True),
        cases.make_loss(4096, 1000, **BFLOAT),
        cases.make_loss(4096, 32000),
    ],
    ids=cases.get_test_id,
)
def test_pools_and_losses_use_16_byte_accesses(driver, problem):
    forward, backward = (
        record_launches(driver, problem, pass_name)[0].binary for pass_name in list_passes(problem)
    )
    assert forward.count(VECTOR_LOAD)
    assert backward.count(VECTOR_LOAD) and backward.count(r"STG.*\.128")


@pytest.mark.parametrize(
    "problem",
    [
        cases.make_norm(64, 64, 56, "relu", has_residual=True, channels_last=True, **BFLOAT),
        cases.make_norm(64, 96, 28, "silu"),
        cases.make_conv(
            64, 144, 28, 144, 3, padding=1, groups=144, has_bias=False, **CHANNELS_LAST, **HALF
        ),
    ],
    ids=cases.get_test_id,
)
def test_norms_and_depthwise_convs_use_16_byte_accesses(driver, problem):
    for pass_name in ("forward", "dx"):
        launched = record_launches(driver, problem, pass_name)
        assert_fits(launched)
        assert launched[0].binary.count(VECTOR_LOAD) >= 4, pass_name
        assert launched[-1].binary.count(r"STG.*\.128") >= 2, pass_name


@pytest.mark.parametrize(
    "problem",
    [
        affine_cases.make_group_norm(16, 128, 32, 32, "silu", channels_last=True, **BFLOAT),
        affine_cases.make_layer_norm(64, 96, 28, channels_last=True),
        affine_cases.make_scale(64, 96, 28, "image_channel", "none", "sigmoid", **HALF),
        *mark_slow(
            affine_cases.make_group_norm(16, 64, 64, 8, "mish"),
            affine_cases.make_group_norm(16, 512, 4, 512, "tanh", has_residual=True, **HALF),
            affine_cases.make_layer_norm(8, 3072, 8, "gelu_tanh", channels_last=True, **BFLOAT),
            affine_cases.make_layer_norm(8, 256, 64, "relu", has_residual=True),
            affine_cases.make_scale(2**14, 64, 64, "image", "channel", "hardsigmoid"),
        ),
    ],
    ids=cases.get_test_id,
)
def test_affine_ops_use_16_byte_accesses(driver, problem):
    for pass_name in list_passes(problem):
        launched = record_launches(driver, problem, pass_name)
        assert_fits(launched)
        assert launched[0].binary.count(VECTOR_LOAD), pass_name
        assert any(entry.binary.count(r"STG.*\.128") for entry in launched), pass_name


def test_a_2x2_pool_loads_whole_lines_of_nchw(driver):
    binary = record_launches(driver, cases.make_pool("max", 64, 64, 112, 2, **HALF), "forward")[
        0
    ].binary
    assert binary.count(VECTOR_LOAD) == binary.count("LDG") == 2


@pytest.mark.parametrize(
    "problem",
    [
        cases.make_conv(2**12, 64, 128, 64, 3, "max", padding=1, **CHANNELS_LAST, **HALF),
        cases.make_pool("max", 2**12, 64, 128, 3, 2, padding=1),
        cases.make_loss(2**17, 2**15, **BFLOAT),
        *mark_slow(
            cases.make_conv(
                1, 1, 2**16, 2, 3, "relu", stride=2, tf32=True
            ),  # One image is too large.
            cases.make_linear(2**24, 256, 10),
            cases.make_pool("avg", 2**17, 512, 8, 8, channels_last=True, **HALF),
            cases.make_norm(2**14, 64, 64, "relu", has_residual=True, channels_last=True, **HALF),
            cases.make_loss(2**8, 21, positions=2**20),
        ),
    ],
    ids=cases.get_test_id,
)
def test_past_2_to_the_31_elements(driver, problem):
    assert problem.input.numel >= 2**32
    for pass_name in list_passes(problem):
        launched = record_launches(driver, problem, pass_name)
        assert_fits(launched)
        assert all(
            any(getattr(a, "use_int64_index", False) for a in entry.arguments) for entry in launched
        )


SAMPLE_PROBLEMS = [
    cases.make_conv(256, 6, 12, 16, 3, "max", tf32=True),
    cases.make_linear(256, 1152, 10, **BFLOAT),
    cases.make_pool("max", 256, 8, (9, 12), 3, 2, padding=1),
    cases.make_loss(256, 10),
]


@pytest.mark.parametrize("problem", SAMPLE_PROBLEMS, ids=cases.get_test_id)
def test_a_new_batch_size_compiles_nothing(driver, problem):
    def collect_binaries(batch):
        sized = replace(problem, batch_size=batch)
        return {
            entry.binary
            for pass_name in list_passes(problem)
            for entry in record_launches(driver, sized, pass_name)
        }

    assert (
        collect_binaries(256)
        == collect_binaries(1)
        == collect_binaries(17)
        == collect_binaries(100_000)
    )


@pytest.mark.parametrize(
    "problem", [SAMPLE_PROBLEMS[0], *mark_slow(*SAMPLE_PROBLEMS[1:])], ids=cases.get_test_id
)
def test_ampere(driver, problem):
    driver.properties = SMALLEST_GPU
    for pass_name in list_passes(problem):
        assert_fits(record_launches(driver, problem, pass_name))


def test_only_the_targets_are_asserted_on(driver):
    (launched,) = record_launches(driver, cases.make_loss(256, 10), "forward")
    assert b"a target is out of bounds" in launched.binary.cubin
    assert b"overflow" not in launched.binary.cubin


class TestLauncher:
    @pytest.fixture
    def run(self, driver):
        """Pools an input that starts some elements past an aligned address."""
        problem = replace(cases.make_pool("max", 2, 8, 8, 2, channels_last=True), device=META)
        kernel, spec = configurations.list_kernels(problem, "forward")[0], problem.input
        storage = torch.empty(spec.numel + 4, device=META)
        return lambda offset=0: driver.record(
            kernel, [storage.as_strided(spec.shape, spec.strides, offset)]
        )[0]

    def test_later_calls_pass_addresses_straight_to_the_same_binary(self, run):
        first, second = run(), run(4)
        assert (second.binary, second.grid) == (first.binary, first.grid)
        assert second.arguments == (16, 0, 0, *first.arguments[3:])

    def test_a_misaligned_tensor_gets_a_binary_of_its_own(self, run):
        aligned, misaligned = run().binary, run(1).binary
        assert aligned.count(VECTOR_LOAD) and not misaligned.count(VECTOR_LOAD)
        assert (run().binary, run(3).binary) == (aligned, misaligned)

    def test_the_stream_is_fetched_each_time(self, run, driver):
        for driver.stream in (5, 6, 7):
            assert run().stream == driver.stream

    def test_another_device_is_made_current(self, run, driver, monkeypatch):
        @contextlib.contextmanager
        def current(device):
            driver.stream = 9
            yield
            driver.stream = 0

        run()
        monkeypatch.setattr(gpu, "is_current", lambda index: False)
        monkeypatch.setattr(gpu, "use_device", current)
        assert run().stream == 9
