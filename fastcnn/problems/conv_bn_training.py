"""A convolution and a training-mode batch norm as one op."""

from dataclasses import dataclass
from typing import Any

from .base import Item, Items, Problem
from .conv import ConvProblem
from .norm import NormProblem
from .spec import TensorSpec

# Converts an index of the norm's operands to one of this problem's: x, weight and bias replace the
# norm's input.
_NORM_INDEX_OFFSET = 2


@dataclass(frozen=True, kw_only=True)
class ConvBnTrainingProblem(Problem):
    """Kernels: `forward(x, weight, bias, *others) -> (y, conv_output, stats)` and
    `backward(grad, x, weight, *saved) -> (dx, dweight, dbias, *other_gradients)`.

    `others` are the norm's operands after its input, and `saved` are the norm's saved tensors. The
    conv has no epilogue, and at least one of dx, dweight and dbias is required.
    """

    op_name = "conv_bn_training"

    conv: ConvProblem
    norm: NormProblem

    @property
    def operands(self) -> tuple[TensorSpec | None, ...]:
        return *self.conv.operands, *self.norm.operands[1:]

    @property
    def mutated_indices(self) -> tuple[int, ...]:
        return tuple(index + _NORM_INDEX_OFFSET for index in self.norm.mutated_indices)

    @property
    def output(self) -> TensorSpec:
        return self.norm.output

    @property
    def results(self) -> tuple[TensorSpec | None, ...]:
        return self.output, self.conv.output, self.norm.saved

    @property
    def snapshot_indices(self) -> tuple[int, ...]:
        return tuple(index + _NORM_INDEX_OFFSET for index in self.norm.snapshot_indices)

    def select_saved_tensors(self, operands: Items[Item], *results: Any) -> Items[Item]:
        (x, weight, _, *others), (output, conv_output, stats) = operands, results
        return x, weight, *self.norm.select_saved_tensors((conv_output, *others), output, stats)
