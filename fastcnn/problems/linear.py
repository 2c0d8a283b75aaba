"""A linear layer with its bias and ReLU."""

from dataclasses import dataclass

from .base import Item, Items, Problem
from .spec import TensorSpec


@dataclass(frozen=True, kw_only=True)
class LinearProblem(Problem):
    """Kernels: `forward(x, weight, bias) -> (y, None)` and
    `backward(grad, x, weight, relu_mask) -> (dx, dweight, dbias)`.

    `relu_mask` is `y` if `relu` is set, and otherwise None. All matrices are row-major.
    """

    op_name = "linear"
    weight_indices = 1, 2

    in_features: int
    out_features: int
    has_bias: bool = True
    relu: bool = False
    tf32: bool = False  # torch's settings allow rounding float32 operands to TF32.

    @property
    def input(self) -> TensorSpec:
        return self.make_spec(self.batch_size, self.in_features)

    @property
    def weight(self) -> TensorSpec:
        return self.make_spec(self.out_features, self.in_features)

    @property
    def bias(self) -> TensorSpec:
        return self.make_spec(self.out_features)

    @property
    def operands(self) -> tuple[TensorSpec | None, ...]:
        return self.input, self.weight, self.bias if self.has_bias else None

    @property
    def output(self) -> TensorSpec:
        return self.make_spec(self.batch_size, self.out_features)

    def select_saved_tensors(
        self, operands: Items[Item], output: Item, saved: Item | None
    ) -> Items[Item]:
        x, weight, _ = operands
        return x, weight, output if self.relu else None
