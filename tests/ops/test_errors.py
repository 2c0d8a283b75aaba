"""Bad arguments raise what torch raises, whatever the plan cache holds."""

import contextlib
import re

import numpy as np
import pytest
import torch

import fastcnn
import fastcnn.nn.functional as F
from tests.support import torch_functional
from tests.support.calls import copy_to_device

ones = torch.ones
X = ones(2, 3, 6, 6)
CLASSES = torch.tensor([0, 1])

# Per op: good arguments, then the changes that each make them bad.
CONV = (
    {
        "input": X,
        "weight": ones(4, 3, 3, 3),
        "bias": ones(4),
        "stride": 1,
        "padding": 0,
        "dilation": (1, 1),
        "groups": 1,
    },
    [
        {"input": ones(2, 2, 6, 6)},
        {"input": ones(2, 3, 2, 2)},
        {"input": ones(2, 3, 0, 6)},
        {"input": ones(6, 6)},
        {"input": X[None]},
        {"input": X.double()},
        {"input": X.numpy()},
        {"input": None},
        {"weight": ones(4, 3, 3, 3).double()},
        {"weight": ones(4, 3, 3)},
        {"weight": ones(0, 3, 3, 3), "bias": None},
        {"weight": ones(4, 3, 0, 0)},
        {"weight": ones(4, 1, 3, 3), "groups": 3},
        {"weight": None},
        {"bias": ones(3)},
        {"bias": ones(1)},
        {"bias": ones(4, 1)},
        {"bias": ones(4).double()},
        {"bias": 1.0},
        {"stride": 0},
        {"stride": -1},
        {"stride": (1, 1, 1)},
        {"stride": 1.0},
        {"stride": True},
        {"stride": None},
        {"stride": 2, "padding": "same"},
        {"padding": -1},
        {"padding": 0.0},
        {"padding": "full"},
        {"dilation": 0},
        {"dilation": (1.0, 1)},
        {"dilation": 3},
        {"groups": 0},
        {"groups": 1.0},
        {"groups": 3},
    ],
)
_EITHER_POOL = [
    {"input": ones(6, 6)},
    {"input": X[None]},
    {"input": ones(2, 0, 6, 6)},
    {"input": ones(2, 3, 0, 6)},
    {"input": X.bool()},
    {"input": [1.0]},
    {"kernel_size": 0},
    {"kernel_size": 7},
    {"kernel_size": 2.0},
    {"kernel_size": (2, 2, 2)},
    {"kernel_size": ()},
    {"input": ones(2, 3, 1, 1), "kernel_size": 3, "ceil_mode": True},
    {"stride": 0},
    {"stride": (2.0, 2)},
    {"padding": 2},
    {"padding": -1},
    {"padding": "same"},
    {"ceil_mode": 0},
]
_POOL = {"input": X, "kernel_size": 2, "stride": (2, 2), "padding": 0, "ceil_mode": False}
MAX_POOL = (
    _POOL | {"dilation": 1},
    [
        *_EITHER_POOL,
        {"dilation": 0},
        {"dilation": 1.0},
        {"kernel_size": 3, "dilation": 2, "padding": 2},
    ],
)
AVG_POOL = (
    _POOL | {"count_include_pad": True, "divisor_override": 1},
    [*_EITHER_POOL, {"divisor_override": 0}, {"divisor_override": 1.0}, {"count_include_pad": 1}],
)
ADAPTIVE = (
    {"input": X, "output_size": 1},
    [
        {"output_size": -1},
        {"output_size": 1.0},
        {"output_size": (1, 1, 1)},
        {"output_size": (1.0, 1)},
        {"input": ones(6, 6), "output_size": 2},
        {"input": X.long()},
    ],
)
LINEAR = (
    {"input": ones(2, 3), "weight": ones(4, 3), "bias": ones(4)},
    [
        {"input": ones(2, 5)},
        {"input": ones(2, 3).double()},
        {"input": ones(())},
        {"input": 1.0},
        {"weight": ones(2, 4, 3)},
        {"weight": ones(4, 3).half()},
        {"bias": ones(3)},
        {"bias": ones(4).double()},
    ],
)
LOSS = (
    {"input": ones(2, 3), "target": CLASSES, "ignore_index": -100, "label_smoothing": 0.0},
    [
        {"target": CLASSES[:1]},
        {"target": CLASSES[:, None]},
        {"target": [0, 1]},
        *({"target": CLASSES.to(t)} for t in (torch.int32, torch.bool, torch.float32)),
        {"target": ones(2, 3).long()},
        {"target": ones(2, 3), "ignore_index": 0},
        {"input": X, "target": ones(2, 6, 5).long()},
        {"input": X, "target": ones(2, 4, 9).long()},
        {"input": X, "target": ones(2, 6, 6).byte()},
        {"input": ones(2, 3).long()},
        {"input": ones(())},
        {"weight": ones(2)},
        {"weight": ones(3).double()},
        {"weight": ones(3, requires_grad=True)},
        {"input": ones(2, 3).bfloat16(), "weight": ones(3)},
        {"reduction": "average"},
        {"ignore_index": -100.0},
        {"ignore_index": 2**70},
        {"label_smoothing": 1.1},
        {"label_smoothing": None},
    ],
)
DROPOUT = (
    {"input": X, "p": 0.5, "training": True},
    [{"p": -0.1}, {"p": 1.1}, {"p": 1.1, "training": False}, {"input": X.long()}, {"training": 1}],
)
NORM = (
    {
        "input": X,
        "running_mean": ones(3),
        "running_var": ones(3),
        "weight": ones(3),
        "bias": ones(3),
        "training": True,
        "momentum": 0.1,
        "eps": 1e-5,
    },
    [
        {"input": ones(1, 3, 1, 1)},
        {"input": ones(1, 3)},
        {"input": ones(3)},
        {"input": ones(2, 4, 6, 6)},
        {"input": X.double()},
        {"input": X.long()},
        {"input": None},
        {"weight": ones(4)},
        {"weight": ones(3).bfloat16()},
        {"bias": ones(1)},
        {"bias": 1.0},
        {"running_mean": None},
        {"running_mean": ones(3, requires_grad=True)},
        {"running_var": None},
        {"running_var": None, "momentum": 1 / 3},
        {"running_var": ones(4)},
        {"running_var": ones(3).double()},
        {"running_mean": None, "running_var": None, "training": False},
        {"training": 1},
        {"momentum": None},
        {"eps": 0.0},
        {"eps": -1.0, "training": False},
    ],
)

OPS = {
    "batch_norm": NORM,
    "batch_norm_relu": NORM,
    "conv2d": CONV,
    "conv2d_relu": CONV,
    "conv2d_relu_pool": (CONV[0], [*CONV[1], {"input": ones(2, 3, 3, 3)}, {"pool_size": 2.0}]),
    "max_pool2d": MAX_POOL,
    "avg_pool2d": AVG_POOL,
    "adaptive_avg_pool2d": ADAPTIVE,
    "linear": LINEAR,
    "linear_relu": LINEAR,
    "cross_entropy": LOSS,
    "dropout": DROPOUT,
}


def get_outcome(function, arguments, device):
    """The error's type and first words, or the output's shape if torch accepts the call here."""
    try:
        return function(
            **{name: copy_to_device(value, device) for name, value in arguments.items()}
        ).shape
    except Exception as error:
        return type(error), re.match(r"[\w ]*", str(error))[0]


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("forced", [False, True])
def test_bad_arguments_on_the_cpu(name, forced):
    with fastcnn.use_backend("cpu") if forced else contextlib.nullcontext():
        assert_errors_match(name, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("name", OPS)
def test_bad_arguments_on_a_gpu(name):
    with fastcnn.use_backend("cuda"):
        assert_errors_match(name, "cuda")


def assert_errors_match(name, device):
    (valid_arguments, changes), function, reference_function = (
        OPS[name],
        getattr(F, name),
        getattr(torch_functional, name),
    )
    expected = [
        get_outcome(reference_function, valid_arguments | change, device) for change in changes
    ]
    # What torch accepts differs by device and version.
    invalid_cases = [pair for pair in zip(changes, expected, strict=True) if type(pair[1]) is tuple]
    assert len(invalid_cases) > 0.7 * len(changes)
    fastcnn.dispatch.clear()
    for _ in ("with an empty cache", "after a good call"):
        outcomes = [
            (change, get_outcome(function, valid_arguments | change, device), error)
            for change, error in invalid_cases
        ]
        assert not [row for row in outcomes if row[1] != row[2]]
        assert get_outcome(function, valid_arguments, device) == get_outcome(
            reference_function, valid_arguments, device
        )


def test_an_unknown_pool_is_named():
    with pytest.raises(ValueError, match="median"):
        F.conv2d_relu_pool(X, ones(4, 3, 3, 3), pool="median")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["conv2d", "linear", "cross_entropy"])
def test_operands_on_different_devices(name):
    valid_arguments = {key: copy_to_device(value, "cuda") for key, value in OPS[name][0].items()}
    with fastcnn.use_backend("cuda"):
        getattr(F, name)(**valid_arguments)
        for key in valid_arguments.keys() & {"input", "weight", "bias", "target"}:
            with pytest.raises(RuntimeError) as caught:
                getattr(F, name)(**valid_arguments | {key: valid_arguments[key].cpu()})
            assert not isinstance(caught.value, fastcnn.BackendError)


def test_numpy_integers_reach_the_kernels():
    x, weight = torch.randn(2, 3, 9, 9), torch.randn(4, 3, 3, 3)
    with fastcnn.use_backend("cpu"):
        y = F.max_pool2d(F.conv2d(x, weight, stride=np.int64(2)), (np.int32(2), 1))
    torch.testing.assert_close(y, torch.max_pool2d(torch.conv2d(x, weight, stride=2), (2, 1)))


def test_a_lazily_negated_input_keeps_its_sign():
    x = torch.full((1, 1, 1, 1), 1 + 2j).conj().imag
    assert F.conv2d(x, ones(2, 1, 1, 1)).flatten().tolist() == [-2, -2]
