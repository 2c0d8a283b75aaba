"""The activations and their derivatives. `G.activation` names one."""

import triton
import triton.language as tl


@triton.jit
def relu(z: tl.tensor) -> tl.tensor:
    return tl.where(z < 0, 0.0, z)  # Keeps NaN.


@triton.jit
def _relu6(z: tl.tensor) -> tl.tensor:
    return tl.where(z < 0, 0.0, tl.where(z > 6, 6.0, z))


@triton.jit
def _normal_cdf(z: tl.tensor) -> tl.tensor:
    return 0.5 + 0.5 * tl.erf(z * 0.7071067811865476)


@triton.jit
def _tanh(z: tl.tensor) -> tl.tensor:
    e, square = tl.exp(-2 * tl.abs(z)), z * z
    # Near zero 1 - e cancels, so the Taylor series takes over.
    series = 1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 0.0625, z * series, tl.where(z < 0, e - 1, 1 - e) / (1 + e))


@triton.jit
def _gelu_tanh_gate(z: tl.tensor) -> tl.tuple:
    """(1 + tanh(u)) / 2 = sigmoid(2u), and its derivative."""
    square = tl.where(tl.abs(z) > 100, 1e4, z * z)  # Finite, as it is multiplied by 0.
    e = tl.exp(-tl.abs(z) * (1.5957691216 + 0.0713548163 * square))
    r = 1 / (1 + e)
    return tl.where(z < 0, e * r, r), e * r * r * (1.5957691216 + 3 * 0.0713548163 * square)


@triton.jit
def _mish_gate(z: tl.tensor) -> tl.tuple:
    """tanh(softplus(z)) as a ratio of polynomials in exp(-|z|), and its derivative."""
    e = tl.exp(-tl.abs(z))
    numerator = tl.where(z < 0, e * (e + 2), 1 + 2 * e)
    r = 1 / (numerator + tl.where(z < 0, 2.0, 2 * e * e))
    return numerator * r, 4 * (1 + e) * tl.where(z < 0, e, e * e) * r * r


@triton.jit
def compute_gradient_from_output(grad: tl.tensor, y: tl.tensor, G: tl.constexpr) -> tl.tensor:
    if G.activation == "sigmoid":
        result = grad * (1 - y) * y
    elif G.activation == "tanh":
        result = grad * (1 - y * y)
    else:
        tl.static_assert(G.activation == "relu", "the gradient of G.activation needs its input")
        result = tl.where(y <= 0, 0.0, grad)
    return result


@triton.jit
def _evaluate(
    z: tl.tensor, grad: tl.tensor, negative_slope: tl.tensor, G: tl.constexpr, FORWARD: tl.constexpr
) -> tl.tensor:
    """The activation of `z` if FORWARD, else the gradient of `z`. Each activation is one branch.

    Where the derivative is zero, the gradient is selected and not multiplied: `grad` may be inf.
    """
    if G.activation == "relu":
        result = relu(z) if FORWARD else compute_gradient_from_output(grad, z, G)
    elif G.activation == "relu6":
        result = _relu6(z) if FORWARD else tl.where((z <= 0) | (z >= 6), 0.0, grad)
    elif G.activation == "leaky_relu":
        result = (
            tl.where(z > 0, z, z * negative_slope)
            if FORWARD
            else tl.where(z > 0, grad, grad * negative_slope)
        )
    elif G.activation == "silu":
        sigmoid = tl.sigmoid(z)
        result = z * sigmoid if FORWARD else grad * (sigmoid * (1 + z * (1 - sigmoid)))
    elif G.activation == "gelu":
        cdf = _normal_cdf(z)
        result = (
            z * cdf if FORWARD else grad * (cdf + z * 0.3989422804014327 * tl.exp(-0.5 * z * z))
        )
    elif G.activation == "hardswish":
        if FORWARD:
            result = z * _relu6(z + 3) * (1 / 6)
        else:
            result = tl.where(z <= -3, 0.0, tl.where(z >= 3, grad, grad * (z * (1 / 3) + 0.5)))
    elif G.activation == "sigmoid":
        y = tl.sigmoid(z)
        result = y if FORWARD else compute_gradient_from_output(grad, y, G)
    elif G.activation == "tanh":
        y = _tanh(z)
        result = y if FORWARD else compute_gradient_from_output(grad, y, G)
    elif G.activation == "hardsigmoid":
        result = (
            _relu6(z + 3) * (1 / 6) if FORWARD else tl.where(tl.abs(z) < 3, grad * (1 / 6), 0.0)
        )
    elif G.activation == "gelu_tanh":
        gate, derivative = _gelu_tanh_gate(z)
        result = z * gate if FORWARD else grad * (gate + z * derivative)
    elif G.activation == "mish":
        gate, derivative = _mish_gate(z)
        result = z * gate if FORWARD else grad * (gate + z * derivative)
    else:
        tl.static_assert(G.activation == "none", "_evaluate() has no formula for G.activation")
        result = z if FORWARD else grad
    return result


@triton.jit
def apply_activation(z: tl.tensor, negative_slope: tl.tensor, G: tl.constexpr) -> tl.tensor:
    return _evaluate(z, None, negative_slope, G, True)


@triton.jit
def compute_activation_gradient(
    grad: tl.tensor, z: tl.tensor, negative_slope: tl.tensor, G: tl.constexpr
) -> tl.tensor:
    return _evaluate(z, grad, negative_slope, G, False)
