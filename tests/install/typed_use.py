"""What a type checker must make of the installed package. It is checked, not run."""

# mypy: warn-unused-ignores
# pyright: reportUnnecessaryTypeIgnoreComment=error

from typing import assert_type

import torch
from torch import Tensor

import fastcnn
import fastcnn.nn.functional as F
from fastcnn import CNN, nn
from fastcnn.nn import GELU, Conv2d
from fastcnn.nn import layers as own
from fastcnn.nn.functional import conv2d_relu, relu

x = torch.ones(1, 1, 4, 4)

assert_type(nn.Linear(1, 1).in_features, int)
assert_type(Conv2d(1, 1, 3).out_channels, int)
assert_type(nn.ConvReLU2d(1, 1, 3), own.ConvReLU2d)
assert_type(nn.SumPool2d(2), own.SumPool2d)
assert_type(nn.ReLU(), torch.nn.ReLU)
assert_type(GELU(), torch.nn.GELU)
assert_type(nn.Parameter(x), torch.nn.Parameter)
assert_type(nn.init.zeros_(x), Tensor)
assert_type(nn.utils.clip_grad_norm_(x, 1.0), Tensor)
assert_type(nn.functional.sum_pool2d(x, 2), Tensor)

assert_type(F.conv2d(x, x), Tensor)
assert_type(F.avg_pool2d(x, 2), Tensor)
assert_type(F.cross_entropy(x, x), Tensor)
assert_type(F.softmax(x, 1), Tensor)
assert_type(F.gelu(x), Tensor)
assert_type(relu(conv2d_relu(x, x)), Tensor)

assert_type(fastcnn.load("file"), CNN)
assert_type(fastcnn.CNN([]), CNN)
assert_type(fastcnn.accelerate(torch.nn.ReLU()), torch.nn.ReLU)
assert_type(fastcnn.empty_cache(), None)
assert_type(fastcnn.BackendError(), fastcnn.BackendError)
assert_type(fastcnn.__version__.split(), list[str])

# A misspelt name is an error.
misspelt = [
    nn.Relu,  # type: ignore[attr-defined]
    F.rellu,  # type: ignore[attr-defined]
    fastcnn.acelerate,  # type: ignore[attr-defined]
]
