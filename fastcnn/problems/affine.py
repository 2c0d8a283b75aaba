"""What the norms and `scale` share: an affine map, then a residual add and an activation."""

from dataclasses import dataclass

import torch

from ..activations import Activation, is_gradient_from_output
from .base import Pair, Problem
from .spec import TensorSpec

AFFINE_OPERAND_NAMES = "x", "weight", "bias", "residual"
X, WEIGHT, BIAS, RESIDUAL = range(len(AFFINE_OPERAND_NAMES))


class AffineProblem(Problem):
    """y = activation(z), where z = (x - mean) * (weight * invstd) + bias + residual.

    The backward kernel computes the gradient of z from `y` if `uses_output_as_mask`. Otherwise it
    recomputes z. That would read the residual, which torch lets a caller overwrite, so with
    `training` and `has_residual` the activation is "none" or one whose gradient follows from `y`.

    Subclasses declare the fields, because their order is the backward operator's schema.
    """

    channels: int
    input_size: Pair
    has_residual: bool
    activation: Activation
    negative_slope: float  # "leaky_relu" only. Of either sign.
    channels_last: bool

    @property
    def pixels(self) -> int:
        return self.input_size[0] * self.input_size[1]

    @property
    def has_statistics(self) -> bool:
        """Whether the backward kernel reads x in any case, so that recomputing z is free."""
        return True

    @property
    def scales_input(self) -> bool:
        """If not, the gradient of x is that of z."""
        return self.has_statistics

    @property
    def uses_output_as_mask(self) -> bool:
        is_recomputable = self.has_statistics and not self.has_residual
        return is_gradient_from_output(self.activation) and not is_recomputable

    @property
    def recomputes_preactivation(self) -> bool:
        """Whether the backward kernel recomputes z."""
        return self.activation != "none" and not self.uses_output_as_mask

    @property
    def supports_backward(self) -> bool:
        return not (self.has_residual and self.recomputes_preactivation)

    @property
    def input(self) -> TensorSpec:
        return self.make_spec(
            self.batch_size, self.channels, *self.input_size, channels_last=self.channels_last
        )

    @property
    def output(self) -> TensorSpec:
        return self.input

    @property
    def accumulator_dtype(self) -> torch.dtype:
        return torch.float64 if self.dtype == torch.float64 else torch.float32

    @property
    def snapshot_indices(self) -> tuple[int, ...]:
        return (BIAS,)  # The activation's input is recomputed from the bias.

    @property
    def bytes_saved_by_fusion(self) -> int:
        aten_saves_preactivation = self.activation not in ("none", "leaky_relu")
        aten_saves_preactivation &= not is_gradient_from_output(self.activation)
        return self.output.nbytes if aten_saves_preactivation and self.has_statistics else 0


@dataclass(frozen=True, kw_only=True)
class SeparableAffineProblem(AffineProblem):
    """An affine problem in which each image's result depends on that image alone.

    Kernels: `forward(x, weight, bias, residual) -> (y, stats)` and
    `backward(grad, x, weight, bias, y, stats) -> (dx, dweight, dbias, dresidual)`. If there is no
    activation, `dresidual` may be `grad` itself.
    """

    channels: int
    input_size: Pair
    has_residual: bool = False
    activation: Activation = "none"
    negative_slope: float = 0.0
    channels_last: bool = False
