"""Edge cases of the CUDA kernels, in addition to the problems that all backends share."""

import dataclasses
import itertools

import torch

from tests.support.cases import (
    CHANNELS_LAST,
    make_conv,
    make_linear,
    make_loss,
    make_norm,
    make_pool,
)

HALF_DTYPES = (torch.float16, torch.bfloat16)
DTYPES = (torch.float32, *HALF_DTYPES)


def _list_fixed_window_pools():
    """Each compile-time window with vectorizable channels, vectorizable rows, and neither."""
    windows = [(2, 2, 0), (2, 2, 1), (3, 2, 0), (3, 2, 1), (3, 1, 0), (3, 1, 1)]
    for index, (kernel, stride, padding) in enumerate(windows):
        for kind, variant in ("max", index), ("avg", index + 1):
            options = {"padding": padding, "ceil_mode": variant % 3 == 1}
            if kind == "max":
                options["relu"] = variant % 4 == 3
            else:
                options["count_include_pad"] = variant % 3 == 2
            yield make_pool(kind, 2, 16, (7, 4), kernel, stride, channels_last=True, **options)
            yield make_pool(kind, 2, 3, (10, 7), kernel, stride, **options)
            if padding == (kernel - 1) // 2:
                yield make_pool(
                    kind, 1, 2, (11, 24), kernel, stride, **options | {"ceil_mode": False}
                )


def _make_depthwise(batch_size, channels, input_size, kernel_size, epilogue="none", **options):
    options = CHANNELS_LAST | options | {"groups": channels}
    return make_conv(batch_size, channels, input_size, channels, kernel_size, epilogue, **options)


DEPTHWISE = [
    _make_depthwise(2, 8, (5, 9), 3, padding=1, has_bias=False),
    _make_depthwise(
        2, 132, (4, 5), 3, "relu", stride=2, padding=1
    ),  # A partial last tile of channels.
    _make_depthwise(3, 12, (8, 11), 3, "max", stride=2, padding=(0, 2)),
    _make_depthwise(2, 4, (6, 7), 5, "relu", padding=2, output_channels_last=False),
    _make_depthwise(2, 20, (9, 12), 5, stride=2, padding=(2, 1)),
    _make_depthwise(2, 8, (3, 6), 7, padding=3, weight_channels_last=False),
    _make_depthwise(2, 4, (10, 13), 7, stride=2, padding=3),
    _make_depthwise(5, 128, (14, 5), 3, padding=1),  # Several row tiles per thread.
]

# For 16-bit tiles. Multiples of 8 channels in channels-last are copied asynchronously.
HALF_TILE_CONV = [
    make_conv(7, 16, (9, 12), 16, 3, padding=1, has_bias=False, **CHANNELS_LAST),  # Many tiles.
    make_conv(2, 8, (7, 6), 40, 3, "relu", padding=1, **CHANNELS_LAST),  # K needs padding.
    make_conv(2, 16, (9, 8), 24, 3, stride=2, padding=1, **CHANNELS_LAST),
    make_conv(1, 48, (4, 3), 8, 3, padding=1, **CHANNELS_LAST),  # Two blocks of taps.
    make_conv(2, 24, (5, 7), 72, 1, **CHANNELS_LAST),
    make_conv(2, 32, (7, 8), 16, 1, stride=(3, 2), **CHANNELS_LAST),  # Phases with no tap.
    make_conv(2, 8, (9, 11), 16, (2, 3), "max", padding=(1, 0), **CHANNELS_LAST),
    make_conv(2, 8, (8, 9), 8, 3, dilation=(2, 3), padding=2, input_channels_last=True),
    make_conv(3, 6, (11, 12), 16, 5, "max"),
    make_conv(2, 9, (11, 13), 19, 3, "avg", stride=2, dilation=(1, 2), padding=1),
    make_conv(2, 13, (6, 5), 3, (1, 2), "sum", **CHANNELS_LAST),
    make_conv(2, 5, (5, 6), 20, 2, "relu", weight_channels_last=True),
]

HALF_TILE_LINEAR = [
    make_linear(9, 392, 24),  # Several chunks forward.
    make_linear(140, 16, 40, relu=True),  # Several chunks for the weight gradient.
    make_linear(40, 72, 136),
    make_linear(5, 132, 131, relu=True),
]

POOL = [
    *_list_fixed_window_pools(),
    make_pool("max", 1, 1, (41, 133), 3, 2, padding=1),  # Bands of one image.
    make_pool("avg", 1, 3, (30, 45), 3, 2, ceil_mode=True, channels_last=True),
    make_pool("max", 7, 9, (5, 7), 3, 1, padding=1),  # Several images per block.
    make_pool("max", 1, 2, (2, 8), 3, 2, padding=(0, 1), ceil_mode=True),
    make_pool("max", 1, 1, (9, 2500), 3, 2),  # More shared memory than a block has by default.
    make_pool("max", 1, 1, (9, 5001), 3, 2),  # Too long for shared memory.
    make_pool("avg", 1, 8, (9, 8), 4, 3, padding=2, count_include_pad=False, channels_last=True),
    make_pool("max", 1, 8, (9, 8), 3, (1, 3), padding=1, dilation=(2, 1), channels_last=True),
    make_pool("avg", 5, 3, (1, 3), (1, 3)),
    make_pool("avg", 3, 7, (14, 13), (14, 13)),
    make_pool("avg", 1, 3, (47, 53), (47, 53)),
    make_pool("avg", 5, 264, (3, 7), (3, 7), channels_last=True),
    make_pool("avg", 1, 16, (21, 23), (21, 23), channels_last=True),
]

_DENSE_TARGET_OPTIONS = [
    {"smoothing": 0.1, "has_weight": True},
    {"soft_target": True, "reduction": "none"},
]
_ROW_LENGTHS = [(9, 8), (21, 100), (3, 301), (2, 1000), (2, 2051), (2, 4103), (1, 17_001)]

LOSS = [
    make_loss(256, 10),
    make_loss(1100, 9, has_weight=True),  # The divisor and the total take launches of their own.
    make_loss(70, 131, reduction="sum"),
    make_loss(67, 1028),  # More rows than blocks.
    make_loss(1, 70_001),
    make_loss(2, 150, positions=5),
    make_loss(1, 200, positions=7, smoothing=0.1),
    *(make_loss(*size) for size in _ROW_LENGTHS),
    *(
        make_loss(*size, **options)
        for size, options in zip(_ROW_LENGTHS, itertools.cycle(_DENSE_TARGET_OPTIONS))
    ),
]

NORM = [
    make_norm(3, 2, (32, 60), "relu", has_residual=True),  # Blocks share a plane.
    make_norm(5, 12, (7, 14), "silu"),  # Two or four planes fill whole vectors.
    make_norm(2, 2, (37, 41), "relu6"),  # Planes too large to be grouped.
    make_norm(
        2, 72, (9, 11), "relu", has_residual=True, channels_last=True
    ),  # A partial last group.
    make_norm(3, 6, (15, 17), "hardswish", channels_last=True),
    make_norm(2, 40, (9, 12), "gelu", "running", channels_last=True),
    make_norm(3, 8, (16, 20), "leaky_relu", "none", negative_slope=0.1),
]


def cycle_dtypes(problems, dtypes):
    """Assigns `dtypes` to `problems` in round-robin order."""
    pairs = zip(problems, itertools.cycle(dtypes))
    return [dataclasses.replace(problem, dtype=dtype) for problem, dtype in pairs]
