"""One small problem for each tile configuration, found by sweeping what the choice depends on.

A kernel's name states its configuration and does not depend on the batch size. So the interpreter
runs at a small batch exactly the code that the compiler inspects at a large one.
"""

import dataclasses
import itertools
from typing import NamedTuple

import pytest
import torch

from fastcnn.backends.triton import conv, group_norm, layer_norm, linear, loss, norm, pool, scale
from fastcnn.problems import BackwardConfig, Problem
from fastcnn.problems.affine import AffineProblem
from tests.support import cases

_MODULES = {"conv": conv, "linear": linear, "loss": loss, "norm": norm, "pool": pool}
_MODULES |= {"group_norm": group_norm, "layer_norm": layer_norm, "scale": scale}
_PASSES = {"forward": None, "dx": (True, False, False), "dweight": (False, True, True)}
_PRECISIONS = {"ieee": torch.float32, "tf32": torch.float32, "half": None}


class Configuration(NamedTuple):
    problem: Problem
    pass_name: str  # A key of _PASSES.
    name: str

    def __str__(self):
        kernel_name = self.name.removeprefix("triton/")
        return f"{self.pass_name}-{kernel_name}-{cases.get_test_id(self.problem)}"


def make_backward_config(problem, pass_name):
    output_mask = _PASSES[pass_name]
    if output_mask and isinstance(problem, AffineProblem):  # All its gradients come from one pass.
        output_mask = (*(spec is not None for spec in problem.operands[:4]), False, False)
    return output_mask and BackwardConfig(output_mask[: len(problem.operands)], problem.output)


def list_kernels(problem, pass_name):
    module, config = _MODULES[problem.op_name], make_backward_config(problem, pass_name)
    return module.backward(problem, config) if config else module.forward(problem)


def _generate_gemm_problems():
    epilogues = itertools.cycle(("max", "relu", "none", "avg", "sum"))
    widths = (8, 24, 48, 136)
    for channels, filters, channels_last in itertools.product(
        (1, 3, *widths), widths, (True, False)
    ):
        problem = cases.make_conv(2, channels, (8, 6), filters, 3, next(epilogues), padding=1)
        yield cases.to_layout(problem, channels_last)
    yield cases.make_conv(2, 16, (8, 6), 16, 3, "relu", stride=2, padding=1)
    for inputs, outputs in itertools.product((10, *widths, 520), repeat=2):
        yield cases.make_linear(19, inputs, outputs, relu=inputs != 10)


def _generate_pool_and_loss_problems():
    for kind, channels_last, channels in itertools.product(("max", "avg"), (False, True), (8, 3)):
        layout = {"channels_last": channels_last}
        yield cases.make_pool(kind, 2, channels, (9, 12), 3, 2, padding=1, **layout)
        yield cases.make_pool(kind, 2, channels, (9, 12), 5, 3, **layout)
        for side in (2, 7, 15) if kind == "max" else (2, 7, 15, 70):
            yield cases.make_pool(kind, 2, channels, side, side, **layout)
    for classes in (2, 10, 100, 200, 1000, 3000, 16000, 20000):
        yield cases.make_loss(3, classes)
        yield cases.make_loss(3, classes, soft_target=True, has_weight=True, smoothing=0.1)
    for classes in (2, 10, 21, 150, 600):
        yield cases.make_loss(2, classes, positions=70)
        yield cases.make_loss(2, classes, positions=70, has_weight=True, smoothing=0.1)


def _generate_depthwise_problems():
    def make_depthwise(channels, kernel, epilogue, **options):
        return cases.make_conv(
            2, channels, (9, 8), channels, kernel, epilogue, groups=channels, **options
        )

    yield make_depthwise(64, 3, "relu", padding=1, **cases.CHANNELS_LAST)
    yield make_depthwise(24, 5, "none", stride=2, padding=2, **cases.CHANNELS_LAST)
    yield make_depthwise(6, 3, "max", padding=1)


def _generate_norm_problems():
    yield cases.make_norm(
        2, 64, (5, 6), "relu", has_residual=True, channels_last=True, is_mixed_precision=True
    )
    yield cases.make_norm(2, 3, (12, 14), "gelu")


def _generate_cases():
    halves = itertools.cycle((torch.float16, torch.bfloat16, torch.bfloat16))
    for problem, (precision, dtype) in itertools.product(
        _generate_gemm_problems(), _PRECISIONS.items()
    ):
        problem = dataclasses.replace(
            problem, dtype=dtype or next(halves), tf32=precision == "tf32"
        )
        for pass_name in _PASSES:
            yield ("gemm", precision), problem, pass_name
    for problem, dtype in itertools.product(
        [*_generate_depthwise_problems(), *_generate_norm_problems()], (torch.float32, None)
    ):
        problem = dataclasses.replace(problem, dtype=dtype or next(halves))
        for pass_name in _PASSES if problem.op_name == "conv" else ("forward", "dx"):
            yield (problem.op_name, problem.input.shape[1], dtype), problem, pass_name
    for problem, dtype in itertools.product(
        _generate_pool_and_loss_problems(), (torch.float32, None)
    ):
        problem = dataclasses.replace(problem, dtype=dtype or next(halves))
        for pass_name in ("forward", "dx"):
            yield problem.op_name, problem, pass_name


def list_all(device):
    """Test parameters. A configuration that several precisions share is `slow` in all but one."""
    configurations = {}
    for family, problem, pass_name in _generate_cases():
        problem = dataclasses.replace(problem, device=device)
        for kernel in list_kernels(problem, pass_name):
            configurations.setdefault(
                (family, pass_name, kernel.name), Configuration(problem, pass_name, kernel.name)
            )
    default_entries = {
        (entry.pass_name, entry.name): entry for entry in configurations.values()
    }.values()
    return [
        pytest.param(
            entry, id=str(entry), marks=() if entry in default_entries else pytest.mark.slow
        )
        for entry in configurations.values()
    ]


def select_default(entries, interval):
    """Marks as `slow` all but one of every `interval` entries."""
    return [
        pytest.param(*entry.values, id=entry.id, marks=pytest.mark.slow)
        if index % interval
        else entry
        for index, entry in enumerate(entries)
    ]
