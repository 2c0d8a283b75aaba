"""CPU float32 problems, to vary with `dataclasses.replace`.

The small lists cover every option at sizes that are no multiple of a tile, and are fast enough for
emulators. The LARGE lists span several tiles, threads and vector widths, for native backends.
"""

import dataclasses

import torch

from fastcnn.problems import ConvProblem, LinearProblem, LossProblem, NormProblem, PoolProblem

_COMMON = {"device": torch.device("cpu"), "dtype": torch.float32, "training": True}
_PAIR_FIELDS = ("input_size", "kernel_size", "stride", "padding", "dilation")
CHANNELS_LAST = {
    "input_channels_last": True,
    "weight_channels_last": True,
    "output_channels_last": True,
}


def make_problem(problem_type, **fields):
    for name in _PAIR_FIELDS:
        if isinstance(fields.get(name), int):
            fields[name] = (fields[name], fields[name])
    return problem_type(**{**_COMMON, **fields})


def make_conv(batch, channels, image, filters, kernel, epilogue="none", **options):
    sizes = {
        "batch_size": batch,
        "in_channels": channels,
        "input_size": image,
        "out_channels": filters,
    }
    return make_problem(ConvProblem, **sizes, kernel_size=kernel, epilogue=epilogue, **options)


def make_pool(kind, batch, channels, image, kernel, stride=None, **options):
    sizes = {"batch_size": batch, "channels": channels, "input_size": image}
    return make_problem(
        PoolProblem, kind=kind, **sizes, kernel_size=kernel, stride=stride or kernel, **options
    )


def make_linear(batch, in_features, out_features, **options):
    sizes = {"batch_size": batch, "in_features": in_features, "out_features": out_features}
    return make_problem(LinearProblem, **sizes, **options)


def make_loss(batch, classes, **options):
    return make_problem(LossProblem, batch_size=batch, classes=classes, **options)


def make_norm(batch, channels, image, activation="none", statistics="batch", **options):
    if statistics == "none":
        options |= dict.fromkeys(("has_weight", "has_bias", "has_running_stats"), False)
    sizes = {"batch_size": batch, "channels": channels, "input_size": image}
    return make_problem(
        NormProblem, **sizes, activation=activation, statistics=statistics, **options
    )


def to_layout(problem, channels_last):
    """The problem with all of its images in one layout."""
    names = {"conv": CHANNELS_LAST, "pool": ("channels_last",), "norm": ("channels_last",)}.get(
        problem.op_name, ()
    )
    return dataclasses.replace(problem, **dict.fromkeys(names, channels_last))


def get_test_id(problem):
    """A test id: the fields that differ from their defaults."""
    parts = [problem.op_name]
    for field in dataclasses.fields(problem):
        value = getattr(problem, field.name)
        if value != _COMMON.get(field.name, field.default):
            text = "x".join(map(str, value)) if isinstance(value, tuple) else str(value)
            parts.append(field.name if value is True else f"{field.name}={text}")
    return "-".join(parts).replace("torch.", "")


CONV = [
    make_conv(1, 1, 1, 1, 1),
    make_conv(2, 3, (7, 6), 5, 3),
    make_conv(2, 3, (6, 7), 4, 3, "relu", padding=1, **CHANNELS_LAST),
    make_conv(3, 1, (10, 12), 6, 5, "max", padding=2),
    make_conv(2, 6, (9, 11), 7, 5, "max", **CHANNELS_LAST),
    make_conv(2, 2, (9, 7), 3, 3, "avg"),
    make_conv(2, 4, (6, 8), 8, 3, "avg", padding=1, **CHANNELS_LAST),
    make_conv(2, 3, (7, 8), 5, 2, "sum", has_bias=False),
    make_conv(1, 5, (6, 5), 3, (1, 3), "sum", padding=(0, 1), **CHANNELS_LAST),
    make_conv(2, 3, (9, 10), 4, 3, stride=2, padding=1),
    make_conv(2, 2, (12, 11), 5, 3, "max", stride=2, padding=1, **CHANNELS_LAST),
    make_conv(2, 3, (11, 9), 2, (3, 2), "relu", stride=(3, 2), padding=(0, 1), has_bias=False),
    make_conv(2, 4, (7, 8), 3, 1, stride=3, **CHANNELS_LAST),  # The stride skips pixels.
    make_conv(2, 2, (9, 10), 3, 3, "relu", dilation=2, padding=1),
    make_conv(
        1,
        3,
        (13, 12),
        4,
        (2, 3),
        "max",
        stride=(2, 1),
        padding=(1, 2),
        dilation=(3, 2),
        **CHANNELS_LAST,
    ),
    make_conv(2, 2, (3, 4), 3, 2, "relu", padding=3),  # The border sees only padding.
    make_conv(3, 2, (5, 4), 9, (5, 4)),  # One output pixel.
    make_conv(1, 3, (11, 10), 4, 7, "avg", stride=2, padding=3),
    make_conv(2, 17, (4, 5), 19, 1, "relu"),
    make_conv(1, 16, (5, 6), 16, 3, "max", padding=1, **CHANNELS_LAST),
    make_conv(1, 18, (6, 5), 33, 3, padding=1, has_bias=False, **CHANNELS_LAST),
    make_conv(17, 1, (5, 5), 2, 2, "max"),
    make_conv(1, 1, (4, 37), 1, 3, "max", padding=1),
    make_conv(2, 3, (6, 7), 5, 3, "max", output_channels_last=True),
    make_conv(2, 3, (7, 6), 4, 3, "relu", input_channels_last=True),
    make_conv(
        2, 4, (6, 6), 3, 3, "avg", padding=1, input_channels_last=True, output_channels_last=True
    ),
    make_conv(2, 3, (5, 6), 4, (3, 2), weight_channels_last=True, output_channels_last=True),
    make_conv(2, 6, (6, 7), 4, 3, "relu", padding=1, groups=2),
    make_conv(2, 6, (7, 6), 9, 2, "max", groups=3, **CHANNELS_LAST),
    make_conv(2, 5, (7, 8), 5, 3, stride=2, padding=1, groups=5, **CHANNELS_LAST),
    make_conv(1, 3, (6, 6), 6, 3, "sum", groups=3, has_bias=False),
]

LARGE_CONV = [
    make_conv(33, 1, 28, 6, 5, "max", padding=2),
    make_conv(200, 6, (10, 12), 16, 5, "max"),
    make_conv(17, 3, (32, 30), 20, 3, "avg", padding=1),
    make_conv(32, 8, 16, 32, 3, "sum", padding=1, **CHANNELS_LAST),
    make_conv(33, 3, (21, 19), 10, 3, "relu", stride=2, padding=1, output_channels_last=True),
    make_conv(1, 3, (181, 179), 16, 3, "max", padding=1),
    make_conv(1, 4, (70, 130), 7, 5, padding=2, **CHANNELS_LAST),
    make_conv(2, 3, (65, 63), 24, 7, "relu", stride=2, padding=3, **CHANNELS_LAST),
    make_conv(3, 3, (47, 51), 12, 11, "relu", stride=4, padding=2),
    make_conv(16, 32, 14, 64, 3, "max", padding=1, **CHANNELS_LAST),
    make_conv(17, 32, (13, 11), 48, 3, "max"),
    make_conv(5, 64, (9, 12), 64, 3, "relu", padding=1),
    make_conv(3, 67, (7, 9), 131, 3, "avg", padding=1, input_channels_last=True),
    make_conv(2, 256, 6, 144, 3, padding=1, has_bias=False, **CHANNELS_LAST),
    make_conv(18, 20, 12, 50, 5, "max", weight_channels_last=True),
    make_conv(8, 10, (23, 22), 200, 1, stride=2, **CHANNELS_LAST),
    make_conv(4, 96, (9, 7), 40, 1, "relu"),
    make_conv(19, 12, (17, 18), 9, (3, 5), "sum", dilation=(3, 2), padding=(2, 4)),
    make_conv(4, 48, (15, 14), 48, 3, stride=2, padding=1, has_bias=False),
    make_conv(17, 32, (10, 9), 64, 3, "max", padding=1, groups=4, **CHANNELS_LAST),
    make_conv(5, 40, (14, 15), 40, 3, "relu", padding=1, groups=40),
]

POOL = [
    make_pool("max", 1, 1, 1, 1),
    make_pool("max", 2, 3, (7, 9), 2),
    make_pool("max", 2, 2, (4, 16), 2, relu=True),
    make_pool("max", 2, 5, (6, 7), 2, channels_last=True),
    make_pool("max", 1, 8, (4, 6), 2, relu=True, channels_last=True),
    make_pool("max", 2, 2, (5, 7), 2, ceil_mode=True),
    make_pool("max", 2, 3, (9, 8), 3, 2, padding=1, relu=True),
    make_pool("max", 1, 16, (7, 8), 3, 2, ceil_mode=True, channels_last=True),
    make_pool("max", 1, 19, (5, 4), 3, 1, padding=1, channels_last=True),
    make_pool("max", 1, 2, (8, 37), (3, 2), (2, 3), padding=(1, 0)),
    make_pool("max", 2, 3, (9, 10), (2, 3), (1, 2), dilation=(3, 2), padding=1, ceil_mode=True),
    make_pool("max", 2, 3, 2, 2, 1, padding=1, dilation=3),  # The window holds only padding.
    make_pool(
        "max", 1, 4, (5, 5), 2, padding=1, ceil_mode=True, dilation=(1, 2), channels_last=True
    ),
    make_pool("max", 2, 3, (5, 7), (5, 7)),
    make_pool("avg", 2, 3, (7, 9), 2),
    make_pool("avg", 2, 2, (4, 16), 2, divisor=1),
    make_pool("avg", 2, 8, (6, 5), 2, channels_last=True),
    make_pool("avg", 2, 3, 4, 3, 2, padding=1, ceil_mode=True),
    make_pool("avg", 1, 5, (7, 6), 3, 2, padding=1, count_include_pad=False, channels_last=True),
    make_pool("avg", 2, 2, (5, 19), 3, 1, padding=1, count_include_pad=False),
    make_pool("avg", 1, 17, (8, 7), (3, 2), (2, 3), ceil_mode=True, divisor=-3, channels_last=True),
    make_pool("avg", 1, 2, (3, 5), 2, ceil_mode=True),
    make_pool("avg", 3, 5, 7, 7),
    make_pool("avg", 2, 24, (3, 5), (3, 5), channels_last=True),
    make_pool("avg", 2, 3, (17, 19), (17, 19), divisor=1, channels_last=True),
]

LARGE_POOL = [
    make_pool("max", 33, 6, 28, 2),
    make_pool("max", 17, 64, (16, 32), 2, relu=True, channels_last=True),
    make_pool("max", 1, 3, (181, 259), 2, ceil_mode=True),
    make_pool("max", 200, 16, (10, 6), 2),
    make_pool("max", 3, 16, (56, 64), 3, 2, padding=1, relu=True),
    make_pool("max", 5, 35, (27, 29), 3, 2, channels_last=True),
    make_pool("max", 2, 300, (13, 12), 3, 1, padding=1, channels_last=True),
    make_pool("max", 3, 5, (40, 71), 3),
    make_pool("max", 2, 9, (33, 41), (5, 4), (3, 2), padding=2, dilation=2, ceil_mode=True),
    make_pool("max", 2, 6, (31, 45), 15, 7, padding=7),
    make_pool("avg", 33, 6, (24, 64), 2),
    make_pool("avg", 17, 48, (15, 14), 2, divisor=1, channels_last=True),
    make_pool("avg", 1, 3, (179, 261), 3, 2, padding=1, ceil_mode=True, count_include_pad=False),
    make_pool("avg", 4, 67, (17, 19), 5, 3, padding=2, ceil_mode=True, channels_last=True),
    make_pool("avg", 3, 7, (35, 33), 3, 1, padding=1),
    make_pool("avg", 2, 3, (70, 90), (20, 30), (17, 11)),
    make_pool("avg", 17, 130, 7, 7),
    make_pool("avg", 9, 512, 4, 4, channels_last=True),
    make_pool("avg", 2, 5, (150, 161), (150, 161)),
]

LINEAR = [
    make_linear(1, 1, 1),
    make_linear(3, 7, 5),
    make_linear(5, 19, 10, relu=True),
    make_linear(1, 70, 3, has_bias=False),
    make_linear(17, 5, 33, relu=True),
    make_linear(16, 32, 16),
    make_linear(35, 18, 1),
    make_linear(4, 1, 21, relu=True, has_bias=False),
    make_linear(7, 40, 67),
    make_linear(70, 9, 6, relu=True),
]

LARGE_LINEAR = [
    make_linear(200, 400, 120, relu=True),
    make_linear(33, 84, 10),
    make_linear(128, 256, 128, relu=True, has_bias=False),
    make_linear(17, 3137, 129, relu=True),
    make_linear(1, 1000, 257),
    make_linear(3, 65, 2050),
    make_linear(2051, 31, 17, relu=True),
    make_linear(257, 515, 263),
]

LOSS = [
    make_loss(1, 1),
    make_loss(7, 2),
    make_loss(19, 10),
    make_loss(6, 10, reduction="sum", has_weight=True),
    make_loss(9, 3, reduction="none", ignore_index=0),
    make_loss(5, 17, smoothing=0.1),
    make_loss(8, 32, smoothing=0.2, has_weight=True, ignore_index=3),
    make_loss(4, 131, smoothing=1.0, reduction="none", has_weight=True),
    make_loss(3, 1030),
    make_loss(70, 5, has_weight=True),
    make_loss(1, 4, ignore_index=3),  # Every target is ignored.
    make_loss(5, 10, soft_target=True),
    make_loss(3, 37, soft_target=True, has_weight=True, smoothing=0.1, reduction="none"),
    make_loss(2, 264, soft_target=True, smoothing=0.3, reduction="sum"),
    make_loss(2, 3, positions=35),
    make_loss(3, 21, positions=6, reduction="none", ignore_index=255),
    make_loss(2, 5, positions=16, has_weight=True, smoothing=0.1),
    make_loss(1, 40, positions=3, reduction="sum"),
    make_loss(2, 4, positions=19, soft_target=True, has_weight=True),
    make_loss(2, 7, positions=8, soft_target=True, smoothing=0.2, reduction="none"),
]

LARGE_LOSS = [
    make_loss(200, 10),
    make_loss(20011, 2, has_weight=True),
    make_loss(4099, 16, reduction="none"),
    make_loss(257, 100, smoothing=0.1),
    make_loss(33, 1000, has_weight=True, smoothing=0.1, reduction="sum"),
    make_loss(17, 4096, soft_target=True),
    make_loss(5, 32003, reduction="none", smoothing=0.1),
    make_loss(3, 100_000),
    make_loss(2, 100_003, soft_target=True, has_weight=True, smoothing=0.1),
    make_loss(3, 21, positions=4096, ignore_index=255),
    make_loss(17, 150, positions=99, has_weight=True, smoothing=0.1, reduction="none"),
    make_loss(1, 2, positions=33_001, soft_target=True),
]

NORM = [
    make_norm(2, 1, 1),
    make_norm(2, 3, (5, 7)),
    make_norm(3, 5, 7, "relu"),
    make_norm(2, 16, (4, 6), "relu", has_residual=True, channels_last=True),
    make_norm(3, 4, (4, 8), "relu", has_residual=True, is_mixed_precision=True),
    make_norm(2, 3, (9, 5), "relu6", channels_last=True, momentum=1.0),
    make_norm(
        2, 19, (3, 2), "leaky_relu", negative_slope=0.2, channels_last=True, is_mixed_precision=True
    ),
    make_norm(1, 2, (6, 19), "silu", has_running_stats=False),
    make_norm(2, 8, (3, 5), "gelu", has_weight=False, channels_last=True),
    make_norm(5, 6, 2, "hardswish", has_bias=False, eps=0.5),
    make_norm(2, 4, (3, 5), "tanh", channels_last=True),
    make_norm(2, 3, (2, 9), "gelu_tanh"),
    make_norm(9, 37, 1, "relu", momentum=0.0),
    make_norm(2, 24, 3, has_residual=True, has_weight=False, has_bias=False, channels_last=True),
    make_norm(2, 3, (4, 5), "silu", has_residual=True),  # Forward only.
    make_norm(1, 7, 1, "none", "running"),
    make_norm(2, 5, (6, 7), "relu", "running", has_residual=True),
    make_norm(2, 8, (3, 4), "relu6", "running", channels_last=True, is_mixed_precision=True),
    make_norm(
        2, 3, (4, 4), "leaky_relu", "running", negative_slope=-0.5, has_weight=False, eps=0.0
    ),
    make_norm(1, 18, (3, 3), "hardswish", "running", has_residual=True, channels_last=True),
    make_norm(2, 3, (5, 7), "relu", "none"),
    make_norm(2, 8, (3, 4), "relu", "none", has_residual=True, channels_last=True),
    make_norm(2, 5, (3, 3), "relu6", "none"),
    make_norm(3, 21, 1, "gelu", "none"),
    make_norm(1, 4, (5, 8), "hardswish", "none"),
    make_norm(2, 19, 1, "sigmoid", "none"),
    make_norm(1, 3, (4, 7), "hardsigmoid", "none"),
    make_norm(2, 5, (2, 3), "mish", "none"),
    make_norm(2, 2, (3, 9), "silu", "none", has_residual=True),
]

LARGE_NORM = [
    make_norm(8, 64, 14, "relu", has_residual=True, channels_last=True, is_mixed_precision=True),
    make_norm(5, 20, (31, 33), "relu", has_residual=True),
    make_norm(33, 70, 7, "relu", is_mixed_precision=True),
    make_norm(2, 1, (181, 259), "leaky_relu", negative_slope=0.01),
    make_norm(7, 3, (61, 67), channels_last=True),
    make_norm(9, 24, (19, 17), "hardswish", channels_last=True),
    make_norm(3, 1100, (4, 5), "silu", channels_last=True),
    make_norm(1031, 67, 1, "gelu"),
    make_norm(70, 130, (2, 3), "relu6"),
    make_norm(4, 40, (24, 20), "relu", "running", has_residual=True, channels_last=True),
    make_norm(1, 33, (45, 47), "silu", "running"),
    make_norm(3, 35, (27, 29), "relu", "none", has_residual=True),
]

SMALL = CONV + POOL + LINEAR + LOSS + NORM
LARGE = LARGE_CONV + LARGE_POOL + LARGE_LINEAR + LARGE_LOSS + LARGE_NORM


def to_other_layout(problems):
    """Each problem that holds images, with all of them in the layout that its input is not in."""
    images = (problem for problem in problems if problem.op_name in ("conv", "pool", "norm"))
    return [
        to_layout(p, not (p.input_channels_last if p.op_name == "conv" else p.channels_last))
        for p in images
    ]
