"""Checks of the CUDA dropout kernel that run both in the emulator and on a GPU."""

import math

import torch

from fastcnn import backends
from fastcnn.problems import BackwardConfig, DropoutProblem
from tests.support import memory

# Pairs of a shape and whether it is channels-last.
LAYOUTS = [
    ((), False),
    ((3,), False),
    ((5, 823), False),
    ((2, 3, 5, 7), False),
    ((2, 3, 5, 7), True),
    ((3, 8, 4, 6), True),
    ((2, 70, 9, 10), True),
]


def check_dropout(device, dtype, shape, channels_last):
    """Both passes must equal the torch backend's, bit for bit, at any alignment."""
    options = {"batch_size": 1, "training": True, "p": 0.3, "channels_last": channels_last}
    problem = DropoutProblem(device=device, dtype=dtype, shape=shape, **options)
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device)
    values.view(-1)[1::7] = math.inf
    configs = None, BackwardConfig((True, False), problem.output)
    for config, seed_value in zip(configs, (2**63 - 5, -(2**40) + 3), strict=True):
        (kernel,), (reference,) = (
            backends.list_kernels(name, problem, config) for name in ("cuda", "torch")
        )
        seed = torch.tensor(seed_value, device=device)
        for is_misaligned in (False, True):
            x = memory.copy_to_spec(values, problem.output, misaligned=is_misaligned)
            actual, expected = kernel.run(x, seed)[0], reference.run(x, seed)[0]
            torch.testing.assert_close(
                actual, expected, rtol=0, atol=0, equal_nan=True, check_stride=True
            )
