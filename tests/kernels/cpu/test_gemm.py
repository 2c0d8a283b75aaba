"""The CPU convs that are plain GEMMs: 1x1 in NCHW, and filters that cover the image."""

import pytest

from fastcnn import backends
from fastcnn.problems import BackwardConfig
from tests.support import cases
from tests.support.cases import make_conv
from tests.support.kernel_harness import check_problem

NAME = "cpu/pointwise"


def filter_pointwise(kernels):
    return [kernel for kernel in kernels if kernel.name == NAME]


@pytest.mark.parametrize("threads", [1, 3, 16])
@pytest.mark.parametrize(
    "problem",
    [
        make_conv(3, 5, (7, 9), 11, 1, "relu"),
        make_conv(1, 20, (61, 43), 33, 1, has_bias=False),  # Several spans in a plane.
        make_conv(2, 300, (13, 23), 7, 1, "relu"),  # Several K blocks. The last adds the bias.
        make_conv(2, 6, (9, 31), 270, 1),
        make_conv(5, 24, (11, 3), 36, 1, "relu", groups=4, dilation=2),
        make_conv(2, 9, (75, 70), 14, 1, "relu", stride=2),
        make_conv(3, 6, (8, 37), 4, 1, stride=2, groups=2),
        make_conv(1, 2, (3, 2301), 3, 1, stride=2),  # A row is longer than a span would be.
    ],
    ids=cases.get_test_id,
)
def test_spans_and_groups(isa, set_threads, problem, threads):
    set_threads(threads)
    quick = threads > 1
    assert check_problem("cpu", problem, quick=quick, only=filter_pointwise) == {NAME}


def test_nonfinite_values_stay_in_their_image(isa):
    problem = make_conv(3, 5, (7, 9), 11, 1, "relu")
    assert check_problem("cpu", problem, nonfinite=True, only=filter_pointwise) == {NAME}


def test_pointwise_is_first_for_nchw_and_not_listed_for_other_layouts():
    problem = make_conv(8, 64, 56, 16, 1)
    config = BackwardConfig((True, True, True), problem.output)
    for task in None, config:
        assert backends.list_kernels("cpu", problem, task)[0].name == NAME
    last = make_conv(8, 64, 56, 16, 1, output_channels_last=True)
    assert not filter_pointwise(backends.list_kernels("cpu", last))
    assert not filter_pointwise(
        backends.list_kernels("cpu", problem, config._replace(grad=last.output))
    )


@pytest.mark.parametrize(
    "problem",
    [
        make_conv(9, 6, (5, 4), 19, (5, 4), "relu", stride=2),
        make_conv(3, 7, 3, 1, 3, has_bias=False, **cases.CHANNELS_LAST),
        make_conv(5, 40, 1, 13, 1, "relu", input_channels_last=True, output_channels_last=True),
        make_conv(2, 1, 6, 5, 6, weight_channels_last=True),
    ],
    ids=cases.get_test_id,
)
def test_filters_that_cover_the_image_make_a_linear_layer(isa, problem):
    assert backends.list_kernels("cpu", problem)[0].name == "cpu/gemm"
    assert "cpu/gemm" in check_problem("cpu", problem)


def test_a_linear_layer_needs_the_image_and_the_filters_in_one_order():
    assert "cpu/gemm" not in check_problem(
        "cpu", make_conv(3, 7, 3, 5, 3, input_channels_last=True)
    )
