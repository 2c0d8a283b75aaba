"""fastcnn's functions written in stock torch."""

import torch.nn.functional as F
from torch.nn.functional import (
    adaptive_avg_pool2d,
    avg_pool2d,
    batch_norm,
    conv2d,
    conv_transpose2d,
    cross_entropy,
    dropout,
    linear,
    max_pool2d,
)

__all__ = [
    "adaptive_avg_pool2d",
    "avg_pool2d",
    "batch_norm",
    "batch_norm_relu",
    "conv2d",
    "conv2d_relu",
    "conv2d_relu_pool",
    "conv_transpose2d",
    "cross_entropy",
    "dropout",
    "linear",
    "linear_relu",
    "max_pool2d",
    "sum_pool2d",
]


def sum_pool2d(x, *args, **options):
    return avg_pool2d(x, *args, **options, divisor_override=1)


def conv2d_relu(*args, **options):
    return F.relu(conv2d(*args, **options))


def conv2d_relu_pool(*args, pool="max", pool_size=2, pool_stride=None, **options):
    reduce = {"max": max_pool2d, "avg": avg_pool2d, "sum": sum_pool2d}[pool]
    return reduce(conv2d_relu(*args, **options), pool_size, pool_stride)


def batch_norm_relu(*args, residual=None, **options):
    z = batch_norm(*args, **options)
    return F.relu(z if residual is None else z + residual)


def linear_relu(*args, **options):
    return F.relu(linear(*args, **options))
