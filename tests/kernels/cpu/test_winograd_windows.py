"""Each result of a CPU Winograd kernel depends only on its own window."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastcnn
from fastcnn import backends, dispatch
from fastcnn.problems import BackwardConfig
from tests.support.bounds import FLOAT32_NORM_ERROR, assert_no_mismatch
from tests.support.cases import CHANNELS_LAST, make_conv

KERNEL_SIZES = {
    "cpu/winograd2": (3, 3),
    "cpu/winograd4": (3, 3),
    "cpu/winograd2x5": (5, 5),
    "cpu/winograd2_row": (1, 3),
    "cpu/winograd4_row": (1, 3),
    "cpu/winograd4x5_row": (1, 5),
    "cpu/winograd2x7_row": (1, 7),
}
SMALLER_TILES = {"cpu/winograd4": "cpu/winograd2", "cpu/winograd4_row": "cpu/winograd2_row"}
LARGE_TILES = [name for name in KERNEL_SIZES if name not in SMALLER_TILES.values()]
FILL_VALUES = [0.0, 1e-6, 40.0, -9999.0, 65535.0, 1e20, -3.4e38, math.inf, -math.inf, math.nan]


class Convolution:
    """The three passes of one named kernel, and their float64 references."""

    def __init__(self, name, shape=(2, 20, (19, 22), 24), padding=None, **options):
        size = KERNEL_SIZES[name]
        self.name, self.padding = name, (size[0] // 2, size[1] // 2) if padding is None else padding
        options |= {"padding": self.padding, "has_bias": False, "allow_inexact_zeros": True}
        self.problem = make_conv(*shape, size, **options)
        self.x = self.problem.input.empty().uniform_()
        self.grad = self.problem.output.empty().uniform_(-1, 1)
        self.weight = self.problem.weight.empty().uniform_(-1, 1).div_(1024)

    def run(self, direction, name=None):
        output_mask = (direction == "input", direction == "weight", False)
        config = (
            None if direction == "forward" else BackwardConfig(output_mask, self.problem.output)
        )
        kernels = {
            kernel.name: kernel for kernel in backends.list_kernels("cpu", self.problem, config)
        }
        kernel = kernels[name or self.name]
        if config is None:
            return kernel.run(self.x, self.weight, None)[0]
        return kernel.run(self.grad, self.x, self.weight, None)[output_mask.index(True)]

    def compute_reference(self, direction, magnitude=False):
        x, weight, grad = (t.double() for t in (self.x, self.weight, self.grad))
        if magnitude:  # Every tile size shares the rounding error among a kernel's taps.
            x, grad = x.abs(), grad.abs()
            weight = weight.abs().amax((2, 3), keepdim=True).expand_as(weight)
        options = {"padding": self.padding, "groups": self.problem.groups}
        if direction == "forward":
            return F.conv2d(x, weight, **options)
        if direction == "input":
            return F.conv_transpose2d(grad, weight, **options)
        return nn.grad.conv2d_weight(x, weight.shape, grad, **options)

    def get_source(self, direction):
        return self.x if direction == "forward" else self.grad

    def assert_local(self, direction):
        magnitude = self.compute_reference(direction, magnitude=True)
        assert_local(self.run(direction), self.compute_reference(direction), magnitude)


def assert_local(actual, expected, magnitude):
    """The error is relative to each element's own window, so an all-zero one must be exact."""
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    close = expected.isfinite() & ((actual - expected).abs() <= FLOAT32_NORM_ERROR * magnitude)
    assert_no_mismatch(~(same | close), "mismatch", actual=actual, expected=expected)


@pytest.mark.parametrize("direction", ["forward", "input"])
@pytest.mark.parametrize("fill", FILL_VALUES)
@pytest.mark.parametrize("name", KERNEL_SIZES)
def test_fill_values_stay_in_their_windows(isa, name, fill, direction):
    case = Convolution(name)
    source = case.get_source(direction)
    source[0, :, 3:12, 6:15] = fill
    source[1, 17, 9, 10] = source[1, 2, -1, -1] = fill
    case.assert_local(direction)


@pytest.mark.parametrize("direction", ["forward", "input"])
@pytest.mark.parametrize("name", LARGE_TILES)
@pytest.mark.parametrize(
    ("threads", "shape", "padding", "layouts"),
    [
        (3, (5, 17, (30, 29), 70), 0, CHANNELS_LAST),  # Shared weights, several blocks of tiles.
        (
            5,
            (1, 130, (9, 11), 141),
            1,
            {"weight_channels_last": True},
        ),  # Shared tiles, several chunks.
        (
            2,
            (1, 8, (7, 90), 8),
            2,
            {"output_channels_last": True},
        ),  # Several rectangles in one row.
        (2, (2, 3 * 10, (9, 22), 3 * 13), 1, {"groups": 3}),  # One group that both workers share.
    ],
)
def test_schedules_and_layouts(isa, set_threads, threads, shape, padding, layouts, name, direction):
    set_threads(threads)
    case = Convolution(name, shape, padding, **layouts)
    source = case.get_source(direction)
    source[..., 2:8] = 0
    source[:, -1, 2, ::7] = 1e20
    source[-1, 0, -1, -2] = math.inf
    case.assert_local(direction)
    assert torch.equal(*(case.run(direction).nan_to_num() for _ in range(2)))


@pytest.mark.parametrize("direction", ["forward", "input", "weight"])
@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("name", LARGE_TILES)
def test_ordinary_data_is_not_recomputed(isa, name, groups, direction):
    """A fallback would reproduce another kernel's result bit for bit."""
    case = Convolution(name, groups=groups)
    case.x.normal_().relu_()
    case.x[..., :9] = case.x[..., :1, :1]  # A constant background.
    actual = case.run(direction)
    for other in {"cpu/direct", SMALLER_TILES.get(name, "cpu/direct")}:
        assert not (actual == case.run(direction, other)).all(1).any()


@pytest.mark.parametrize("name", KERNEL_SIZES)
def test_an_image_does_not_depend_on_other_images(name):
    case = Convolution(name)
    expected = case.run("forward")[1]
    case.x[0, :, ::3] = math.nan
    assert torch.equal(case.run("forward")[1], expected)


@pytest.mark.parametrize("name", LARGE_TILES)
def test_a_channel_with_small_weights_does_not_hide_a_fill_value(isa, name):
    case = Convolution(name)
    case.x[:, 18] *= 1e5
    case.weight[:, 18] /= 1e5
    case.x[:, 3, :, :9] = -9999
    case.assert_local("forward")


@pytest.mark.parametrize("group_size", [1, 16])
@pytest.mark.parametrize("name", LARGE_TILES)
def test_block_diagonal_weights_keep_per_channel_holes(isa, name, group_size):
    case = Convolution(name, (1, 32, 16, 32))
    groups = torch.arange(32) // group_size
    case.weight *= (groups[:, None] == groups)[..., None, None]
    case.x[:, :16, 3:12, 2:11] = 0
    case.assert_local("forward")


@pytest.mark.parametrize("name", KERNEL_SIZES)
def test_causal_weights_ignore_masked_pixels(isa, name):
    case = Convolution(name)
    case.weight[..., KERNEL_SIZES[name][1] // 2 + 1 :] = 0
    expected = case.run("forward")[..., :9]
    case.x[..., 9:].uniform_()
    assert torch.equal(case.run("forward")[..., :9], expected)


@pytest.mark.parametrize("direction", ["forward", "input", "weight"])
@pytest.mark.parametrize("scale", [1, 1 / 16])
@pytest.mark.parametrize("name", KERNEL_SIZES)
def test_integers_are_exact(isa, name, scale, direction):
    case = Convolution(name)
    case.x.random_(0, 256)
    case.grad.random_(1, 4)
    case.weight.random_(1, 7).mul_(scale)
    assert torch.equal(case.run(direction).double(), case.compute_reference(direction))


@pytest.mark.parametrize("name", LARGE_TILES)
def test_a_box_filter_keeps_a_constant_image_constant(name):
    case = Convolution(name, padding=0)
    case.x.fill_(1)
    case.weight.fill_(1 / case.weight[0].numel())
    assert case.run("forward").unique().numel() == 1


@pytest.mark.parametrize("fill", [-9999.0, 1e20, -3.4e38])
@pytest.mark.parametrize("shape", [(1, 70, 12, 20), (9, 20, (19, 22), 24)])
@pytest.mark.parametrize("name", KERNEL_SIZES)
def test_a_masked_loss_keeps_fill_values_out_of_the_weight_gradient(
    isa, set_threads, name, shape, fill
):
    set_threads(2)
    case = Convolution(name, shape)
    case.x[0, -1, :, :4] = fill
    case.grad[0, :, :, : 4 + case.padding[1]] = 0
    case.assert_local("weight")


@pytest.mark.parametrize("name", KERNEL_SIZES)
def test_an_infinite_input_gives_an_infinite_weight_gradient(name):
    case = Convolution(name)
    case.x[1, 4, 0, 7] = math.inf
    case.assert_local("weight")


@pytest.fixture
def get_kernel_names():
    dispatch.clear()
    yield lambda: " ".join(name for plan in dispatch.plans() for name in plan.kernel_names)
    dispatch.clear()


MODELS = {
    "conv": lambda: [nn.Conv2d(64, 64, 3, padding=1)],
    "5x5": lambda: [nn.Conv2d(64, 64, 5, padding=2)],
    "relu": lambda: [nn.Conv2d(64, 64, 3, padding=1), nn.ReLU()],
    "max_pool": lambda: [nn.Conv2d(64, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)],
    "avg_pool": lambda: [nn.Conv2d(64, 64, 3, padding=1), nn.ReLU(), nn.AvgPool2d(2)],
    "batch_norm": lambda: [nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU()],
    "transposed": lambda: [nn.ConvTranspose2d(64, 64, 3, padding=1)],
}


def make_model_pair(name):
    reference = nn.Sequential(*MODELS[name]())
    return fastcnn.nn.Sequential(*copy.deepcopy(reference)), reference.double()


def assert_large_tile_ran(kernel_names):
    assert any(name in kernel_names for name in LARGE_TILES), kernel_names


@pytest.mark.parametrize("fill", [-9999.0, math.nan])
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_inference_next_to_a_fill_value(get_kernel_names, name, fill):
    model, reference = (each.eval() for each in make_model_pair(name))
    x = torch.rand(2, 64, 24, 24)
    x[..., :9] = fill
    actual, expected = model(x), reference(x.double())
    assert_large_tile_ran(get_kernel_names())
    assert torch.equal(actual.isnan(), expected.isnan())
    first_valid = 5 if "pool" in name else 11 if name == "5x5" else 10
    assert (actual - expected)[..., first_valid:].abs().max() < 5e-6


@pytest.mark.parametrize("name", ["conv", "5x5", "relu", "max_pool", "transposed"])
def test_a_receptive_field_has_exact_zeros_around_it(get_kernel_names, name):
    x = torch.randn(2, 64, 24, 24)
    masks = []
    for model, dtype in zip(make_model_pair(name), (torch.float32, torch.float64), strict=True):
        leaf = x.to(dtype, copy=True).requires_grad_()
        model(leaf)[0, :, 5, 6].sum().backward()
        masks.append(leaf.grad != 0)
    assert_large_tile_ran(get_kernel_names())
    assert torch.equal(*masks)


def test_training_batch_norm_keeps_a_hole_constant(get_kernel_names):
    model, _ = make_model_pair("batch_norm")
    x = torch.randn(2, 64, 24, 24)
    x[..., 5:14, 6:17] = 0
    hole = model(x)[..., 6:13, 7:16]
    assert_large_tile_ran(get_kernel_names())
    assert torch.equal(hole, hole[:1, :, :1, :1].expand_as(hole))


def test_partial_convolution_counts_valid_pixels_exactly(get_kernel_names):
    mask, ones = torch.ones(2, 64, 32, 32), torch.ones(64, 64, 3, 3)
    mask[:, :, 7:22, 5:23] = 0
    counts = fastcnn.nn.functional.conv2d(mask, ones, padding=1)
    assert_large_tile_ran(get_kernel_names())
    assert torch.equal(counts, F.conv2d(mask, ones, padding=1))


@pytest.mark.parametrize("structure", ["box", "causal", "one channel"])
@pytest.mark.parametrize("name", LARGE_TILES)
def test_one_structured_filter_among_ordinary_filters(isa, name, structure):
    case = Convolution(name, padding=0)
    last_filter = case.weight[-1]
    if structure == "box":
        case.x.random_(0, 256)
        last_filter.fill_(1)
        assert torch.equal(case.run("forward")[:, -1], case.compute_reference("forward")[:, -1])
        return
    if structure == "causal":
        last_filter[..., -1] = 0
        case.x[..., :10] = 0
    else:
        last_filter[1:] = 0
        case.x[:, 0, :9] = 0
    assert torch.equal(case.run("forward") == 0, case.compute_reference("forward") == 0)


@pytest.mark.parametrize("name", [name for name in LARGE_TILES if name.endswith("_row")])
def test_a_row_tile_is_as_accurate_on_sparse_input_as_a_square_tile(isa, name):
    def measure_relative_error(name):
        case = Convolution(name, (8, 16, (36, 40), 16))
        case.x *= torch.rand_like(case.x) < 0.02
        error = case.run("forward") - case.compute_reference("forward")
        magnitude = case.compute_reference("forward", magnitude=True)
        return (error / magnitude)[magnitude > 0].square().mean().sqrt()

    errors = measure_relative_error(name), measure_relative_error("cpu/winograd4")
    assert errors[0] <= 2 * errors[1]


@pytest.mark.parametrize("name", KERNEL_SIZES)
def test_one_causal_group_among_ordinary_groups(isa, name):
    case = Convolution(name, groups=4)
    case.weight[-6:, ..., -1] = 0
    case.x[:, -5:, :, 9] = 1e20
    assert torch.equal(case.run("forward"), case.run("forward", "cpu/direct"))


@pytest.mark.parametrize("group", [0, 3])
@pytest.mark.parametrize("name", LARGE_TILES)
def test_a_masked_fill_value_in_one_group_stays_out_of_the_weight_gradient(isa, name, group):
    case = Convolution(name, groups=4)
    case.x[:, 5 * group, :, :6] = 1e20
    case.grad[:, 6 * group : 6 * group + 6, :, :9] = 0
    expected = case.compute_reference("weight")
    assert (case.run("weight") - expected).norm() <= FLOAT32_NORM_ERROR * expected.norm()
