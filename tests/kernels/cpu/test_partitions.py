"""The CPU conv and linear kernels, under every partition of a problem into tiles and threads."""

import itertools
import random

import pytest
import torch

from fastcnn import backends
from fastcnn.problems import BackwardConfig
from tests.support import cases
from tests.support.kernel_harness import check_problem

THREADS = (1, 2, 3, 7)


def make_random_conv(seed):
    rng = random.Random(seed)

    def draw_pair(*choices):
        return rng.choice(choices), rng.choice(choices)

    kernel, stride, dilation = (
        draw_pair(1, 2, 3, 3, 5),
        draw_pair(1, 1, 1, 2, 3),
        draw_pair(1, 1, 1, 2),
    )
    groups = rng.choice((1, 1, 1, 2, 3))
    batch = rng.choice((1, 1, 2, 3, 5, 17, 35))
    image = tuple(
        d * (k - 1) + 1 + s + rng.randrange(4 + 64 // batch)
        for k, s, d in zip(kernel, stride, dilation, strict=True)
    )
    return cases.make_conv(
        batch,
        groups * rng.choice((1, 2, 3, 8, 19)),
        image,
        groups * rng.randint(1, 20),
        kernel,
        rng.choice(("none", "relu", "max", "avg", "sum")),
        stride=stride,
        padding=draw_pair(0, 0, 1, 2, 6),
        dilation=dilation,
        groups=groups,
        has_bias=rng.random() < 0.7,
        **{layout: rng.random() < 0.5 for layout in cases.CHANNELS_LAST},
    )


def make_random_linear(seed):
    rng = random.Random(seed)
    sizes = [rng.randint(1, limit) for limit in rng.sample((8, 40, 150, 600, 2500), 3)]
    return cases.make_linear(*sizes, has_bias=rng.random() < 0.7, relu=rng.random() < 0.5)


@pytest.mark.parametrize("make", [make_random_conv, make_random_linear])
@pytest.mark.parametrize("seed", range(24))
def test_random_problems(isa, set_threads, make, seed):
    set_threads(THREADS[seed % len(THREADS)])
    assert check_problem("cpu", make(seed), quick=True, misaligned=True)


@pytest.mark.parametrize("channels_last", [False, True])
def test_threads_share_one_image(isa, set_threads, channels_last):
    set_threads(7)
    problem = cases.to_layout(
        cases.make_conv(2, 5, (61, 67), 12, 5, "relu", padding=2), channels_last
    )
    assert check_problem("cpu", problem, kinds=("reals",), quick=True)


def test_one_kernel_serves_any_thread_count(isa, set_threads):
    problem = cases.make_conv(3, 4, (40, 37), 9, 3, padding=1)
    x, weight = (spec.empty().random_(-3, 4) for spec in problem.operands[:2])
    kernels = backends.list_kernels("cpu", problem)
    expected = torch.conv2d(x.double(), weight.double(), padding=1).float()
    assert kernels
    for kernel, threads in itertools.product(kernels, THREADS):
        set_threads(threads)
        assert torch.equal(kernel.run(x, weight, None)[0], expected)


@pytest.mark.parametrize("name", ["cpu/patches", "cpu/direct"])
@pytest.mark.parametrize("batch", [1, 19])
def test_infinite_corner_reaches_only_its_own_tap(isa, batch, name):
    """Idle lanes and partial tiles must not multiply the infinity by their zeros."""
    problem = cases.make_conv(batch, 2, (25, 31), 3, 3)
    x, weight, grad = (spec.empty().fill_(1) for spec in (*problem.operands[:2], problem.output))
    x[-1, 1, -1, -1] = torch.inf
    kernels = backends.list_kernels(
        "cpu", problem, BackwardConfig((True, True, True), problem.output)
    )
    (kernel,) = (kernel for kernel in kernels if kernel.name == name)
    dx, dweight, dbias = kernel.run(grad, x, weight, None)
    expected = torch.zeros_like(dweight, dtype=torch.bool)
    expected[:, 1, -1, -1] = True
    assert torch.equal(~dweight.isfinite(), expected)
    assert dx.isfinite().all() and dbias.isfinite().all()


@pytest.mark.parametrize(
    "problem",
    [
        cases.make_conv(8, 1, 500, 2, 1),
        cases.make_conv(2, 1, 500, 2, 3),
        cases.make_linear(500_000, 3, 2),
    ],
    ids=cases.get_test_id,
)
def test_long_sums_of_one_sign_stay_accurate(isa, problem):
    x, weight, grad = (spec.empty().fill_(0.1) for spec in (*problem.operands[:2], problem.output))
    kernels = backends.list_kernels(
        "cpu", problem, BackwardConfig((False, True, True), problem.output)
    )
    assert kernels
    for kernel in kernels:
        _, dweight, dbias = kernel.run(grad, x, weight, None)
        terms = grad.numel() // len(dbias)
        for actual, term in (dbias, 0.1), (dweight, 0.01):
            expected = torch.full_like(actual, terms * term)
            torch.testing.assert_close(actual, expected, rtol=1e-5, atol=0)


def test_a_receptive_field_too_large_to_pack_falls_back():
    problem = cases.make_conv(1, 2048, 64, 8, 3, dilation=36, padding=36)
    for config in None, BackwardConfig((True, True, True), problem.output):
        kernels = backends.list_kernels("cpu", problem, config)
        assert [(kernel.name, kernel.is_faster_than_aten) for kernel in kernels] == [
            ("cpu/direct", False)
        ]
