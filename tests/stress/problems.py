"""Random problems of every op. Each factory takes a `random.Random`."""

import dataclasses
import math

import torch

from fastcnn.problems import (
    ACTIVATIONS,
    BLOCKED,
    ConvBnInferenceProblem,
    ConvTransposeProblem,
    DropoutProblem,
)
from tests.support import cases

# Ranges of a problem's element count, and their sampling weights. Most faults appear in the partial
# tiles of small problems, but only large ones are divided among threads and into blocks.
_SIZE_RANGE_WEIGHTS = {
    (0, 4_000): 70,
    (4_000, 30_000): 24,
    (30_000, 150_000): 5.5,
    (150_000, 800_000): 0.5,
}
_MULTIPLIES_PER_ELEMENT = 60


def _draw_count(rng, maximum):
    """Evenly spread on a log scale, and often next to a multiple of a vector's width."""
    count = int((maximum + 1) ** rng.random())
    if rng.random() < 0.3:
        width = rng.choice((4, 8, 16))
        count = count // width * width + rng.choice((-1, 0, 0, 1))
    return max(count, 1)


def _draw_pair(rng, *choices):
    first = rng.choice(choices)
    return first, first if rng.random() < 0.6 else rng.choice(choices)


def _draw_flags(rng, *names):
    return {name: rng.random() < 0.5 for name in names}


def _draw_image_shape(rng):
    return _draw_count(rng, 40), _draw_count(rng, 200), (_draw_count(rng, 90), _draw_count(rng, 90))


def _make_conv(rng, channels, filters, kernel, **geometry):
    batch, _, image = _draw_image_shape(rng)
    geometry = {
        "stride": _draw_pair(rng, 1, 1, 1, 1, 2, 2, 3, 4),
        "padding": _draw_pair(rng, 0, 0, 1, 1, 2, 3, 6),
        "dilation": _draw_pair(rng, 1, 1, 1, 1, 2, 3),
    } | geometry
    epilogue = rng.choice(("none", "none", "relu", "max", "avg", "sum"))
    flags = _draw_flags(rng, "has_bias", "allow_inexact_zeros", *cases.CHANNELS_LAST)
    return cases.make_conv(batch, channels, image, filters, kernel, epilogue, **geometry, **flags)


def _draw_kernel_size(rng):
    return _draw_pair(rng, 1, 1, 2, 3, 3, 4, 5, 7, 11)


def make_conv(rng):
    return _make_conv(rng, _draw_count(rng, 200), _draw_count(rng, 200), _draw_kernel_size(rng))


def make_winograd_conv(rng):
    extra_size = rng.choice((0, 3, 3, 5))  # For the larger tile.
    groups = rng.choice((1, 1, 1, 2, 3, 9))
    channels, filters = (groups * (extra_size + _draw_count(rng, 300 // groups)) for _ in range(2))
    options = {"stride": 1, "dilation": 1, "groups": groups}
    kernel_size = rng.choice((3, 3, 3, 3, 5, (1, 3), (1, 5), (1, 7)))
    problem = _make_conv(rng, channels, filters, kernel_size, **options)
    return dataclasses.replace(
        problem, input_size=tuple(size + extra_size for size in problem.input_size)
    )


def make_grouped_conv(rng):
    groups = rng.randint(2, 6)
    channels, filters = (groups * _draw_count(rng, 24) for _ in range(2))
    return _make_conv(rng, channels, filters, _draw_kernel_size(rng), groups=groups)


def make_pointwise_conv(rng):
    groups = rng.choice((1, 1, 2, 5))
    channels, filters = (groups * _draw_count(rng, 300 // groups) for _ in range(2))
    problem = _make_conv(
        rng, channels, filters, 1, stride=rng.choice((1, 2)), padding=0, groups=groups
    )
    nchw = {"input_channels_last": False, "output_channels_last": False}
    return dataclasses.replace(problem, epilogue=rng.choice(("none", "relu")), **nchw)


def make_full_image_conv(rng):
    """Its filters are as large as the image."""
    problem = _make_conv(
        rng,
        _draw_count(rng, 300),
        _draw_count(rng, 300),
        _draw_kernel_size(rng),
        padding=0,
        dilation=1,
    )
    return dataclasses.replace(problem, input_size=problem.kernel_size)


def make_depthwise_conv(rng):
    width, groups = rng.choice((1, 1, 1, 2, 4, 8)), 1 + _draw_count(rng, 50)
    if width == 1 and rng.random() < 0.5:
        return _make_conv(
            rng, groups, groups * rng.choice((1, 1, 1, 2)), _draw_kernel_size(rng), groups=groups
        )
    sliding = {"stride": rng.choice((1, 2)), "dilation": 1, "groups": groups}
    return _make_conv(rng, groups * width, groups * width, rng.choice((3, 3, 5, 7)), **sliding)


def _make_any_conv(rng):
    make = rng.choice(
        2 * (make_conv, make_winograd_conv, make_grouped_conv, make_depthwise_conv)
        + (make_pointwise_conv, make_full_image_conv)
    )
    return dataclasses.replace(make(rng), epilogue="none")


def make_conv_for_batch_norm(rng):
    """A conv with more than one value for each channel's statistics."""
    problem = _make_any_conv(rng)
    return dataclasses.replace(problem, batch_size=problem.batch_size + 1)


def _draw_activation(rng):
    return {"activation": rng.choice(ACTIVATIONS), "negative_slope": rng.choice((0.01, 0.2, -0.5))}


def make_conv_bn_inference(rng):
    flags = _draw_flags(rng, "has_scale", "has_shift", "has_residual")
    fields = vars(_make_any_conv(rng)) | {"training": False}
    return ConvBnInferenceProblem(
        **fields, **flags, **_draw_activation(rng), eps=rng.choice((1e-5, 0.5))
    )


def make_conv_transpose(rng):
    plain = vars(_make_any_conv(rng))
    names = (field.name for field in dataclasses.fields(ConvTransposeProblem))
    return ConvTransposeProblem(
        **{name: plain[name] for name in names if name in plain},
        output_padding=tuple(rng.randrange(stride) for stride in plain["stride"]),
    )


def make_pool(rng):
    batch, channels, image = _draw_image_shape(rng)
    kind, shape = rng.choice(("max", "avg")), rng.choice(("halving", "global", "any", "any"))
    options = _draw_flags(rng, "channels_last", "ceil_mode")
    if kind == "max":
        options |= _draw_flags(rng, "relu")
    else:
        options |= _draw_flags(rng, "count_include_pad")
        options["divisor"] = rng.choice((None, None, None, 1, 3, -2))
    if shape == "global":
        return cases.make_pool(kind, batch, channels, image, image, **options)
    if shape == "halving":
        return cases.make_pool(kind, batch, channels, (image[0], image[1] + 7), 2, **options)
    kernel, stride = (
        _draw_pair(rng, 1, 2, 2, 3, 3, 3, 4, 5, 9, 15),
        _draw_pair(rng, 1, 1, 2, 2, 3, 7),
    )
    options["padding"] = tuple(rng.randint(0, size // 2) for size in kernel)
    if kind == "max":
        options["dilation"] = _draw_pair(rng, 1, 1, 1, 2, 3)
    return cases.make_pool(kind, batch, channels, image, kernel, stride, **options)


def make_norm(rng):
    statistics = rng.choice(("batch", "batch", "running", "none"))
    options = _draw_flags(
        rng, "channels_last", "has_weight", "has_bias", "has_residual", "has_running_stats"
    )
    options["has_running_stats"] |= statistics == "running"
    options |= {"eps": rng.choice((1e-5, 1e-3, 0.5)), "momentum": rng.choice((0.0, 0.1, 1.0))}
    return cases.make_norm(
        *_draw_image_shape(rng), statistics=statistics, **_draw_activation(rng), **options
    )


def make_linear(rng):
    return cases.make_linear(
        *(_draw_count(rng, 3000) for _ in range(3)), **_draw_flags(rng, "has_bias", "relu")
    )


def make_loss(rng):
    classes, soft = _draw_count(rng, rng.choice((70, 50_000))), rng.random() < 0.3
    return cases.make_loss(
        _draw_count(rng, 3000),
        classes,
        positions=rng.choice((1, _draw_count(rng, 3000))),
        soft_target=soft,
        ignore_index=-100 if soft else rng.choice((-100, 0, classes - 1, classes + 5)),
        smoothing=rng.choice((0.0, 0.0, 0.1, 1.0)),
        reduction=rng.choice(("none", "mean", "sum")),
        **_draw_flags(rng, "has_weight"),
    )


def make_dropout(rng):
    batch, channels, image = _draw_image_shape(rng)
    return DropoutProblem(
        device=torch.device("cpu"),
        dtype=torch.float32,
        batch_size=1,
        training=True,
        shape=(batch, channels, *image),
        p=rng.choice((1e-3, 0.1, 0.5, 0.9)),
        **_draw_flags(rng, "channels_last"),
    )


def _is_valid(problem):
    if min(problem.output.shape, default=1) < 1:
        return False
    if problem.op_name == "pool":
        return problem.kind == "avg" or math.prod(problem.kernel_size) <= BLOCKED
    if problem.op_name == "norm" and problem.statistics == "batch":
        return problem.reduction_size > 1
    return problem.op_name != "norm" or problem.statistics != "none" or problem.activation != "none"


def _estimate_size(problem):
    first, *others = (spec for spec in problem.operands if spec)
    elements = first.numel + problem.output.numel + sum(spec.numel for spec in others)
    if problem.op_name not in ("conv", "conv_bn_inference", "conv_transpose", "linear"):
        return elements
    result = first if problem.op_name == "conv_transpose" else problem.output
    multiplies = result.numel * math.prod(others[0].shape[1:])
    multiplies *= 4 if getattr(problem, "has_pool", False) else 1
    return max(elements, multiplies // _MULTIPLIES_PER_ELEMENT)


def draw_problem(make, rng):
    """A valid problem from the factory, in a random range of sizes."""
    ((minimum, maximum),) = rng.choices(
        list(_SIZE_RANGE_WEIGHTS), list(_SIZE_RANGE_WEIGHTS.values())
    )
    while True:
        problem = make(rng)
        if _is_valid(problem) and minimum <= _estimate_size(problem) < maximum:
            return problem
