"""Numbered random cases. A seed and a number fix the problem, its data and how it runs."""

import random
from collections.abc import Callable
from typing import NamedTuple

import torch

from fastcnn.backends import cpu
from fastcnn.problems import Problem
from tests.stress.launches import use_kernel_threads

from . import checks, problems

# The sampling weight of each (problem factory, check) pair.
_CASE_WEIGHTS = {
    (problems.make_conv, checks.check_kernels): 14,
    (problems.make_winograd_conv, checks.check_kernels): 9,
    (problems.make_pointwise_conv, checks.check_kernels): 3,
    (problems.make_full_image_conv, checks.check_kernels): 1,
    (problems.make_grouped_conv, checks.check_kernels): 5,
    (problems.make_depthwise_conv, checks.check_kernels): 8,
    (problems.make_conv_bn_inference, checks.check_conv_bn_inference): 9,
    (problems.make_conv_for_batch_norm, checks.check_conv_bn_training): 6,
    (problems.make_conv_for_batch_norm, checks.check_execution_plan): 4,
    (problems.make_pool, checks.check_kernels): 13,
    (problems.make_norm, checks.check_kernels): 10,
    (problems.make_linear, checks.check_kernels): 6,
    (problems.make_loss, checks.check_kernels): 8,
    (problems.make_dropout, checks.check_dropout): 2,
    (problems.make_conv_transpose, checks.check_public_function): 6,
    (problems.make_conv, checks.check_public_function): 2,
    (problems.make_winograd_conv, checks.check_public_function): 1,
    (problems.make_pointwise_conv, checks.check_public_function): 1,
    (problems.make_full_image_conv, checks.check_public_function): 1,
    (problems.make_depthwise_conv, checks.check_public_function): 1,
    (problems.make_pool, checks.check_public_function): 2,
    (problems.make_norm, checks.check_public_function): 1.5,
    (problems.make_linear, checks.check_public_function): 1,
    (problems.make_loss, checks.check_public_function): 1.5,
}
_THREADS = (1, 1, 2, 2, 3, 4, *range(1, 18), 24, 33, 64)
# Neighbouring cases share a thread count, as each change starts or ends threads.
_CASES_PER_THREAD_COUNT = 10


class Case(NamedTuple):
    problem: Problem
    check: Callable
    isa: str
    threads: int
    rng: random.Random

    @classmethod
    def from_number(cls, seed, number):
        rng = random.Random(f"{seed} {number}")
        ((make, check),) = rng.choices(list(_CASE_WEIGHTS), list(_CASE_WEIGHTS.values()))
        threads = random.Random(f"{seed} team {number // _CASES_PER_THREAD_COUNT}").choice(_THREADS)
        isas = cpu.supported_isas()
        return cls(
            problems.draw_problem(make, rng),
            check,
            isas[int(rng.random() * len(isas))],
            threads,
            rng,
        )

    def __str__(self):
        return f"{self.check.__name__}, {self.isa}, {self.threads} threads: {self.problem}"

    def run(self):
        """Returns the op and name of each kernel that ran."""
        torch.default_generator.manual_seed(self.rng.getrandbits(32))
        with cpu.use_isa(self.isa), use_kernel_threads(self.threads):
            names = self.check(self.problem, self.rng)
        return sorted(f"{self.problem.op_name} {name}" for name in names)
