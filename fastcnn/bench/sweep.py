"""Random cases for every op, to find the shapes on which fastcnn is slowest relative to torch."""

import itertools
import math
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from . import architectures, cases
from .cases import Case

# A case beyond either limit is resampled, because it would take seconds per call.
MAX_ELEMENTS = 1 << 24
MAX_MULTIPLY_ADDS = 1 << 32

Shape = tuple[int, ...]


class CaseParameters(NamedTuple):
    op: str
    shape: Shape
    options: dict[str, Any]


class ShapeSampler(random.Random):
    def sample_size(self, minimum: int, maximum: int) -> int:
        """Samples from a log-uniform distribution."""
        return int(math.exp(self.uniform(math.log(minimum + 0.001), math.log(maximum + 1))))

    def sample_channel_count(self, maximum: int = 512) -> int:
        """Half of the results are multiples of 8, as in most networks."""
        count = self.sample_size(1, maximum)
        return count // 8 * 8 if count > 8 and self.random() < 0.5 else count

    def sample_image_shape(self, channels: int | None = None) -> Shape:
        height = self.sample_size(7, 224)
        width = height if self.random() < 0.7 else self.sample_size(7, 224)
        return self.sample_size(1, 256), channels or self.sample_channel_count(), height, width

    def sample_window(self, kernel_sizes: Shape) -> dict[str, int]:
        k, stride = self.choice(kernel_sizes), self.choice((1, 1, 1, 2))
        return {"k": k, "stride": stride, "pad": self.choice((0, k // 2, k // 2))}


def _sample_conv(sampler: ShapeSampler) -> CaseParameters:
    return CaseParameters(
        "conv",
        sampler.sample_image_shape(),
        {"out": sampler.sample_channel_count(), **sampler.sample_window((1, 3, 3, 3, 5, 7))},
    )


def _sample_conv_block(sampler: ShapeSampler) -> CaseParameters:
    op, shape, options = _sample_conv(sampler)
    return CaseParameters(op, shape, options | {"pool": sampler.choice(("max", "max", "avg"))})


def _sample_depthwise_conv(sampler: ShapeSampler) -> CaseParameters:
    shape = sampler.sample_image_shape()
    options = {"out": shape[1], "groups": shape[1], "relu": sampler.randrange(2)}
    return CaseParameters("conv", shape, options | sampler.sample_window((3, 3, 5, 7)))


def _sample_grouped_conv(sampler: ShapeSampler) -> CaseParameters:
    groups = sampler.sample_size(2, 32)
    channels = groups * sampler.sample_size(2, 16)
    options = {"out": channels, "groups": groups, **sampler.sample_window((1, 3, 3))}
    return CaseParameters("conv", sampler.sample_image_shape(channels), options)


def _sample_conv_transpose(sampler: ShapeSampler) -> CaseParameters:
    k, stride, pad = sampler.choice(((2, 2, 0), (3, 1, 1), (3, 2, 1), (4, 2, 1)))
    return CaseParameters(
        "convt",
        sampler.sample_image_shape(),
        {"out": sampler.sample_channel_count(), "k": k, "stride": stride, "pad": pad},
    )


def _make_pool_sampler(op: str) -> Callable[[ShapeSampler], CaseParameters]:
    def sample(sampler: ShapeSampler) -> CaseParameters:
        k, stride, pad = sampler.choice(((2, 2, 0), (3, 2, 0), (3, 2, 1), (3, 1, 1), (5, 3, 0)))
        return CaseParameters(
            op, sampler.sample_image_shape(), {"k": k, "stride": stride, "pad": pad}
        )

    return sample


def _sample_loss(sampler: ShapeSampler) -> CaseParameters:
    matrix_shape = sampler.sample_size(1, 1 << 16), sampler.sample_size(2, 1 << 15)
    shape = (
        matrix_shape
        if sampler.random() < 0.7
        else sampler.sample_image_shape(sampler.sample_size(2, 200))
    )
    return CaseParameters("loss", shape, sampler.choice(({}, {}, {"smoothing": 0.1}, {"soft": 1})))


def _sample_linear(sampler: ShapeSampler) -> CaseParameters:
    shape = sampler.sample_size(1, 256), sampler.sample_channel_count(1 << 14)
    return CaseParameters(
        "linear",
        shape,
        {"out": sampler.sample_channel_count(1 << 12), "relu": sampler.randrange(2)},
    )


def _make_default_sampler(op: str) -> Callable[[ShapeSampler], CaseParameters]:
    return lambda sampler: CaseParameters(op, sampler.sample_image_shape(), {})


SAMPLERS = {
    op: _make_default_sampler(op)
    for op, options in cases.DEFAULT_OPTIONS.items()
    if "net" not in options
}
SAMPLERS |= {op: _make_pool_sampler(op) for op in ("maxpool", "avgpool", "sumpool")}
SAMPLERS |= {
    "conv": _sample_conv,
    "convt": _sample_conv_transpose,
    "loss": _sample_loss,
    "linear": _sample_linear,
}
SAMPLERS |= {
    "block": _sample_conv_block,
    "depthwise": _sample_depthwise_conv,
    "grouped": _sample_grouped_conv,
}


def _is_within_limits(case: Case) -> bool:
    with torch.device("meta"):
        module, x = case.build(torch.nn), torch.empty(case.shape)
        y = x if case.op == "loss" else module(x)
    output_positions = (
        y.numel() // y.shape[1] * (1 if case.options.get("pool", "none") == "none" else 4)
    )
    multiply_adds = output_positions * sum(parameter.numel() for parameter in module.parameters())
    return max(x.numel(), y.numel()) <= MAX_ELEMENTS and multiply_adds <= MAX_MULTIPLY_ADDS


def _crashes_baseline(case: Case) -> bool:
    """oneDNN overruns a buffer, and crashes or hangs, in the channels-last weight gradient of a
    strided 1x1 conv whose channels do not fill a vector."""
    options = case.options
    pointwise = case.op == "conv" and options["k"] == 1
    return pointwise and options["stride"] > 1 and case.shape[1] // options["groups"] < 16


def _generate_suite(suite: str, sampler: ShapeSampler) -> Iterator[Case]:
    while True:
        op, shape, options = SAMPLERS[suite](sampler)
        tokens = [f"{op}:{'x'.join(map(str, shape))}"]
        tokens += [f"{key}={value}" for key, value in options.items()]
        if len(shape) == 4 and sampler.random() < 0.5:
            tokens.append("nhwc")
        case = cases.parse_case(",".join(tokens), suite)
        # The 2x2 pool needs a conv output of at least 2x2.
        is_large_enough = suite != "block" or min(shape[2:]) >= options["k"] + 2
        if is_large_enough and _is_within_limits(case) and not _crashes_baseline(case):
            yield case


def generate_architecture_cases(count: int, seed: int) -> list[Case]:
    """Returns a training case and an inference case for each of `count` models from timm."""
    return [
        cases.parse_case(description + flag, suite)
        for description in architectures.draw_cases(count, seed)
        for suite, flag in (("timm-train", ""), ("timm-infer", ",infer"))
    ]


def generate_cases(count: int, seed: int) -> list[Case]:
    """Returns `count` cases per suite. For one `seed`, a larger `count` only appends cases."""
    return [
        case
        for suite in SAMPLERS
        for case in itertools.islice(_generate_suite(suite, ShapeSampler(f"{seed} {suite}")), count)
    ]
