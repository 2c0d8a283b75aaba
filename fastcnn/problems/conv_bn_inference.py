"""A convolution and an eval-mode batch norm as one pass, for inference."""

from dataclasses import dataclass

from ..activations import Activation
from .conv import ConvProblem
from .spec import TensorSpec


@dataclass(frozen=True, kw_only=True)
class ConvBnInferenceProblem(ConvProblem):
    """Kernel: `forward(x, weight, bias, mean, variance, scale, shift, residual) -> (y, None)`.

    `y` is activation((conv - mean) / sqrt(variance + eps) * scale + shift + residual). The residual
    has the output's layout. There is no backward pass, and the epilogue is "none".
    """

    op_name = "conv_bn_inference"
    weight_indices = 1, 2, 3, 4, 5, 6

    eps: float = 1e-5
    has_statistics: bool = True  # If not, the mean is 0, the variance is 1, and `eps` is 0.
    has_scale: bool = True
    has_shift: bool = True
    has_residual: bool = False
    activation: Activation = "none"
    negative_slope: float = 0.0

    @property
    def operands(self) -> tuple[TensorSpec | None, ...]:
        return (
            *super().operands,
            *[self.bias if self.has_statistics else None] * 2,
            self.bias if self.has_scale else None,
            self.bias if self.has_shift else None,
            self.output if self.has_residual else None,
        )
