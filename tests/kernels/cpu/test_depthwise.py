"""The depthwise C++ kernels."""

import dataclasses
import functools

import pytest
import torch

import fastcnn
import fastcnn.nn.functional as F
from fastcnn import dispatch
from fastcnn.backends import cpu
from tests.support import cases
from tests.support.calls import assert_close, to_channels_last
from tests.support.conv_bn import run_conv_bn
from tests.support.kernel_harness import check_problem

CHANNELS_LAST = cases.CHANNELS_LAST


def make_depthwise(batch, channels, image, kernel, epilogue="none", **options):
    return cases.make_conv(
        batch, channels, image, channels, kernel, epilogue, groups=channels, **options
    )


SMALL = [
    make_depthwise(2, 16, (5, 6), 3, padding=1, has_bias=False, **CHANNELS_LAST),
    make_depthwise(2, 35, (7, 8), 3, "relu", stride=2, padding=1, **CHANNELS_LAST),
    make_depthwise(1, 19, (8, 10), 3, stride=2),  # The stride skips the last row and column.
    make_depthwise(2, 5, (7, 9), 5, "max", padding=2, **CHANNELS_LAST),
    make_depthwise(1, 17, (9, 12), 5, "avg", stride=2, padding=2, input_channels_last=True),
    make_depthwise(1, 18, (4, 3), 7, "relu", padding=3, output_channels_last=True),
    make_depthwise(1, 6, (13, 12), 7, "sum", stride=2, padding=1),
    make_depthwise(
        1, 16, (2, 1), 3, stride=2, padding=5, **CHANNELS_LAST
    ),  # The border sees only padding.
    make_depthwise(2, 21, (9, 11), 3, "max", dilation=2, padding=2, **CHANNELS_LAST),
    make_depthwise(2, 4, (11, 9), (4, 2), "relu", stride=(3, 2), padding=(0, 3), dilation=(1, 2)),
    make_depthwise(3, 33, (5, 7), 1, stride=3, **CHANNELS_LAST),
    make_depthwise(2, 20, (1, 9), (1, 9), **CHANNELS_LAST),
    make_depthwise(2, 19, (1, 300), (1, 19), "relu", padding=(0, 9), **CHANNELS_LAST),
    make_depthwise(3, 9, (4, 13), (1, 4), "max", padding=(0, 6), dilation=(1, 2)),
]

# Rows so long that an image takes several bands, with any size of L2.
BANDED = [
    make_depthwise(1, 50, (13, 260), 3, padding=1, **CHANNELS_LAST),
    make_depthwise(1, 17, (19, 700), 3, "max", stride=2, padding=1),
    make_depthwise(2, 72, (12, 150), 5, "relu", stride=2, padding=6, **CHANNELS_LAST),
    make_depthwise(1, 40, (15, 300), (2, 3), "avg", stride=(3, 1), dilation=2, **CHANNELS_LAST),
]


def check_depthwise(problem, **options):
    assert check_problem("cpu", problem, **options) == {"cpu/depthwise"}


@pytest.mark.parametrize("problem", SMALL, ids=cases.get_test_id)
def test_small_problems(isa, problem):
    check_depthwise(problem)
    check_depthwise(cases.to_layout(problem, not problem.input_channels_last), quick=True)
    check_depthwise(problem, quick=True, nonfinite=True, misaligned=True)


@pytest.mark.parametrize("problem", BANDED, ids=cases.get_test_id)
def test_bands_on_several_threads(isa, set_threads, problem):
    set_threads(5)
    check_depthwise(problem, quick=True)


@pytest.mark.parametrize(
    "problem",
    [
        cases.make_conv(2, 22, (6, 7), 22, 3, "relu", padding=1, groups=11, **CHANNELS_LAST),
        cases.make_conv(1, 18, (7, 9), 18, 5, "max", stride=2, padding=2, groups=9),
        cases.make_conv(
            2, 36, (7, 8), 36, 3, stride=2, padding=1, groups=9, input_channels_last=True
        ),
        cases.make_conv(1, 40, (9, 260), 40, 3, padding=1, groups=5, **CHANNELS_LAST),
    ],
    ids=cases.get_test_id,
)
def test_narrow_groups(isa, set_threads, problem):
    if problem.in_channels // problem.groups >= cpu.get_vector_width():
        pytest.skip("a group fills a vector")
    set_threads(2)
    check_depthwise(problem)
    check_depthwise(
        cases.to_layout(problem, not problem.weight_channels_last), quick=True, nonfinite=True
    )


def test_channels_split_among_threads(isa, set_threads):
    set_threads(3)
    problem = make_depthwise(1, 1003, 7, 3, padding=1, **CHANNELS_LAST)
    check_depthwise(problem, quick=True)
    check_depthwise(dataclasses.replace(problem, input_channels_last=False), quick=True)


ACTIVATIONS = {
    "none": torch.clone,
    "leaky_relu": functools.partial(F.leaky_relu, negative_slope=0.2),
    **{name: getattr(F, name) for name in ("relu", "relu6", "silu", "gelu", "hardswish")},
}


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(
    ("group_channels", "to_layout", "has_residual"),
    [
        (1, to_channels_last, False),
        (1, to_channels_last, True),
        (2, torch.clone, False),
        (1, torch.clone, True),
    ],
)
def test_a_folded_norm(isa, activation, group_channels, to_layout, has_residual):
    x, weight = to_layout(torch.randn(2, 22, 7, 6)), torch.randn(22, group_channels, 3, 3)
    x[0, 0, 0, 0] = torch.nan
    bias, mean, scale, shift = torch.randn(4, 22)
    norm = (mean, torch.rand(22) + 0.1, *((scale, shift) if has_residual else (None, None)))
    residual = to_layout(torch.randn(2, 22, 4, 3)) if has_residual else None
    convolution = x, weight, bias, 2, 1, 1, 22 // group_channels
    dispatch.clear()
    actual = run_conv_bn(x, weight, bias, convolution[3:], (*norm, 1e-3), residual, activation)
    assert [plan.kernel_names for plan in dispatch.plans()] == [["cpu/depthwise"]]
    z = torch.nn.functional.batch_norm(torch.conv2d(*convolution), *norm, eps=1e-3)
    assert_close(actual, ACTIVATIONS[activation](z + residual if has_residual else z))


def test_nan_that_the_stride_skips_is_not_read(isa):
    x, weight = torch.ones(1, 16, 6, 6), torch.ones(16, 1, 3, 3, requires_grad=True)
    x[:, :, 5], x[:, :, :, 5] = torch.nan, torch.nan
    with fastcnn.use_backend("cpu"):
        y = F.conv2d(x, weight, stride=2, groups=16)
    y.sum().backward()
    assert (y == 9).all()
    assert (weight.grad == 4).all()


def test_a_long_sum_stays_accurate(set_threads):
    set_threads(1)
    x = torch.full((1, 4, 1, 1), 0.1).expand(100_000, -1, -1, -1).contiguous()
    weight = torch.ones(4, 1, 1, 1, requires_grad=True)
    with fastcnn.use_backend("cpu"):
        F.conv2d(x, weight, groups=4).sum().backward()
    torch.testing.assert_close(weight.grad, torch.full_like(weight, 1e4), rtol=3e-5, atol=0)
