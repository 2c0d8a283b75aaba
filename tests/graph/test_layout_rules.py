"""A tensor or a gradient that reaches torch's code has stock's strides, in stock's op order.

Each model here breaks that rule under some simple planner. `check_case` compares the strides and
values of its outputs and of all gradients, and its buffers.
"""

import pytest

from tests.models.comparison import FRONTENDS, check_case
from tests.models.generator import Case, InputSpec, format_source

CONV = "nn.Conv2d(16, 16, 3, padding=1)"
CHANNELS_LAST_CONV = f"{CONV}.to(memory_format=torch.channels_last)"
NORM = "nn.BatchNorm2d(16)"


def check_model(layers, body, frontend, shape=(1, 16, 6, 6), layout="contiguous", order=2):
    """`layers` maps attribute names to source code, and `body` is that of `forward(self, x)`."""
    definitions = [f"self.{name} = {layer}" for name, layer in layers.items()]
    source = format_source(definitions, ["x"], [body])
    case = Case(source, (InputSpec(shape, layout, requires_grad=True),), order)
    _, kernel_names = check_case(case, frontend)
    assert kernel_names


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize(
    "merge",
    [
        "self.last(y + z)",
        "self.last(z + y)",
        "self.last(torch.cat((y, z), 1)[:, 8:24])",
        "self.wide(torch.cat((y, z), 1))",
        "self.last(F.silu(self.norm(self.last(y)) + z))",
        "self.last((self.norm(self.last(y)) + z).relu())",
    ],
)
def test_instance_norm_gets_an_nchw_gradient_at_batch_size_one(merge, order):
    layers = dict.fromkeys(("first", "inner", "last"), CONV)
    layers |= {"norm": NORM, "instance": "nn.InstanceNorm2d(16)", "wide": "nn.Conv2d(32, 16, 1)"}
    body = f"y = self.first(x).relu(); z = self.instance(self.inner(y)); return ({merge},)"
    check_model(layers, body, "accelerate", order=order)


@pytest.mark.parametrize("frontend", FRONTENDS)
@pytest.mark.parametrize("layout", ["contiguous", "channels_last", "unsqueezed_hwc"])
@pytest.mark.parametrize(
    "layers",
    [
        f"{CONV}, {NORM}, {NORM}",
        f"{NORM}, {CONV}",
        f"nn.InstanceNorm2d(16), {CONV}, {NORM}, nn.SiLU(), {CONV}, nn.InstanceNorm2d(16)",
        f"nn.MaxPool2d(2), {CHANNELS_LAST_CONV}",
    ],
)
def test_gradient_penalty_at_batch_size_one(layers, layout, frontend):
    layers = {"block": f"nn.Sequential({layers})"}
    check_model(layers, "return (self.block(x),)", frontend, layout=layout)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize(
    "body",
    [
        "return (self.conv((self.conv(x) + x).relu()).mean((1, 2, 3)),)",
        "y = self.conv(x); return self.conv(y + self.norm(self.conv(y))), y",
        "y = self.conv(x); return self.conv(y * F.adaptive_avg_pool2d(y, 1).sigmoid()), y",
        "return (x + self.norm(self.conv(x)),)",
        "return (self.norm(self.conv(x)) + x,)",
        "return (x + self.channels_last_conv(x),)",
    ],
)
def test_input_and_activation_gradients_of_a_residual_block(body, layout, order):
    layers = {"conv": CONV, "norm": NORM, "channels_last_conv": CHANNELS_LAST_CONV}
    check_model(layers, body, "accelerate", (2, 16, 6, 6), layout, order)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize(
    "expression",
    [
        f"{CHANNELS_LAST_CONV}",
        "nn.ConvTranspose2d(16, 4, 3).to(memory_format=torch.channels_last)",
        "nn.AdaptiveAvgPool2d(1)",
        "nn.Dropout(1e-12)",
        "nn.Dropout(1e-12, inplace=True)",
        "lambda x: nn.functional.cross_entropy(x, torch.zeros(2, 6, 6).long())",
    ],
)
def test_layers_whose_gradient_is_not_in_their_input_layout(expression, layout, order):
    body = "return (self.layer(x.clone()).flatten(),)"
    check_model({"layer": expression}, body, "nn", (2, 16, 6, 6), layout, order)


@pytest.mark.parametrize("frontend", FRONTENDS)
@pytest.mark.parametrize("order", [0, 1])
@pytest.mark.parametrize(
    "layers",
    [
        "nn.Conv2d(16, 1, 3), nn.ReLU6(True), nn.Conv2d(1, 16, 1)",
        "nn.Conv2d(16, 1, 3), nn.Dropout(1e-12), nn.Conv2d(1, 16, 1)",
        "nn.Conv2d(16, 1, 3), nn.BatchNorm2d(1).eval(), nn.Conv2d(1, 16, 1)",
        "nn.Conv2d(16, 16, 6), nn.ReLU(True), nn.Conv2d(16, 16, 1, padding=1)",
        "nn.Conv2d(16, 16, 5), nn.MaxPool2d(2), nn.ReLU(), nn.Conv2d(16, 16, 1, padding=1)",
        f"{NORM}, nn.AdaptiveAvgPool2d(1), nn.Dropout(1e-12, inplace=True)",
        f"{NORM}, nn.Tanh(), nn.ReLU(), nn.MaxPool2d(6), nn.ConvTranspose2d(16, 4, 3)",
    ],
)
def test_size_one_strides_choose_the_next_layout(layers, order, frontend):
    layers = {"block": f"nn.Sequential({layers})"}
    check_model(layers, "return (self.block(x),)", frontend, (2, 16, 6, 6), "channels_last", order)


@pytest.mark.parametrize("shape", [(1, 16, 4, 4), (2, 16, 1, 4)], ids=str)
@pytest.mark.parametrize(
    "expression",
    [
        "(-y + y.sigmoid() - torch.tanh(y)) * y.clamp(-1, 1) / (y.sigmoid() + 1)",
        "F.elu(y) + F.mish(y) + F.hardtanh(y) + F.gelu(y, approximate='tanh')",
        "F.prelu(y, self.conv.bias) + y.mean(1, keepdim=True) + y.mean((2, 3), keepdim=True)",
        "F.dropout2d(torch.cat((y, y * 2), 2), 1e-12)",
        "F.interpolate(F.interpolate(y, scale_factor=2.0), scale_factor=1.5, mode='bilinear')",
        "F.pad(F.pad(F.pad(y, (1, 1, 1, 1)), (1, 1, 1, 1), 'reflect'), (1, 0, 0, 1), 'replicate')",
    ],
)
def test_layout_agnostic_ops_between_convolutions(expression, shape):
    """The planner may run these ops in channels-last, through their second derivatives."""
    body = f"y = self.conv(x); return (self.conv({expression}),)"
    check_model({"conv": CONV}, body, "accelerate", shape)


@pytest.mark.parametrize(
    ("before", "between"),
    [
        ("pass", "self.norm.running_mean.clone()"),
        ("pass", "self.norm.running_var.sum()"),
        ("pass", "self.norm.num_batches_tracked * 1"),
        ("pass", "self.norm(x)"),
        ("pass", "F.batch_norm(x.detach(), self.norm.running_mean, self.norm.running_var)"),
        ("view = self.norm.running_mean[:4]", "view.clone()"),
    ],
)
def test_running_statistics_are_read_after_their_update(before, between):
    body = f"{before}; y = self.norm(self.conv(x)); z = {between}; return self.conv(y.relu()), z"
    check_model({"conv": CONV, "norm": NORM}, body, "accelerate", (2, 16, 6, 6), order=1)


@pytest.mark.parametrize("order", [1, 2])
def test_a_3d_batch_norm_with_a_transposed_gradient_at_batch_size_one(order):
    layers = {"norm": "lambda x: nn.functional.batch_norm(x, None, None, training=True)"}
    body = "return (self.norm(x.flatten(2)).mT,)"
    check_model(layers, body, "nn", order=order)


@pytest.mark.parametrize("frontend", FRONTENDS)
def test_a_single_channel_gradient_keeps_its_size_one_strides(frontend):
    layers = {
        "first": CHANNELS_LAST_CONV,
        "block": "nn.Sequential(nn.PixelShuffle(4), nn.BatchNorm2d(1).eval(), nn.Conv2d(1, 2, 1))",
    }
    body = "y = self.first(x); return self.block(y), y"
    check_model(layers, body, frontend, layout="channels_last")


def test_no_layout_is_restored_from_a_mispredicted_batch_norm_result():
    block = f"nn.Sequential({NORM}, nn.MaxPool2d(2), {CONV}, nn.ReLU(), nn.AdaptiveAvgPool2d(1))"
    check_model(
        {"block": block, "last": CONV},
        "return (self.last(self.block(x)),)",
        "accelerate",
        layout="unsqueezed_hwc",
        order=1,
    )


def test_statistics_are_read_after_their_update_between_an_add_and_its_activation():
    body = "y = x * 2 + self.norm(x); mean = self.norm.running_mean * 2; return y.relu(), mean"
    check_model({"norm": NORM}, body, "accelerate", order=1)
