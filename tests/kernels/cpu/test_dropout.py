"""The random bits of the CPU dropout. Seeds are fixed, so no test here fails by chance."""

import dataclasses
import math

import pytest
import torch

from fastcnn import backends
from fastcnn.backends import cpu
from fastcnn.problems import BackwardConfig, DropoutProblem

SIZE = 1 << 20
# In standard deviations. A million fair draws stay below it.
LIMIT = 5.5


def make_problem(size, p):
    return DropoutProblem(
        device=torch.device("cpu"),
        dtype=torch.float32,
        batch_size=1,
        training=True,
        shape=(size,),
        p=p,
    )


def generate_mask(seed, p=0.5, size=SIZE):
    (kernel,) = backends.list_kernels("cpu", make_problem(size, p))
    return kernel.run(torch.ones(size), torch.tensor(seed))[0] != 0


def generate_signs(seed, size=SIZE):
    return generate_mask(seed, size=size).double() * 2 - 1


@pytest.mark.parametrize("size", [1, 15, 4097, 100_003])
def test_bits_depend_on_neither_threads_nor_instruction_set(set_threads, size):
    expected = generate_mask(7, size=200_000)[:size]
    for name in cpu.supported_isas():
        for threads in (1, 3):
            set_threads(threads)
            with cpu.use_isa(name):
                assert torch.equal(generate_mask(7, size=size), expected)


def test_both_passes_multiply_by_the_same_factors(isa):
    problem, x = make_problem(1001, 0.3), torch.randn(1001)
    x[::7] = math.inf
    expected = x * (generate_mask(5, 0.3, 1001) * torch.tensor(1 / 0.7))
    for config in (None, BackwardConfig((True, False), problem.output)):
        (kernel,) = backends.list_kernels("cpu", problem, config)
        result, _ = kernel.run(x, torch.tensor(5))
        torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("p", [1e-12, 1e-4, 0.1, 0.2, 0.5, 0.9, 0.9999, 1 - 1e-12])
def test_the_dropped_fraction_is_p(p):
    dropped = SIZE - int(generate_mask(1, p).sum())
    assert abs(dropped - SIZE * p) <= LIMIT * math.sqrt(SIZE * p * (1 - p))


@pytest.mark.parametrize("width", [16, 1000, 4096])
@pytest.mark.parametrize("axis", [0, 1])
def test_row_and_column_counts_vary_as_binomials_do(width, axis):
    table = generate_signs(2)[: SIZE // width * width].view(-1, width)
    squares = table.sum(axis).square() / table.shape[axis]
    assert abs(squares.mean() - 1) <= LIMIT * math.sqrt(2 / len(squares))


@pytest.mark.parametrize("p", [0.2, 0.5])
def test_runs_of_eight_are_independent(p):
    bit_values = 1 << torch.arange(8)
    counts = (generate_mask(3, p).view(-1, 8) * bit_values).sum(1).bincount(minlength=256)
    ones = ((torch.arange(256)[:, None] & bit_values) != 0).sum(1).double()
    expected = SIZE / 8 * (1 - p) ** ones * p ** (8 - ones)
    chi_square = ((counts - expected).square() / expected).sum()
    assert abs(chi_square - 255) <= LIMIT * math.sqrt(2 * 255)


@pytest.mark.parametrize("seeds", [(0, 0), (0, 1), (1, 1 + 2**32), (-1, 2**63 - 1)])
def test_no_correlation_at_any_lag(seeds):
    first, second = (torch.fft.rfft(generate_signs(seed)) for seed in seeds)
    correlation = torch.fft.irfft(first * second.conj()) / math.sqrt(SIZE)
    # A sequence matches itself at lag 0, and at half its length each product counts twice.
    lags = slice(1, SIZE // 2) if seeds[0] == seeds[1] else slice(None)
    assert correlation[lags].abs().max() <= LIMIT


def test_consecutive_seeds_are_unbiased_per_element():
    sums = sum(generate_signs(seed, 64) for seed in range(1024))
    assert sums.abs().max() <= LIMIT * math.sqrt(1024)


@pytest.mark.parametrize("shape", [(2, 3, 5, 7), (3, 40, 33, 29)])
def test_bits_do_not_depend_on_the_layout(isa, set_threads, shape):
    set_threads(3)
    problem = dataclasses.replace(make_problem(1, 0.5), shape=shape, channels_last=True)
    (kernel,) = backends.list_kernels("cpu", problem)
    output, _ = kernel.run(problem.output.empty().fill_(1), torch.tensor(7))
    assert torch.equal(output.flatten() != 0, generate_mask(7, size=math.prod(shape)))
