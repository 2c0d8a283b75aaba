"""The activations that fuse: torch's functions for each, and its derivative in torch's operators.

One name identifies an activation in every backend. It is that of the function in
`torch.nn.functional`, except for a variant that an argument of the function selects.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

aten = torch.ops.aten
_INPLACE = {"inplace": False}
_HARDTANH = {"min_val": -1, "max_val": 1, "inplace": False}
_LEAKY = {"negative_slope": 0.01, "inplace": False}


class ActivationType(NamedTuple):
    module: type[nn.Module]
    module_attributes: tuple[str, ...]
    # Each function or method name, with the defaults of its arguments after the input, in order.
    functions: dict[Any, dict[str, Any]]
    # From the incoming gradient, the input and `negative_slope`. It must be differentiable.
    compute_gradient: Callable[[Tensor, Tensor, float], Tensor]
    required_arguments: dict[str, Any] = {}  # noqa: RUF012
    # torch saves the output and not the input, and `compute_gradient` takes the output.
    is_gradient_from_output: bool = False


def _compute_silu_gradient(grad: Tensor, z: Tensor, _: float) -> Tensor:
    sigmoid = z.sigmoid()  # ATen's silu_backward has no derivative.
    return grad * sigmoid * (1 + z * (1 - sigmoid))


def _compute_mish_gradient(grad: Tensor, z: Tensor, _: float) -> Tensor:
    tanh = F.softplus(z).tanh()  # ATen's mish_backward has no derivative.
    return grad * (tanh + z * z.sigmoid() * (1 - tanh * tanh))


def _list_spellings(name: str) -> dict[Any, dict[str, Any]]:
    """For an activation that is also a function of `torch` and a method, each in place too."""
    functions: dict[Any, dict[str, Any]] = {getattr(F, name): {}}
    for spelling, defaults in ((name, {}), (f"{name}_", {"inplace": True})):
        functions |= dict.fromkeys((getattr(torch, spelling), spelling), defaults)
    return functions


ACTIVATION_TYPES = {
    "relu": ActivationType(
        nn.ReLU,
        ("inplace",),
        dict.fromkeys((F.relu, torch.relu, "relu"), _INPLACE)
        | {name: {"inplace": True} for name in (torch.relu_, "relu_")},
        lambda grad, y, _: aten.threshold_backward(grad, y, 0),
        is_gradient_from_output=True,
    ),
    "relu6": ActivationType(
        nn.ReLU6,
        tuple(_HARDTANH),
        {F.relu6: _INPLACE, F.hardtanh: _HARDTANH, F.hardtanh_: _HARDTANH | {"inplace": True}},
        lambda grad, z, _: aten.hardtanh_backward(grad, z, 0, 6),
        required_arguments={"min_val": 0, "max_val": 6},
    ),
    "leaky_relu": ActivationType(
        nn.LeakyReLU,
        tuple(_LEAKY),
        {F.leaky_relu: _LEAKY, F.leaky_relu_: _LEAKY | {"inplace": True}},
        lambda grad, z, negative_slope: aten.leaky_relu_backward(grad, z, negative_slope, False),
    ),
    "silu": ActivationType(nn.SiLU, ("inplace",), {F.silu: _INPLACE}, _compute_silu_gradient),
    "gelu": ActivationType(
        nn.GELU,
        ("approximate",),
        {F.gelu: {"approximate": "none"}},
        lambda grad, z, _: aten.gelu_backward(grad, z),
        required_arguments={"approximate": "none"},
    ),
    "hardswish": ActivationType(
        nn.Hardswish,
        ("inplace",),
        {F.hardswish: _INPLACE},
        lambda grad, z, _: aten.hardswish_backward(grad, z),
    ),
    "sigmoid": ActivationType(
        nn.Sigmoid,
        (),
        _list_spellings("sigmoid"),
        lambda grad, y, _: aten.sigmoid_backward(grad, y),
        is_gradient_from_output=True,
    ),
    "tanh": ActivationType(
        nn.Tanh,
        (),
        _list_spellings("tanh"),
        lambda grad, y, _: aten.tanh_backward(grad, y),
        is_gradient_from_output=True,
    ),
    "hardsigmoid": ActivationType(
        nn.Hardsigmoid,
        ("inplace",),
        {F.hardsigmoid: _INPLACE},
        lambda grad, z, _: torch.where(z.abs() < 3, grad / 6, 0),
    ),
    "mish": ActivationType(nn.Mish, ("inplace",), {F.mish: _INPLACE}, _compute_mish_gradient),
}
# These share their module and functions with an entry above. See `resolve_activation`.
_VARIANTS = {
    "gelu_tanh": ACTIVATION_TYPES["gelu"]._replace(
        compute_gradient=lambda grad, z, _: aten.gelu_backward(grad, z, approximate="tanh"),
        required_arguments={"approximate": "tanh"},
    )
}
_ALL_TYPES = ACTIVATION_TYPES | _VARIANTS

Activation = str  # One of `ACTIVATIONS`.
ACTIVATIONS = ("none", *_ALL_TYPES)


def resolve_activation(name: Activation, arguments: Mapping[str, Any]) -> Activation | None:
    """Returns the activation that a call of the functions of `name` with `arguments` computes."""
    module = ACTIVATION_TYPES[name].module
    for candidate, candidate_type in _ALL_TYPES.items():
        required = candidate_type.required_arguments.items()
        if candidate_type.module is module and all(arguments.get(k, v) == v for k, v in required):
            return candidate
    return None


def apply_activation(
    x: Tensor, activation: Activation, negative_slope: float, inplace: bool = False
) -> Tensor:
    """Runs torch's own function."""
    if activation == "none":
        return x
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {ACTIVATIONS}, not {activation!r}")
    if activation == "gelu_tanh":
        return F.gelu(x, approximate="tanh")
    if activation == "sigmoid":
        return x.sigmoid_() if inplace else x.sigmoid()
    if activation == "tanh":
        return x.tanh_() if inplace else x.tanh()
    arguments = (negative_slope,) if activation == "leaky_relu" else ()
    function = getattr(F, activation)
    y: Tensor = function(x, *arguments, inplace=True) if inplace else function(x, *arguments)
    return y


def is_gradient_from_output(activation: Activation) -> bool:
    return activation in _ALL_TYPES and _ALL_TYPES[activation].is_gradient_from_output


def keeps_gradient_layout(activation: Activation) -> bool:
    """Whether torch's input gradient has the layout of the incoming one, and not of the input."""
    return activation not in ("relu", "leaky_relu")


def compute_gradient_from_output(grad: Tensor, y: Tensor, activation: Activation) -> Tensor:
    return _ALL_TYPES[activation].compute_gradient(grad, y, 0.0)


def compute_activation_gradient(
    grad: Tensor, z: Tensor, activation: Activation, negative_slope: float
) -> Tensor:
    if is_gradient_from_output(activation):
        z = apply_activation(z, activation, negative_slope)
    return _ALL_TYPES[activation].compute_gradient(grad, z, negative_slope)
