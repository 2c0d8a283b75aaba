"""The kernels against float64, in Triton's interpreter. Needs TRITON_INTERPRET=1."""

import itertools
from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.errors import InterpreterError

import fastcnn
from fastcnn import dispatch, networks
from fastcnn.backends.triton import launch, loss
from tests.support import affine_cases, cases, kernel_checker, norm_checkers
from tests.support.kernel_harness import check_problem

from . import configurations, interpreter

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
SHARED = [*cases.CONV, *cases.LINEAR, *cases.POOL, *cases.LOSS, *cases.NORM]

# Paths that the shared cases are too small to reach.
SPECIAL = [
    cases.make_conv(
        2, 32, (6, 5), 16, 3, "max", padding=1, input_channels_last=True, output_channels_last=True
    ),
    cases.make_conv(1, 48, (7, 7), 64, 3, "relu", stride=2, groups=2, **cases.CHANNELS_LAST),
    cases.make_conv(2, 3, (11, 13), 5, 3, "avg", stride=2, dilation=2, padding=2),
    cases.make_conv(1, 2, (14, 13), 3, 4, stride=(4, 3), dilation=(2, 1), padding=(3, 1)),
    cases.make_conv(3, 64, 1, 5, 3, "relu", stride=2, padding=1),
    cases.make_conv(12, 1, 12, 6, 5, "max"),
    cases.make_linear(19, 600, 9, relu=True),
    cases.make_linear(3, 9, 600, relu=True),
    cases.make_pool("max", 3, 5, (14, 18), (3, 2), 2, dilation=(2, 1)),
    cases.make_pool("max", 2, 3, (12, 14), 4, 2, padding=2, ceil_mode=True),
    cases.make_pool("max", 1, 3, (17, 19), (5, 4), (3, 2), padding=2, dilation=2, ceil_mode=True),
    cases.make_pool("max", 2, 8, (3, 4), (3, 4), relu=True, channels_last=True),
    cases.make_pool(
        "max", 2, 3, 2, 2, dilation=2, ceil_mode=True
    ),  # Not global, though it is as large.
    cases.make_pool("avg", 1, 4, (11, 12), 5, 3, padding=2, ceil_mode=True, channels_last=True),
    cases.make_pool("avg", 2, 3, (9, 9), 2, 4),
    cases.make_loss(1100, 10, has_weight=True),
    cases.make_loss(600, 100, reduction="sum", smoothing=0.1),
    cases.make_loss(2, 17_000, smoothing=0.1),
    cases.make_loss(3, 40, positions=200, reduction="none"),
    cases.make_conv(
        2, 12, (9, 10), 12, (2, 5), "avg", groups=12, padding=(1, 2), input_channels_last=True
    ),
    cases.make_conv(
        1, 8, (13, 12), 8, 4, "relu", groups=8, stride=(3, 2), dilation=(1, 2), padding=3
    ),
    cases.make_conv(
        3, 20, (12, 11), 20, 3, "sum", groups=20, output_channels_last=True, has_bias=False
    ),
    cases.make_norm(5, 2, (36, 40), "relu", has_residual=True),  # Programs share a channel.
    cases.make_norm(3, 72, (9, 11), "silu", channels_last=True),
]

AFFINE = affine_cases.list_both_layouts(affine_cases.AFFINE)
SPECIAL_AFFINE = [
    affine_cases.make_group_norm(1, 2, (35, 37), 1, "silu"),  # Programs share a channel.
    affine_cases.make_group_norm(1, 140, (5, 7), 2, channels_last=True),
    affine_cases.make_layer_norm(1, 1030, (1, 2), channels_last=True),
    affine_cases.make_scale(2, 40, (5, 7), "image", "image_channel", channels_last=True),
]


def parametrize_rotating_dtypes(problems, first, *, fast_interval=1):
    """Gives each problem one dtype, rotating from index `first`. Only each `fast_interval`th is
    fast."""
    dtypes = itertools.islice(itertools.cycle(DTYPES), first, None)
    typed = [
        replace(problem, dtype=dtype) for problem, dtype in zip(problems, dtypes, strict=False)
    ]
    marked = [
        pytest.param(problem, marks=pytest.mark.slow if index % fast_interval else ())
        for index, problem in enumerate(typed)
    ]
    return pytest.mark.parametrize("problem", marked, ids=cases.get_test_id)


@pytest.fixture(autouse=True)
def strict_interpreter(monkeypatch):
    interpreter.install(monkeypatch)


@pytest.mark.parametrize(
    "configuration",
    configurations.select_default(configurations.list_all(torch.device("cpu")), interval=2),
)
def test_every_configuration(configuration, monkeypatch):
    def filter_by_name(kernels):
        return [kernel for kernel in kernels if kernel.name == configuration.name]

    config = configurations.make_backward_config(configuration.problem, configuration.pass_name)
    for module in kernel_checker, norm_checkers:
        monkeypatch.setattr(module, "list_backward_configs", lambda *_: [config] if config else [])
    assert check_problem("triton", configuration.problem, quick=True, only=filter_by_name) == {
        configuration.name
    }


@parametrize_rotating_dtypes(SHARED, 0, fast_interval=2)
def test_every_backward_config(problem):
    check_problem("triton", problem, kinds=("reals",), only=lambda kernels: kernels[:1])


@parametrize_rotating_dtypes(SHARED + SPECIAL, 1)
def test_exact_and_nonfinite_data(problem):
    check_problem("triton", problem, quick=True)
    check_problem("triton", problem, quick=True, nonfinite=True)


@parametrize_rotating_dtypes(SHARED + SPECIAL, 2, fast_interval=4)
def test_64_bit_indices(problem, monkeypatch):
    monkeypatch.setattr(launch, "_INT32_INDEX_LIMIT", 0)
    check_problem("triton", problem, quick=True, misaligned=True)


@parametrize_rotating_dtypes(AFFINE, 0, fast_interval=7)
def test_affine_ops_on_every_backward_config(problem):
    assert check_problem("triton", problem, kinds=("reals",)) == {f"triton/{problem.op_name}"}


@parametrize_rotating_dtypes(AFFINE + SPECIAL_AFFINE, 1, fast_interval=5)
def test_affine_ops_on_offset_and_nonfinite_data(problem, monkeypatch):
    check_problem("triton", problem, quick=True, kinds=["offset" if problem.saved else "integers"])
    monkeypatch.setattr(launch, "_INT32_INDEX_LIMIT", 0)
    check_problem("triton", problem, quick=True, nonfinite=True, misaligned=True)


@pytest.mark.parametrize("bad", [-1, 10, 2**32 + 1, -(2**40)])
@pytest.mark.parametrize("positions", [1, 3])
def test_a_bad_target_traps_before_anything_is_read_out_of_bounds(bad, positions, monkeypatch):
    problem = cases.make_loss(4, 10, positions=positions, has_weight=True)
    logits, target, weight = (spec.empty().fill_(1) for spec in problem.operands)
    target.view(-1)[2] = bad
    for kernel in loss.forward(problem):
        with pytest.raises(IndexError, match=f"Target {bad} is out of bounds"):
            kernel.run(logits, target, weight)
    monkeypatch.setattr(loss, "_check_targets", lambda *_: None)
    for kernel in loss.forward(problem):
        with pytest.raises(InterpreterError, match="a target is out of bounds"):
            kernel.run(logits, target, weight)


@pytest.mark.parametrize("pass_name", ["forward", "dx", "dweight"])
def test_tf32_operands_are_rounded_and_not_truncated(pass_name):
    problem = cases.make_linear(4, 4, 4, tf32=True)
    almost_one = torch.full((4, 4), 1 - 2**-13)
    operands = (almost_one,) * (2 if pass_name == "forward" else 3)
    for kernel in configurations.list_kernels(problem, pass_name):
        result = kernel.run(*operands, None)[pass_name == "dweight"]
        assert torch.equal(result, torch.full((4, 4), 4.0))


def test_rounding_to_tf32_keeps_what_is_not_finite():
    gpu_nan = torch.tensor(2**31 - 1, dtype=torch.int32).view(torch.float32)
    x = torch.stack([gpu_nan, torch.tensor(torch.inf), torch.tensor(-torch.inf)])[:, None]
    for kernel in configurations.list_kernels(cases.make_linear(3, 1, 1, tf32=True), "forward"):
        y, _ = kernel.run(x, torch.ones(1, 1), torch.zeros(1))
        torch.testing.assert_close(y, x, equal_nan=True)


def test_bfloat16_is_refused_by_the_interpreter_as_shipped(monkeypatch):
    monkeypatch.undo()
    x = torch.ones(2, 2, dtype=torch.bfloat16)
    with fastcnn.use_backend("triton"), pytest.raises(fastcnn.BackendError, match="bfloat16"):
        fastcnn.nn.functional.linear(x, x)


def test_an_activation_without_a_formula_is_an_error():
    problem = cases.make_norm(1, 1, 2, "unheard_of", "none")
    (kernel,) = configurations.list_kernels(problem, "forward")
    with pytest.raises(InterpreterError, match="no formula"):
        kernel.run(torch.ones(1, 1, 2, 2), *[None] * 5)


def test_lenet_losses_match_torch():
    lenet = networks.TUTORIAL["lenet"]
    images, labels = torch.randn(8, *lenet.image), torch.randint(10, (8,))

    def generate_losses(nn):
        torch.manual_seed(0)
        model, criterion = lenet.build(nn), nn.CrossEntropyLoss()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        for _ in range(4):
            optimizer.zero_grad()
            value = criterion(model(images), labels)
            value.backward()
            optimizer.step()
            yield value.item()

    dispatch.clear()
    with fastcnn.use_backend("triton"):
        actual = list(generate_losses(fastcnn.nn))
    assert actual == pytest.approx(list(generate_losses(torch.nn)), rel=1e-5)
    assert actual[-1] < 0.9 * actual[0]
    plans = dispatch.plans()
    assert sorted(plan.problem.op_name for plan in plans) == ["conv"] * 2 + ["linear"] * 3 + [
        "loss"
    ]
    for plan in plans:
        assert plan.kernel_names and all(name.startswith("triton/") for name in plan.kernel_names)


@triton.jit
def _shifted_copy(source, destination, READ: tl.constexpr, WRITE: tl.constexpr):
    index = tl.arange(0, 4)
    tl.store(destination + index + WRITE, tl.load(source + index + READ) * 1.5)


@pytest.mark.parametrize(("access", "shifts"), [("load", (1, 0)), ("store", (0, -1))])
def test_the_interpreter_detects_an_injected_overrun(access, shifts):
    source, destination = torch.zeros(2, 8)[:, 2:6]
    with pytest.raises(InterpreterError, match=f"a {access} is out of bounds"):
        _shifted_copy[(1,)](source, destination, *shifts)


def test_the_interpreter_rounds_bfloat16_as_torch_does():
    source = torch.tensor([1 + 2**-7, 1 + 3 * 2**-7, -0.3, 3e38], dtype=torch.bfloat16)
    destination = torch.empty_like(source)
    _shifted_copy[(1,)](source, destination, 0, 0)
    assert torch.equal(destination, source * 1.5)
