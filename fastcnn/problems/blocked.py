"""A conv, dropout or linear problem whose activations are batch-blocked."""

from dataclasses import dataclass
from typing import Any

from .base import Items, Problem
from .spec import TensorSpec


@dataclass(frozen=True, kw_only=True)
class BlockedProblem(Problem):
    """The kernels take the arguments of those of `plain`.

    A batch-blocked tensor of shape (N, ...) is stored as (ceil(N / block_size), ..., block_size),
    which puts one image in each SIMD lane. In the last block, the lanes past N hold finite values
    in an activation, and zeros in a gradient. A mask has the layout of the output.
    """

    op_name = "blocked"

    plain: Problem
    block_size: int
    input_blocked: bool
    output_blocked: bool

    def _apply_blocking(self, spec: Any, is_blocked: bool) -> Any:
        if spec is None or not is_blocked:
            return spec
        batch_size, *image = spec.shape
        return spec.reshape((-(-batch_size // self.block_size), *image, self.block_size))

    @property
    def operands(self) -> tuple[TensorSpec | None, ...]:
        x, *others = self.plain.operands
        return self._apply_blocking(x, self.input_blocked), *others

    @property
    def output(self) -> Any:
        return self._apply_blocking(self.plain.output, self.output_blocked)

    @property
    def private_layout_name(self) -> str:
        return "batch-blocked" if self.output_blocked else ""

    @property
    def saved(self) -> Any:
        return self._apply_blocking(self.plain.saved, self.output_blocked)

    @property
    def bytes_saved_by_fusion(self) -> int:
        return self.plain.bytes_saved_by_fusion

    def select_saved_tensors[Item](
        self, operands: Items[Item], output: Any, saved: Any
    ) -> Items[Item]:
        return self.plain.select_saved_tensors(operands, output, saved)
