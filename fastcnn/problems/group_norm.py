"""Group norm and instance norm, followed by a residual add and an activation."""

from dataclasses import dataclass

from .affine import SeparableAffineProblem
from .base import Item, Items
from .spec import TensorSpec


@dataclass(frozen=True, kw_only=True)
class ImageNormProblem(SeparableAffineProblem):
    """A norm whose statistics are taken within an image. The weight and the bias are per channel.

    `stats` holds the means, then invstd = 1 / sqrt(biased variance + eps). Each is a matrix with a
    row per image. A set of equal values is normalized to exactly zero.
    """

    has_weight: bool = True
    has_bias: bool = True
    eps: float = 1e-5
    is_mixed_precision: bool = False  # The input is half-precision, and the parameters are float32.

    @property
    def statistics_per_image(self) -> int:
        raise NotImplementedError

    @property
    def reduction_size(self) -> int:
        """The number of elements per statistic."""
        return self.channels * self.pixels // self.statistics_per_image

    @property
    def parameter(self) -> TensorSpec:
        dtype = self.accumulator_dtype if self.is_mixed_precision else self.dtype
        return self.make_spec(self.channels, dtype=dtype)

    @property
    def operands(self) -> tuple[TensorSpec | None, ...]:
        image, parameter = self.input, self.parameter
        return (
            image,
            parameter if self.has_weight else None,
            parameter if self.has_bias else None,
            image if self.has_residual else None,
        )

    @property
    def stats(self) -> TensorSpec:
        shape = 2, self.batch_size, self.statistics_per_image
        return self.make_spec(*shape, dtype=self.accumulator_dtype)

    @property
    def saved(self) -> TensorSpec | None:
        return self.stats if self.training else None

    def select_saved_tensors(
        self, operands: Items[Item], output: Item, saved: Item | None
    ) -> Items[Item]:
        x, weight, bias, _ = operands
        return (
            x,
            weight,
            bias if self.recomputes_preactivation else None,
            output if self.uses_output_as_mask else None,
            saved,
        )


@dataclass(frozen=True, kw_only=True)
class GroupNormProblem(ImageNormProblem):
    """Each statistic covers all pixels of `channels / groups` consecutive channels."""

    op_name = "group_norm"

    groups: int

    @property
    def statistics_per_image(self) -> int:
        return self.groups
