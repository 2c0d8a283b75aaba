"""A conv and batch norm whose input or output is a deferred tensor."""

from dataclasses import dataclass
from typing import Any

from .base import Items, Problem
from .conv_bn_training import ConvBnTrainingProblem
from .norm import NormProblem
from .spec import TensorSpec

COEFFICIENT_ROW_COUNT = 3


def make_deferred_spec(norm: NormProblem) -> TensorSpec:
    return norm.make_spec(norm.reduction_size + COEFFICIENT_ROW_COUNT, norm.channels)


@dataclass(frozen=True, kw_only=True)
class DeferredNormProblem(Problem):
    """The kernels take the arguments of those of `plain`.

    A *deferred* tensor stands for the output of a batch norm and its activation,
    activation((z - mean) * scale + bias), which is never stored. It has one row for each pixel of
    the norm's input z, then the rows `mean`, `scale` and `bias`. Its gradient is the ordinary
    one, of each element, so the last three rows hold the sums that the norm's backward pass needs.

    With `output_deferred`, the output takes the place of the conv's output among the saved tensors.
    """

    op_name = "deferred_norm"

    plain: ConvBnTrainingProblem
    input_norm: NormProblem | None  # If the input is deferred.
    output_deferred: bool

    @property
    def operands(self) -> tuple[TensorSpec | None, ...]:
        x, *others = self.plain.operands
        return make_deferred_spec(self.input_norm) if self.input_norm else x, *others

    @property
    def mutated_indices(self) -> tuple[int, ...]:
        return self.plain.mutated_indices

    @property
    def snapshot_indices(self) -> tuple[int, ...]:
        return self.plain.snapshot_indices

    @property
    def output(self) -> TensorSpec:
        return make_deferred_spec(self.plain.norm) if self.output_deferred else self.plain.output

    @property
    def private_layout_name(self) -> str:
        return "deferred" if self.output_deferred else ""

    @property
    def results(self) -> tuple[TensorSpec | None, ...]:
        _, conv_output, stats = self.plain.results
        return self.output, None if self.output_deferred else conv_output, stats

    @property
    def bytes_saved_by_fusion(self) -> int:
        omitted_bytes = self.plain.output.nbytes if self.output_deferred else 0
        return self.plain.norm.bytes_saved_by_fusion + omitted_bytes

    def select_saved_tensors[Item](self, operands: Items[Item], *results: Any) -> Items[Item]:
        output, conv_output, stats = results
        conv_output = output if self.output_deferred else conv_output
        return self.plain.select_saved_tensors(operands, output, conv_output, stats)
