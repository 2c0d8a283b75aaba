"""Every CUDA kernel against float64. Needs the emulator: test_kernels.py starts it."""

import dataclasses

import pytest
import torch

from fastcnn import backends
from fastcnn.autotune import isolation, validation
from fastcnn.backends import gpu
from fastcnn.backends.cuda import norm as cuda_norm
from fastcnn.backends.cuda import pool as cuda_pool
from fastcnn.problems import BackwardConfig, ConvTransposeProblem
from tests.support import cases as shared
from tests.support import conv_bn
from tests.support.kernel_harness import check_problem

from . import cases, dropout_checks, moments_checks

CASES = [*shared.CONV, *shared.LINEAR, *shared.POOL, *cases.POOL, *shared.LOSS, *cases.LOSS]
CASES += [*shared.NORM, *cases.NORM, *cases.DEPTHWISE]


def parametrize_problem(problems):
    return pytest.mark.parametrize("problem", list(problems), ids=shared.get_test_id)


@parametrize_problem(CASES)
def test_float32(problem):
    check_problem("cuda", problem)


@pytest.fixture
def float32_accumulation(monkeypatch):
    """ATen's CPU conv stands in for cuDNN, but would sum an input gradient in 16 bits."""
    overload = torch.ops.aten.convolution_backward.default
    compute = overload.op

    def compute_in_float32(grad, x, weight, *options):
        gradients = compute(grad.float(), x.float(), weight.float(), *options)
        return [None if gradient is None else gradient.to(x.dtype) for gradient in gradients]

    monkeypatch.setattr(overload, "_op", compute_in_float32)


@pytest.mark.usefixtures("float32_accumulation")
@parametrize_problem(cases.cycle_dtypes(CASES, cases.HALF_DTYPES))
def test_half_precision(problem):
    check_problem("cuda", problem, quick=True, kinds=("reals",))


@parametrize_problem(problem for problem in CASES if hasattr(problem, "tf32"))
def test_tf32(problem):
    check_problem("cuda", dataclasses.replace(problem, tf32=True), quick=True, kinds=("reals",))


@parametrize_problem(cases.cycle_dtypes(CASES, cases.DTYPES))
def test_nonfinite(problem):
    check_problem("cuda", problem, quick=True, nonfinite=True)


@parametrize_problem(cases.cycle_dtypes(CASES, cases.DTYPES[::-1]))
def test_misaligned(problem):
    check_problem("cuda", problem, quick=True, misaligned=True)


@parametrize_problem(cases.cycle_dtypes(CASES, cases.DTYPES))
def test_sanitized(problem):
    check_problem("cuda", problem, quick=True)


HALF_TILE_CASES = cases.cycle_dtypes(
    cases.HALF_TILE_CONV + cases.HALF_TILE_LINEAR, cases.HALF_DTYPES
)


def check_first_kernel(problem, **options):
    names = check_problem("cuda", problem, only=lambda kernels: kernels[:1], **options)
    assert names == {"cuda/direct-half-2" if problem.op_name == "conv" else "cuda/tiled"}


@parametrize_problem(HALF_TILE_CASES)
def test_half_tiles_sanitized(problem):
    check_first_kernel(problem, quick=True)


@parametrize_problem(HALF_TILE_CASES[1::2])
def test_half_tiles_on_irregular_data(problem):
    check_first_kernel(problem, quick=True, nonfinite=True)
    check_first_kernel(problem, quick=True, misaligned=True)


@pytest.mark.slow
@parametrize_problem(HALF_TILE_CASES)
def test_half_tiles_on_every_backward_config(problem):
    check_problem("cuda", problem, kinds=("reals",))


def test_half_tiles_keep_an_infinity_beside_the_padding_of_k():
    problem = dataclasses.replace(
        shared.make_conv(1, 8, (2, 2), 8, 1, has_bias=False), dtype=torch.float16
    )
    x, weight = problem.input.empty().fill_(torch.inf), problem.weight.empty().fill_(1)
    assert backends.list_kernels("cuda", problem)[0].run(x, weight, None)[0].isposinf().all()


@pytest.mark.parametrize("dtype", cases.DTYPES, ids=str)
@pytest.mark.parametrize(("shape", "channels_last"), dropout_checks.LAYOUTS, ids=str)
def test_dropout_sanitized(dtype, shape, channels_last):
    dropout_checks.check_dropout(torch.device("cpu"), dtype, shape, channels_last)


@parametrize_problem(cases.cycle_dtypes(moments_checks.CONVS, cases.DTYPES))
def test_moments_sanitized(problem):
    moments_checks.check_moments(problem, offset=0, kernel_count=1)


@parametrize_problem(moments_checks.CONVS)
def test_moments_with_a_large_mean(problem):
    moments_checks.check_moments(problem, offset=1e6, kernel_count=1)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", cases.DTYPES, ids=str)
@parametrize_problem(moments_checks.CONVS)
def test_moments_of_every_kernel(problem, dtype):
    moments_checks.check_moments(dataclasses.replace(problem, dtype=dtype), offset=100)


@parametrize_problem(problem for problem in cases.POOL if problem.batch_size > 1)
def test_pool_in_several_launches(problem, monkeypatch):
    image = problem.input.numel // problem.batch_size
    largest = max(image, problem.output.numel // problem.batch_size)
    monkeypatch.setattr(cuda_pool, "MAX_LAUNCH_ELEMENTS", largest)
    check_problem("cuda", problem, quick=True)


def test_sanitized_norm_with_a_separate_reduction_launch(monkeypatch):
    schedule = cuda_norm._Schedule(threads=256, row_bytes=512, blocks_per_multiprocessor=16)
    monkeypatch.setattr(cuda_norm, "_SCHEDULES", {"many": schedule})
    problem = shared.make_norm(2, 128, (16, 17), "relu", has_residual=True, channels_last=True)
    assert check_problem("cuda", problem, quick=True) == {"cuda/many"}


def test_out_channels_beyond_the_grid_limit_are_unsupported():
    largest = shared.make_conv(1, 1, (1, 2), 4 * 65_535, 1)
    assert backends.list_kernels("cuda", largest)
    assert not backends.list_kernels(
        "cuda", dataclasses.replace(largest, out_channels=largest.out_channels + 1)
    )


def test_a_transposed_convs_backward_pass_ignores_autocast():
    sizes = {
        "batch_size": 2,
        "in_channels": 3,
        "input_size": (4, 5),
        "out_channels": 2,
        "kernel_size": (3, 3),
    }
    problem = ConvTransposeProblem(
        device=torch.device("cpu"), dtype=torch.float32, training=True, **sizes
    )
    specs = problem.output, *problem.operands[:2]
    grad, x, weight = (spec.empty().normal_() for spec in specs)
    kernels = backends.list_kernels(
        "cuda", problem, BackwardConfig((True, False, False), problem.output)
    )
    assert "cuda/cudnn" in [kernel.name for kernel in kernels]
    for kernel in kernels:
        with torch.autocast("cpu"):
            dx, _, _ = kernel.run(grad, x, weight)
        torch.testing.assert_close(dx, torch.conv2d(grad, weight))


VALIDATED_CASES = CASES[::5] + conv_bn.CASES[::3]
VALIDATED_CASES.append(dataclasses.replace(moments_checks.CONVS[3], allow_inexact_zeros=True))


@parametrize_problem(cases.cycle_dtypes(VALIDATED_CASES, cases.DTYPES))
@pytest.mark.filterwarnings("error:fastcnn dropped")
def test_validation_accepts_every_kernel(problem, monkeypatch):
    monkeypatch.setattr(isolation, "run_in_worker_thread", lambda device, work: work())
    monkeypatch.setattr(validation.cache, "load_result", lambda key: None)
    input_only = (True,) + (False,) * (len(problem.operands) - 1)
    for request in [None, BackwardConfig(input_only, problem.output)][: 1 + problem.training]:
        for kernel in backends.list_kernels("cuda", problem, request):
            assert validation.validate_kernel(problem, request, kernel)


def test_depthwise_cases_reach_the_kernel():
    assert {backends.list_kernels("cuda", p)[0].name for p in cases.DEPTHWISE} == {"cuda/depthwise"}


def test_pool_tiles_respect_the_shared_memory_of_a_t4(monkeypatch):
    problem = shared.make_pool("max", 1, 1, (9, 1801), 3, 2)
    assert "cuda/staged" in check_problem("cuda", problem, quick=True)
    t4 = gpu.DeviceProperties("T4", (7, 5), multiprocessors=2, shared_memory=64 * 1024)
    monkeypatch.setattr(gpu, "get_properties", lambda device: t4)
    assert check_problem("cuda", problem, quick=True) == {"cuda/any_size"}


def test_cases_reach_every_pool_method():
    names = {kernel.name for p in cases.POOL for kernel in backends.list_kernels("cuda", p)}
    assert names == {"cuda/global", "cuda/vectors", "cuda/staged", "cuda/any_size"}


@pytest.mark.parametrize("target", [-1, 4100, 2**32, -(2**40)])
@parametrize_problem(
    shared.make_loss(3, classes, positions=positions, has_weight=True)
    for classes, positions in [(10, 1), (64, 1), (4100, 1), (5, 4)]
)
def test_bad_target_fails_an_assertion(problem, target):
    logits, labels, weight = (spec.empty().fill_(1) for spec in problem.operands)
    labels[1] = target
    for kernel in backends.list_kernels("cuda", problem):
        with pytest.raises(RuntimeError, match="device-side assert: target_is_class_index"):
            kernel.run(logits, labels, weight)


def test_loss_of_rows_with_zero_target_weight():
    """As in torch, ignored rows pass no gradient, and rows of weight zero pass NaN."""
    problem = shared.make_loss(2, 3, has_weight=True)
    (kernel,) = backends.list_kernels("cuda", problem)
    loss, grad_logits = kernel.run(torch.randn(2, 3), torch.tensor([-100, 1]), torch.zeros(3))
    assert loss.isnan()
    assert grad_logits[0].eq(0).all()
    assert grad_logits[1].isnan().all()


@parametrize_problem(cases.cycle_dtypes(conv_bn.CASES, cases.DTYPES))
def test_folded_norm_sanitized(problem):
    conv_bn.check_conv_bn_inference("cuda", problem)
