"""Rewrites of a captured graph preserve `out` arguments, `no_grad` blocks and aliased buffers."""

import pytest
import torch
from torch import nn

from tests.capture.support import LambdaModule, assert_same_step, make_model_pair


def write_sigmoid(self, x):
    gate = torch.zeros_like(x)
    torch.sigmoid(x.detach(), out=gate)
    return self.conv(x) - gate


def overwrite_conv_input(self, x):
    magnitude = x.detach().abs()
    y = torch.conv2d(magnitude, self.conv.weight.detach())
    torch.sqrt(magnitude, out=magnitude)
    return y.relu() + self.conv(x)


def view_without_gradient(self, x):
    with torch.no_grad():
        scale = self.conv.bias.view(1, -1, 1, 1)
    return self.conv(x) * scale


def scale_without_gradient(self, x):
    y = self.conv(x)
    with torch.no_grad():
        y *= self.conv.bias[:, None, None]
    return y


def activate_without_gradient(self, x):
    y = self.conv(x)
    with torch.no_grad():
        y = y.relu_()
    return y


def divide_without_gradient(self, x):
    y = self.conv(x) + x
    with torch.no_grad():
        y = y / 1
    return y * x


def permute_without_gradient(self, x):
    y = self.conv(x).contiguous(memory_format=torch.channels_last).permute(0, 2, 3, 1).relu()
    with torch.no_grad():
        y = y.permute(0, 3, 1, 2)
    return y * x


@pytest.mark.parametrize(
    "function",
    [
        *(write_sigmoid, overwrite_conv_input, view_without_gradient, scale_without_gradient),
        *(activate_without_gradient, divide_without_gradient, permute_without_gradient),
    ],
)
def test_captured_graph_matches_stock(function):
    model = LambdaModule(function, conv=nn.Conv2d(3, 3, 1))
    compiled = torch.compile(function, backend="fastcnn", fullgraph=True)
    assert_same_step(model, LambdaModule(compiled, conv=model.conv), fallback_ops=None)


def test_view_of_running_statistics_is_read_after_their_update():
    def read_view(self, x):
        return self.norm(self.conv(x)) - 2 * self.mean

    model = LambdaModule(read_view, conv=nn.Conv2d(3, 3, 1, bias=False), norm=nn.BatchNorm2d(3))
    model.mean = model.norm.running_mean.view(3, 1, 1)
    assert_same_step(*make_model_pair(model))
