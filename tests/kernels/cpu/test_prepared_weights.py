"""Each CPU kernel with constant weights: its results, and the sharing of what it prepares."""

import dataclasses

import pytest
import torch

from fastcnn import backends
from fastcnn.executor import Constant, ConstantPool, ProgramBuilder
from fastcnn.problems import ConvBnInferenceProblem, LinearProblem
from tests.support import cases
from tests.support.cases import CHANNELS_LAST, make_conv

UNPREPARED = {"cpu/pointwise", "cpu/gemm"}  # They read the weights in place.
BIAS_INDEX, VARIANCE_INDEX = 2, 4


def add_norm(conv, **fields):
    return ConvBnInferenceProblem(**vars(conv), **fields)


def make_linear(batch_size, in_features, out_features, **fields):
    shared = {"device": torch.device("cpu"), "dtype": torch.float32, "training": False}
    sizes = {"batch_size": batch_size, "in_features": in_features, "out_features": out_features}
    return LinearProblem(**shared, **sizes, **fields)


WINOGRAD_CONV = make_conv(1, 40, (14, 13), 72, 3, padding=1, has_bias=False, **CHANNELS_LAST)
PROBLEMS = [
    make_conv(3, 1, 14, 6, 5, "max"),
    make_conv(1, 20, (6, 50), 70, 3, "relu", padding=(0, 3), input_channels_last=True),
    make_conv(2, 16, (9, 8), 20, 5, "avg", padding=2, weight_channels_last=True),
    make_conv(2, 48, (10, 9), 72, 4, "relu", stride=2, padding=1, groups=2, **CHANNELS_LAST),
    make_conv(1, 20, (9, 8), 20, 5, "relu", padding=2, groups=20),
    add_norm(WINOGRAD_CONV, has_residual=True, activation="relu"),
    add_norm(make_conv(1, 200, (7, 5), 210, 3, padding=1, **CHANNELS_LAST), activation="silu"),
    add_norm(make_conv(2, 144, (15, 14), 21, 1, **CHANNELS_LAST), has_residual=True),
    add_norm(make_conv(1, 900, (9, 9), 600, 1, **CHANNELS_LAST), activation="relu6"),
    add_norm(make_conv(1, 3, (21, 24), 32, 3, stride=2, output_channels_last=True), eps=0.5),
    add_norm(make_conv(1, 36, 9, 36, 3, stride=2, padding=1, groups=36, **CHANNELS_LAST)),
    add_norm(make_conv(1, 32, 9, 32, 3, padding=1, groups=8, **CHANNELS_LAST)),
    add_norm(make_conv(1, 5 * 18, 9, 5 * 21, 3, padding=1, groups=5, **CHANNELS_LAST)),
    add_norm(make_conv(2, 24, (1, 45), 40, (1, 5), padding=(0, 2), **CHANNELS_LAST)),
    make_linear(70, 50, 127, relu=True),
    make_linear(90, 400, 64, has_bias=False),
]


def specialize(problem):
    problem = dataclasses.replace(problem, training=False)
    return problem.specialize_for_constants([True] * len(problem.operands))


def make_operands(problem):
    operands = [spec and spec.empty().normal_() for spec in problem.operands]
    if len(operands) > VARIANCE_INDEX:
        operands[VARIANCE_INDEX].uniform_(0.5, 2)
    return operands


def build_program(kernel, problem, operands, pool):
    builder = ProgramBuilder(problem.device)
    inputs = [
        builder.add_input(spec, Constant(tensor, pool) if index in problem.weight_indices else None)
        for index, (spec, tensor) in enumerate(zip(problem.operands, operands, strict=True))
    ]
    return builder.build(builder.run(kernel.run, tuple(inputs), problem.results)[:1])


def compute_expected(problem, operands):
    exact = dataclasses.replace(problem, dtype=torch.float64)
    doubles = [None if tensor is None else tensor.double() for tensor in operands]
    return backends.list_kernels("torch", exact)[0].run(*doubles)[0]


def assert_close(actual, expected):
    assert (actual - expected).norm() <= 1e-5 * expected.norm()
    assert (actual - expected).abs().max() <= 5e-5 * expected.abs().max()


@pytest.mark.parametrize("problem", PROBLEMS, ids=cases.get_test_id)
def test_results_come_from_the_prepared_weights(isa, set_threads, problem):
    problem = specialize(problem)
    operands = make_operands(problem)
    expected = compute_expected(problem, operands)
    kernels = [k for k in backends.list_kernels("cpu", problem) if k.name not in UNPREPARED]
    programs = [build_program(kernel, problem, operands, ConstantPool()) for kernel in kernels]
    assert programs
    for index in problem.weight_indices:
        if operands[index] is not None and index != BIAS_INDEX:  # cpu/patches reads it in place.
            operands[index].fill_(torch.nan)
    for thread_count in (1, 2, 7):
        set_threads(thread_count)
        for program in programs:
            assert_close(program(list(operands))[0], expected)


def test_input_sizes_and_layouts_share_prepared_weights(isa):
    first, pool = specialize(WINOGRAD_CONV), ConstantPool()
    layouts = {"input_channels_last": False, "output_channels_last": False}
    second = dataclasses.replace(first, batch_size=3, input_size=(30, 9), **layouts)
    _, *weights = make_operands(first)
    counts = []
    for problem in (first, second):
        operands = [make_operands(problem)[0], *weights]
        for kernel in backends.list_kernels("cpu", problem):
            (actual,) = build_program(kernel, problem, operands, pool)(list(operands))
            assert_close(actual, compute_expected(problem, operands))
        counts.append(len(pool))
    assert counts == [4, 4]  # Patches, direct and the two Winograd tile sizes.


def make_causal(weight):
    weight[:, :, 2] = 0


def make_sparse(weight):
    weight *= torch.rand_like(weight) < 0.4


@pytest.mark.parametrize(
    "edit_weight", [torch.Tensor.normal_, make_causal, make_sparse, torch.Tensor.sign_]
)
def test_winograd_keeps_an_outlier_inside_its_windows(isa, edit_weight):
    problem = specialize(WINOGRAD_CONV)
    operands = make_operands(problem)
    edit_weight(operands[1])
    operands[0][0, 5, 6, 6] = 1e20
    expected = compute_expected(problem, operands)
    is_small = expected.abs() < 1e6
    kernels = {kernel.name: kernel for kernel in backends.list_kernels("cpu", problem)}
    (actual,) = build_program(kernels["cpu/winograd4"], problem, operands, ConstantPool())(operands)
    if edit_weight is make_sparse:  # F(2x2, 3x3) confines it to the windows, not to nonzero taps.
        is_small[:, :, 5:8, 5:8] = False
    assert_close(actual[is_small], expected[is_small])


@pytest.mark.parametrize(
    ("size", "channels", "name"),
    [(56, 64, "cpu/winograd4"), (14, 256, "cpu/winograd"), (2, 512, "cpu/direct")],
)
def test_winograd_is_preferred_until_streaming_its_weights_costs_more(size, channels, name):
    problem = specialize(make_conv(1, channels, size, channels, 3, padding=1, **CHANNELS_LAST))
    assert backends.list_kernels("cpu", problem)[0].name.startswith(name)


@pytest.mark.parametrize(
    ("input_factor", "weight_factor", "scale_factor"),
    [(1e-30, 1e25, 1e20), (1e35, 1e-25, 1e-20), (1, 1, torch.inf)],
    ids=["overflow", "underflow", "infinite scale"],
)
def test_a_scale_that_takes_the_weights_out_of_range_is_applied_to_the_sums(
    isa, input_factor, weight_factor, scale_factor
):
    conv = make_conv(2, 16, (9, 8), 21, 3, stride=2, has_bias=False, **CHANNELS_LAST)
    problem = specialize(add_norm(conv))
    x, weight, _, mean, variance, scale, shift, *_ = operands = make_operands(problem)
    # Each filter has both signs, but the sums and `-mean` are positive, so nothing cancels.
    x.uniform_(1, 2).mul_(input_factor)
    weight.uniform_(1, 2).mul_(weight_factor)[:, 0].neg_()
    mean.fill_(-input_factor * weight_factor)
    scale.mul_(scale_factor)
    shift.zero_()
    sums = torch.conv2d(x.double(), weight.double(), stride=2) - mean.double()[:, None, None]
    expected = sums * (scale / (variance + problem.eps).sqrt()).double()[:, None, None]
    (kernel,) = (k for k in backends.list_kernels("cpu", problem) if k.name == "cpu/direct")
    (actual,) = build_program(kernel, problem, operands, ConstantPool())(list(operands))
    torch.testing.assert_close(actual.double(), expected, rtol=1e-5, atol=0)
