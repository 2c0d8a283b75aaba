"""linear and linear_relu against stock torch."""

from math import inf, nan

import pytest
import torch

from tests.support.calls import Call, make_integers

FUNCTION_NAMES = pytest.mark.parametrize("name", ["linear", "linear_relu"])


@FUNCTION_NAMES
@pytest.mark.parametrize("leading", [(), (5,), (2, 3), (2, 1, 3)], ids=str)
@pytest.mark.parametrize("has_bias", [True, False])
def test_leading_dimensions(device, name, leading, has_bias):
    bias = make_integers(4) if has_bias else None
    Call(name, make_integers(*leading, 7), make_integers(4, 7), bias).check(device)


@FUNCTION_NAMES
def test_strided_operands(device, name):
    Call(name, make_integers(7, 5).T, make_integers(7, 8).T[::2], make_integers(9)[1::2]).check(
        device
    )


@FUNCTION_NAMES
@pytest.mark.parametrize("shape", [(), (1,), (5, 4), (1, 4)], ids=str)
def test_a_bias_that_broadcasts(name, shape):
    Call(name, make_integers(5, 7), make_integers(4, 7), make_integers(*shape)).check("cpu")


@FUNCTION_NAMES
def test_a_vector_as_the_weight(name):
    Call(name, make_integers(5, 7), make_integers(7)).check("cpu")


def test_relu_passes_a_gradient_at_nan_and_selects_at_zero(device):
    x = torch.tensor([[nan], [0.0], [-1.0], [-1.0], [2.0]])
    grad = torch.tensor([[3.0], [1.0], [inf], [nan], [7.0]])
    dx = Call("linear_relu", x, torch.ones(1, 1)).check(device, grad)[1]
    assert dx.flatten().tolist() == [3, 0, 0, 0, 7]
