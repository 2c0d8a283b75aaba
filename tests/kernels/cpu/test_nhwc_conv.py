"""The schedules, accuracy and ranking of the CPU's NHWC convolution algorithms."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

from fastcnn import backends, data
from fastcnn.problems import BackwardConfig
from tests.support import cases
from tests.support.cases import CHANNELS_LAST, make_conv
from tests.support.kernel_harness import check_problem

WINOGRAD = {"cpu/winograd2", "cpu/winograd4"}

# Many tiles or few, with weights that fit in L2 or exceed any L2.
THREE_BY_THREE = [
    make_conv(3, 32, (29, 34), 48, 3, padding=1, has_bias=False, **CHANNELS_LAST),
    make_conv(1, 20, (6, 150), 70, 3, "relu", padding=(0, 3), input_channels_last=True),
    make_conv(2, 70, (19, 22), 24, 3, "max", padding=1, output_channels_last=True),
    make_conv(
        1, 300, (7, 5), 340, 3, padding=1, input_channels_last=True, output_channels_last=True
    ),
    make_conv(1, 330, 4, 290, 3, "avg", padding=1, weight_channels_last=True),
    # Groups of partial vectors that outnumber the workers, or that all workers share.
    make_conv(2, 17 * 5, (13, 10), 17 * 11, 3, "relu", padding=1, groups=17, **CHANNELS_LAST),
    make_conv(3, 7 * 12, (34, 29), 7 * 9, 3, "max", padding=1, groups=7),
    make_conv(1, 3 * 70, (6, 9), 3 * 90, 3, padding=1, groups=3, weight_channels_last=True),
]
OTHERS = [
    make_conv(2, 16, (31, 29), 96, 1, has_bias=False, **CHANNELS_LAST),
    make_conv(2, 144, (15, 14), 24, 1, has_bias=False, **CHANNELS_LAST),
    make_conv(2, 64, (13, 12), 80, 1, stride=2, has_bias=False, **CHANNELS_LAST),
    make_conv(
        1, 3, (61, 64), 64, 7, stride=2, padding=3, has_bias=False, output_channels_last=True
    ),
    make_conv(
        1, 160, 7, 272, 3, stride=2, padding=1, input_channels_last=True, output_channels_last=True
    ),
    make_conv(2, 48, (10, 9), 96, 4, "relu", stride=2, padding=1, groups=2, **CHANNELS_LAST),
    make_conv(1, 24, (3, 300), 33, (2, 5), "sum", dilation=(1, 3), padding=(1, 4)),
]


def exclude_patches(kernels):
    return [kernel for kernel in kernels if kernel.name != "cpu/patches"]


def list_kernel_names(problem, config=None):
    return [kernel.name for kernel in backends.list_kernels("cpu", problem, config)]


@pytest.mark.parametrize("problem", THREE_BY_THREE + OTHERS, ids=cases.get_test_id)
def test_schedules(isa, set_threads, problem):
    set_threads({"avx512": 2, "avx2": 5}.get(isa, 16))
    allow_inexact_zeros = dataclasses.replace(problem, allow_inexact_zeros=True)
    kernel_names = check_problem(
        "cpu", allow_inexact_zeros, kinds=["reals"], quick=True, only=exclude_patches
    )
    assert kernel_names >= {"cpu/direct"} | (WINOGRAD if problem in THREE_BY_THREE else set())


def make_name_filter(name):
    return lambda kernels: [kernel for kernel in kernels if kernel.name == name]


@pytest.mark.parametrize(
    "problem",
    [
        make_conv(3, 20, (17, 12), 35, 5, padding=2, **CHANNELS_LAST),
        make_conv(1, 70, (8, 45), 18, 5, "max", padding=(0, 5)),
        make_conv(1, 150, 6, 200, 5, "relu", padding=2, weight_channels_last=True),
        make_conv(2, 6 * 10, (9, 8), 6 * 7, 5, padding=2, groups=6, **CHANNELS_LAST),
    ],
    ids=cases.get_test_id,
)
def test_winograd_for_5x5(isa, set_threads, problem):
    set_threads({"avx512": 2, "avx2": 5}.get(isa, 16))
    assert "cpu/winograd2x5" not in list_kernel_names(problem)  # It would break a max-pool's ties.
    allow_inexact_zeros, name = (
        dataclasses.replace(problem, allow_inexact_zeros=True),
        "cpu/winograd2x5",
    )
    assert check_problem(
        "cpu", allow_inexact_zeros, kinds=["reals"], quick=True, only=make_name_filter(name)
    ) == {name}


ROW_WINOGRAD = {
    3: {"cpu/winograd2_row", "cpu/winograd4_row"},
    5: {"cpu/winograd4x5_row"},
    7: {"cpu/winograd2x7_row"},
}


@pytest.mark.parametrize("width", ROW_WINOGRAD)
@pytest.mark.parametrize(
    ("shape", "epilogue", "options"),
    [
        ((3, 20, (1, 701), 35), "none", {"padding": (0, 2), **CHANNELS_LAST}),
        ((2, 70, (9, 17), 18), "relu", {"padding": (1, 9)}),  # An image, padded past the kernel.
        ((1, 270, (1, 23), 300), "none", {"weight_channels_last": True}),
        ((2, 3 * 10, (1, 40), 3 * 7), "relu", {"padding": (0, 1), "groups": 3, **CHANNELS_LAST}),
    ],
)
def test_winograd_for_one_row(isa, set_threads, shape, epilogue, options, width):
    set_threads({"avx512": 2, "avx2": 5}.get(isa, 16))
    problem = make_conv(*shape, (1, width), epilogue, allow_inexact_zeros=True, **options)
    kernel_names = check_problem("cpu", problem, kinds=["reals"], quick=True, only=exclude_patches)
    assert kernel_names >= ROW_WINOGRAD[width]


def test_an_image_smaller_than_the_filters_gets_no_winograd():
    """The outer taps read so few pixels that rounding error would dominate their gradients."""
    assert "cpu/winograd2x5" in list_kernel_names(
        make_conv(1, 14, 6, 9, 5, "max", padding=2, allow_inexact_zeros=True)
    )
    assert "cpu/winograd2x5" not in list_kernel_names(
        make_conv(1, 14, 4, 9, 5, "max", padding=2, allow_inexact_zeros=True)
    )


@pytest.mark.parametrize("threads", [1, 3, 16])
@pytest.mark.parametrize(
    "problem",
    [
        make_conv(2, 32, (26, 25), 150, 3, "max", input_channels_last=True),
        make_conv(
            37, 20, 5, 24, 3, "max", padding=1, **CHANNELS_LAST
        ),  # Several images in a block.
        make_conv(
            1, 17, (7, 301), 9, 5, "max", padding=2, output_channels_last=True
        ),  # Part of a row.
        make_conv(
            1, 70, (150, 40), 5, (4, 2), "max", stride=(2, 3), dilation=(2, 1), padding=(5, 0)
        ),
        make_conv(
            2, 16, (15, 9), 16, 1, "max", stride=3, weight_channels_last=True
        ),  # Rows that nothing reads.
    ],
    ids=cases.get_test_id,
)
def test_skipping_the_zeros_after_a_max_pool(isa, set_threads, problem, threads):
    set_threads(threads)
    kernel_names = check_problem("cpu", problem, quick=True, only=make_name_filter("cpu/sparse"))
    assert kernel_names == {"cpu/sparse"}


def test_several_blocks_of_shared_tiles(set_threads):
    set_threads(3)
    problem = make_conv(2, 450, 20, 460, 3, padding=1, **CHANNELS_LAST)

    kernel_names = check_problem("cpu", problem, quick=True, only=make_name_filter("cpu/winograd2"))
    assert kernel_names == {"cpu/winograd2"}


@pytest.mark.parametrize("epilogue", ["none", "relu", "max"])
def test_the_large_tile_keeps_nonfinite_values_in_their_image(isa, epilogue):
    problem = make_conv(
        3, 18, (9, 10), 20, 3, epilogue, padding=1, allow_inexact_zeros=True, **CHANNELS_LAST
    )
    assert (
        check_problem("cpu", problem, quick=True, nonfinite=True, only=exclude_patches) >= WINOGRAD
    )


@pytest.mark.parametrize("epilogue", ["relu", "max", "avg"])
def test_zero_backgrounds_get_no_gradient(epilogue):
    """With zero biases, noise in place of an exact zero would flip the ReLU mask."""
    images = data.sample().test.images[:6].reshape(6, 1, 28, 28).float() / 255
    assert (images == 0).float().mean() > 0.3
    x = F.conv2d(images, torch.randn(16, 1, 3, 3), padding=1).relu()
    weight, bias = torch.randn(32, 16, 3, 3) / 12, torch.zeros(32)
    problem = make_conv(6, 16, 28, 32, 3, epilogue, padding=1)
    grad = torch.rand(problem.output.shape)

    exact = [t.double().requires_grad_() for t in (x, weight, bias)]
    y = F.conv2d(*exact, padding=1).relu()
    y = {"relu": y, "max": F.max_pool2d(y, 2), "avg": F.avg_pool2d(y, 2)}[epilogue]
    expected = y.detach(), *torch.autograd.grad(y, exact, grad.double())

    config = BackwardConfig((True, True, True), problem.output)
    assert "cpu/winograd2" in list_kernel_names(problem) and "cpu/winograd4" in list_kernel_names(
        problem, config
    )
    for forward in backends.list_kernels("cpu", problem):
        output, mask = forward.run(x, weight, bias)
        for backward in backends.list_kernels("cpu", problem, config):
            gradients = backward.run(grad, x, weight, output if mask is None else mask)
            for actual, reference in zip((output, *gradients), expected, strict=True):
                assert (actual - reference).norm() <= 1e-5 * reference.norm(), (
                    forward.name,
                    backward.name,
                )


def test_training_forward_uses_the_large_tile_only_with_inexact_zeros():
    problem = make_conv(16, 64, 28, 64, 3, padding=1, **CHANNELS_LAST)
    assert "cpu/winograd4" not in list_kernel_names(problem)
    assert list_kernel_names(problem)[0] == "cpu/winograd2"
    assert (
        list_kernel_names(problem, BackwardConfig((True, True, True), problem.output))[0]
        == "cpu/winograd4"
    )
    for change in {"allow_inexact_zeros": True}, {"training": False}:
        assert list_kernel_names(dataclasses.replace(problem, **change))[0] == "cpu/winograd4"


def test_the_channel_count_selects_batch_or_channel_vectorization():
    assert list_kernel_names(make_conv(256, 1, 28, 6, 5, "max", padding=2))[0] == "cpu/patches"
    assert list_kernel_names(make_conv(16, 160, 7, 960, 1, **CHANNELS_LAST))[0] == "cpu/direct"


def test_large_unpadded_filters_get_their_input_gradient_from_patches():
    problem = make_conv(16, 64, 9, 96, 7, "relu")
    config = BackwardConfig((True, False, False), problem.output)
    first = backends.list_kernels("cpu", problem, config)[0]
    assert first.is_faster_than_aten and first.name == "cpu/patches"
    assert first.name in check_problem(
        "cpu", problem, quick=True, only=make_name_filter(first.name)
    )
