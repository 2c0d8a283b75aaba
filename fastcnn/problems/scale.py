"""A broadcast multiply and add, followed by a residual add and an activation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from .affine import WEIGHT, SeparableAffineProblem, X
from .base import Item, Items, Pair
from .spec import TensorSpec

# The axes along which a factor varies. Its shape is (C,), (N, 1) or (N, C). "none" omits it.
FactorAxes = Literal["none", "channel", "image", "image_channel"]


@dataclass(frozen=True, kw_only=True)
class ScaleProblem(SeparableAffineProblem):
    """z = x * scale + shift + residual. `scale` is the weight, `shift` is the bias, and there are
    no `stats`.

    The backward kernel may get None for a tensor that `get_read_operands` excludes. Without a
    scale, `dx` and `dresidual` may be one tensor, which is `grad` if there is no activation.
    """

    op_name = "scale"

    scale_axes: FactorAxes = "none"
    shift_axes: FactorAxes = "none"

    @property
    def has_statistics(self) -> bool:
        return False

    @property
    def scales_input(self) -> bool:
        return self.scale_axes != "none"

    @property
    def has_factors(self) -> bool:
        return (self.scale_axes, self.shift_axes) != ("none", "none")

    @property
    def is_single_aten_call(self) -> bool:
        """True for a plain add."""
        return not self.has_factors and self.activation == "none"

    @property
    def supports_backward(self) -> bool:
        # A snapshot is a vector.
        is_recomputable = not self.has_residual and "image" not in self.shift_axes
        return is_recomputable or not self.recomputes_preactivation

    def make_factor_spec(self, axes: FactorAxes) -> TensorSpec | None:
        if axes == "none":
            return None
        if axes == "channel":
            return self.make_spec(self.channels)
        return self.make_spec(self.batch_size, 1 if axes == "image" else self.channels)

    @property
    def factor_strides(self) -> tuple[Pair, Pair]:
        """The scale's and the shift's strides, from image to image and from channel to channel."""
        strides = {"channel": (0, 1), "image": (1, 0), "image_channel": (self.channels, 1)}
        return strides.get(self.scale_axes, (0, 0)), strides.get(self.shift_axes, (0, 0))

    @property
    def operands(self) -> tuple[TensorSpec | None, ...]:
        image = self.input
        factors = map(self.make_factor_spec, (self.scale_axes, self.shift_axes))
        return image, *factors, image if self.has_residual else None

    def get_read_operands(self, output_mask: Sequence[bool]) -> tuple[bool, bool]:
        """Whether a backward pass reads x, and whether it reads the scale."""
        if self.recomputes_preactivation:
            return True, True
        return output_mask[WEIGHT], output_mask[X]

    def select_saved_tensors(
        self, operands: Items[Item], output: Item, saved: Item | None
    ) -> Items[Item]:
        x, scale, shift, _ = operands
        if self.recomputes_preactivation:
            return x, scale, shift, None, None
        mask = output if self.uses_output_as_mask else None
        return None if scale is None else x, scale, None, mask, None
