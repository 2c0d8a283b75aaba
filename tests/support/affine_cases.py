"""Problems of group norm, layer norm, scale and upsample, in the manner of `cases`.

They are listed apart because the cuda backend has no kernels for these ops.
"""

import dataclasses

from fastcnn.problems import GroupNormProblem, LayerNormProblem, ScaleProblem, UpsampleProblem

from .cases import make_problem


def _make(problem_type, batch, channels, image, **options):
    return make_problem(
        problem_type, batch_size=batch, channels=channels, input_size=image, **options
    )


def make_group_norm(batch, channels, image, groups, activation="none", **options):
    return _make(
        GroupNormProblem, batch, channels, image, groups=groups, activation=activation, **options
    )


def make_layer_norm(batch, channels, image, activation="none", **options):
    return _make(LayerNormProblem, batch, channels, image, activation=activation, **options)


def make_scale(batch, channels, image, scale_axes, shift_axes, activation="none", **options):
    options |= {"scale_axes": scale_axes, "shift_axes": shift_axes, "activation": activation}
    return _make(ScaleProblem, batch, channels, image, **options)


def make_upsample(batch, channels, image, output_size, mode, factors=(0.0, 0.0), **options):
    options |= {"height_scale_factor": factors[0], "width_scale_factor": factors[1]}
    return _make(
        UpsampleProblem, batch, channels, image, output_size=output_size, mode=mode, **options
    )


def list_both_layouts(problems):
    return [dataclasses.replace(p, channels_last=flag) for p in problems for flag in (False, True)]


AFFINE = [
    make_group_norm(2, 6, (5, 7), 2, "silu"),
    make_group_norm(3, 5, (3, 4), 5, "relu", has_weight=False, has_bias=False),
    make_group_norm(2, 20, (2, 3), 4, "tanh", has_residual=True, is_mixed_precision=True),
    make_group_norm(3, 9, 1, 1, "leaky_relu", negative_slope=0.2, eps=0.5),
    make_group_norm(2, 1, (3, 11), 1, has_residual=True),
    make_group_norm(1, 16, 4, 2, "gelu", has_residual=True),  # Forward only.
    make_layer_norm(2, 19, (3, 7)),
    make_layer_norm(3, 8, (2, 3), "relu", has_residual=True, has_bias=False),
    make_layer_norm(2, 5, (9, 2), "gelu_tanh", has_weight=False, is_mixed_precision=True),
    make_layer_norm(5, 35, 1, "relu", eps=0.5),
    make_layer_norm(2, 1, (2, 5), has_residual=True),
    make_scale(3, 5, (3, 7), "image_channel", "none"),
    make_scale(2, 16, (2, 4), "image_channel", "channel", "relu", has_residual=True),
    make_scale(2, 7, (4, 5), "channel", "channel", "hardswish"),
    make_scale(3, 4, (3, 3), "image", "none", has_residual=True),
    make_scale(2, 9, (2, 3), "none", "image_channel"),
    make_scale(3, 6, 1, "channel", "image", "sigmoid"),
    make_scale(2, 3, (5, 3), "none", "none", has_residual=True),
    make_scale(2, 3, (2, 9), "none", "none", "tanh", has_residual=True),
    make_scale(1, 4, (3, 4), "none", "image_channel", "silu"),  # Forward only.
]

LARGE_AFFINE = [
    make_group_norm(1, 12, (61, 67), 3, "relu"),
    make_group_norm(5, 64, (15, 17), 8, "mish"),
    make_group_norm(1, 3, (150, 161), 1, "relu", has_residual=True),
    make_group_norm(7, 330, (4, 5), 330, "silu"),
    make_layer_norm(3, 96, (17, 19)),
    make_layer_norm(2, 1100, (5, 7), "silu"),
    make_scale(1, 35, (45, 47), "channel", "channel", "relu", has_residual=True),
    make_scale(5, 70, (13, 15), "image_channel", "channel", "silu"),
    make_scale(2, 5, (90, 111), "image", "image", has_residual=True),
]

UPSAMPLE = [
    make_upsample(2, 3, (5, 9), (10, 18), "nearest", (2.0, 2.0)),
    make_upsample(2, 17, (4, 7), (9, 5), "nearest"),
    make_upsample(1, 2, (7, 13), (11, 42), "nearest", (1.7, 3.3)),
    make_upsample(3, 16, 1, (3, 19), "nearest"),
    make_upsample(2, 20, (3, 11), (6, 22), "bilinear", (2.0, 2.0)),
    make_upsample(2, 5, (6, 10), (12, 20), "bilinear", align_corners=True),
    make_upsample(1, 1, (9, 70), (2, 9), "bilinear"),
    make_upsample(2, 8, (5, 4), (1, 4), "bilinear", align_corners=True),
    make_upsample(1, 3, (7, 6), (4, 20), "bilinear", (0.6, 3.4)),
]

LARGE_UPSAMPLE = [
    make_upsample(1, 35, (17, 23), (34, 46), "nearest"),
    make_upsample(5, 7, (20, 30), (40, 60), "bilinear"),
]
