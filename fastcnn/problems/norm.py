"""Batch norm, followed by a residual add and an activation."""

from dataclasses import dataclass
from typing import Literal

from ..activations import Activation
from .affine import AFFINE_OPERAND_NAMES, AffineProblem
from .base import Item, Items, Pair
from .spec import TensorSpec

Statistics = Literal["batch", "running", "none"]

NORM_OPERAND_NAMES = *AFFINE_OPERAND_NAMES, "running_mean", "running_var"
_RUNNING_MEAN, _RUNNING_VAR = map(NORM_OPERAND_NAMES.index, ("running_mean", "running_var"))


@dataclass(frozen=True, kw_only=True)
class NormProblem(AffineProblem):
    """Kernels: `forward(x, weight, bias, residual, running_mean, running_var) -> (y, stats)` and
    `backward(grad, x, weight, bias, y, stats)`, which returns
    `(dx, dweight, dbias, dresidual, None, None)`.

    z is computed in float32 and in the order that `AffineProblem` gives, so a constant channel
    gets exactly its bias.

    `stats` has three rows: the mean, invstd = 1 / sqrt(variance + eps), and the biased variance.
    With "batch" statistics and `has_running_stats`, the forward kernel also sets each running
    statistic to (1 - momentum) * old + momentum * new, where the new variance is the unbiased one.
    With "none", z = x + residual: there are no parameters or stats, and there is an activation.

    Gradients may share memory: `dresidual` may be `grad` itself if there is no activation, and
    `dx` itself if there are no statistics.
    """

    op_name = "norm"

    channels: int
    input_size: Pair
    statistics: Statistics = "batch"  # "batch" has more than one value per channel.
    has_weight: bool = True
    has_bias: bool = True
    has_residual: bool = False
    has_running_stats: bool = True  # Always with "running" statistics.
    activation: Activation = "none"
    negative_slope: float = 0.0
    eps: float = 1e-5
    momentum: float = 0.1
    # The input is half-precision, and the parameters and running statistics are float32.
    is_mixed_precision: bool = False
    channels_last: bool = False

    @property
    def reduction_size(self) -> int:
        """The number of elements per channel."""
        return self.batch_size * self.pixels

    @property
    def has_statistics(self) -> bool:
        return self.statistics != "none"

    @property
    def uses_output_as_mask(self) -> bool:
        is_supported = self.activation == "relu" or not self.has_statistics
        return is_supported and super().uses_output_as_mask

    @property
    def parameter(self) -> TensorSpec:
        """The weight, the bias or a running statistic."""
        return self.make_spec(
            self.channels, dtype=self.accumulator_dtype if self.is_mixed_precision else self.dtype
        )

    @property
    def operands(self) -> tuple[TensorSpec | None, ...]:
        image, parameter = self.input, self.parameter
        running = parameter if self.has_running_stats else None
        return (
            image,
            parameter if self.has_weight else None,
            parameter if self.has_bias else None,
            image if self.has_residual else None,
            running,
            running,
        )

    @property
    def mutated_indices(self) -> tuple[int, ...]:
        return (
            (_RUNNING_MEAN, _RUNNING_VAR)
            if self.statistics == "batch" and self.has_running_stats
            else ()
        )

    @property
    def saved(self) -> TensorSpec | None:
        if self.statistics == "batch" or (self.statistics == "running" and self.training):
            return self.make_spec(3, self.channels, dtype=self.accumulator_dtype)
        return None

    def select_saved_tensors(
        self, operands: Items[Item], output: Item, saved: Item | None
    ) -> Items[Item]:
        x, weight, bias, *_ = operands
        if self.uses_output_as_mask:
            return None if self.statistics == "none" else x, weight, None, output, saved
        return x, weight, None if self.activation == "none" else bias, None, saved
