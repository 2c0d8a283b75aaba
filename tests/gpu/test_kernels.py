"""The kernel harness on a real GPU."""

import dataclasses

import pytest
import torch

from tests.kernels.cuda_emulation import dropout_checks, moments_checks
from tests.kernels.cuda_emulation.cases import DEPTHWISE, HALF_TILE_CONV, HALF_TILE_LINEAR
from tests.support import affine_cases, cases
from tests.support.kernel_harness import check_problem

pytestmark = pytest.mark.gpu

PRECISIONS = ("bfloat16", "float32", "float16", "tf32")
ALL_PROBLEMS = cases.SMALL + cases.LARGE + DEPTHWISE
ALL_PROBLEMS += [
    cases.make_loss(5, 100_003),
    cases.make_conv(3, 144, 29, 144, 3, groups=144, **cases.CHANNELS_LAST),
]


def to_gpu_problem(problem, precision):
    """The problem in that precision. An op without TF32 takes float32 in its place."""
    dtype = torch.float32 if precision == "tf32" else getattr(torch, precision)
    options = {"tf32": precision == "tf32"} if hasattr(problem, "tf32") else {}
    return dataclasses.replace(problem, device=torch.device("cuda", 0), dtype=dtype, **options)


def parametrize_problems(problems):
    return pytest.mark.parametrize("problem", problems, ids=cases.get_test_id)


def parametrize_all_precisions(problems):
    return parametrize_problems(
        list(dict.fromkeys(to_gpu_problem(p, name) for p in problems for name in PRECISIONS))
    )


def parametrize_rotating_precisions(problems):
    return parametrize_problems(
        [to_gpu_problem(p, PRECISIONS[i % len(PRECISIONS)]) for i, p in enumerate(problems)]
    )


@parametrize_all_precisions(ALL_PROBLEMS)
def test_cuda(problem):
    check_problem("cuda", problem, quick=True, kinds=["integers", "reals"])


@parametrize_rotating_precisions(ALL_PROBLEMS)
def test_cuda_on_every_backward_config(problem):
    check_problem("cuda", problem, kinds=["reals"])


@parametrize_rotating_precisions(cases.to_other_layout(ALL_PROBLEMS))
def test_cuda_in_the_other_layout(problem):
    check_problem("cuda", problem, quick=True)


@parametrize_rotating_precisions(ALL_PROBLEMS)
def test_cuda_on_nonfinite_and_misaligned_data(problem):
    check_problem("cuda", problem, quick=True, nonfinite=True, misaligned=True)


# Layers of ResNet-20, MobileNet and a U-Net. Blocks take several tiles of the larger ones.
NETWORK_CONVS = [
    cases.make_conv(*sizes, has_bias=False, **options, **cases.CHANNELS_LAST)
    for sizes, options in [
        ((128, 16, 32, 16, 3), {"padding": 1}),
        ((64, 16, 32, 32, 3), {"padding": 1, "stride": 2}),
        ((128, 64, 8, 64, 3), {"padding": 1}),
        ((16, 24, 56, 144, 1), {}),
        ((2, 32, 131, 64, 3), {"padding": 1}),
    ]
]


@parametrize_rotating_precisions(NETWORK_CONVS)
@pytest.mark.parametrize("offset", [0, 1000])
def test_moments_in_the_conv_epilogue(problem, offset):
    moments_checks.check_moments(dataclasses.replace(problem, has_bias=True), offset)


@parametrize_all_precisions(moments_checks.CONVS)
def test_moments_of_ragged_tiles(problem):
    moments_checks.check_moments(problem, offset=100)


@parametrize_problems(
    [
        to_gpu_problem(problem, precision)
        for problem in HALF_TILE_CONV + HALF_TILE_LINEAR
        for precision in ("float16", "bfloat16")
    ]
)
def test_half_tiles(problem):
    names = check_problem("cuda", problem)
    if problem.op_name == "conv" and torch.cuda.get_device_capability() >= (8, 0):
        assert "cuda/direct-half-2" in names
    check_problem("cuda", problem, quick=True, nonfinite=True, misaligned=True)


@parametrize_problems([to_gpu_problem(problem, "bfloat16") for problem in NETWORK_CONVS])
def test_half_tiles_on_network_layers(problem):
    check_problem("cuda", problem, quick=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("shape", "channels_last"), [*dropout_checks.LAYOUTS, ((16, 64, 33, 31), True)], ids=str
)
def test_dropout(dtype, shape, channels_last):
    dropout_checks.check_dropout(torch.device("cuda", 0), dtype, shape, channels_last)


@parametrize_rotating_precisions(cases.SMALL)
def test_torch(problem):
    check_problem("torch", problem, quick=True, kinds=["integers", "reals"])


# Each Triton specialisation compiles for a second or two, so by default a problem gets one
# precision and one kernel.


@parametrize_rotating_precisions(cases.LARGE)
def test_triton(problem):
    def select_one_kernel(kernels):
        return [kernels[problem.batch_size % len(kernels)]]

    check_problem(
        "triton", problem, quick=True, kinds=["integers", "reals"], only=select_one_kernel
    )


@parametrize_rotating_precisions(affine_cases.list_both_layouts(affine_cases.LARGE_AFFINE))
def test_triton_affine_ops(problem):
    check_problem("triton", problem, quick=True, kinds=["integers", "reals"])


@parametrize_rotating_precisions(cases.SMALL[1::3])
def test_triton_on_nonfinite_and_misaligned_data(problem):
    options = {"nonfinite": True, "misaligned": True}
    check_problem("triton", problem, quick=True, only=lambda kernels: kernels[:1], **options)


@parametrize_rotating_precisions(
    [
        cases.make_norm(
            16, 64, 56, "relu", has_residual=True, channels_last=True, is_mixed_precision=True
        ),
        cases.make_norm(16, 24, 56, "silu"),
    ]
)
def test_a_norm_that_fills_the_device(backend, problem):
    check_problem(backend, problem, quick=True, kinds=["offset"])


@pytest.mark.slow
@parametrize_all_precisions(ALL_PROBLEMS)
def test_everything(backend, problem):
    check_problem(backend, problem)
