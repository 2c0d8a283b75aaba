"""The base class of all problems, and the configuration of a backward pass."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor

from .spec import TensorSpec, compute_dense_strides

Pair = tuple[int, int]
Item = TypeVar("Item")  # A tensor or its spec.
Items = tuple[Item | None, ...]
Tensors = Items[Tensor]

# The mask value of a max-pool window whose input gradient is zero.
BLOCKED = 255
# Inference needs one buffer size per layer. Their sum is a small multiple of the largest.
_INFERENCE_SLACK_FACTOR = 3


@dataclass(frozen=True, kw_only=True)
class Problem:
    """A forward kernel maps the op's tensors to `(output, saved)`. No size is zero."""

    op_name: ClassVar[str]
    # The operands that a CPU kernel can prepare once, by packing or folding, if all are constant.
    weight_indices: ClassVar[tuple[int, ...]] = ()
    # Whether they are. It is no field, because saved programs hold the fields in their schemas.
    has_constant_weights: ClassVar[bool] = False

    device: torch.device
    dtype: torch.dtype
    batch_size: int
    training: bool  # A backward pass may follow.

    @property
    def operands(self) -> tuple[TensorSpec | None, ...]:
        """The forward kernel's arguments. A gradient has the spec of its operand."""
        raise NotImplementedError

    def get_base_fields(self) -> dict[str, Any]:
        """The fields that a problem which wraps this one has in common with it."""
        return {field.name: getattr(self, field.name) for field in fields(Problem)}

    def specialize_for_constants(self, is_constant: Sequence[bool]) -> "Problem":
        """`is_constant` tells for each operand whether it is absent or the same in every call."""
        if self.training or self.device.type != "cpu" or not self.weight_indices:
            return self
        if not all(is_constant[index] for index in self.weight_indices):
            return self
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return _derive_constant_type(type(self))(**values)  # type: ignore[arg-type]

    @property
    def mutated_indices(self) -> tuple[int, ...]:
        """The indices of the operands that the forward kernel modifies in place."""
        return ()

    @property
    def output(self) -> TensorSpec:
        raise NotImplementedError

    @property
    def private_layout_name(self) -> str:
        """The name of the output's layout, if only the next kernel of a plan can read that."""
        return ""

    @property
    def saved(self) -> TensorSpec | None:
        """The auxiliary output for the backward kernel. Its format is the same on all backends."""
        return None

    @property
    def results(self) -> tuple[TensorSpec | None, ...]:
        """The forward kernel's return values."""
        return self.output, self.saved

    @property
    def snapshot_indices(self) -> tuple[int, ...]:
        """The indices of the operands to copy for backward, because ATen does not save them."""
        return ()

    @property
    def slack_bytes(self) -> int:
        """The unused memory that the tensor pool may cache while the output is alive."""
        return (
            self.bytes_saved_by_fusion
            if self.training
            else _INFERENCE_SLACK_FACTOR * self.output.nbytes
        )

    @property
    def bytes_saved_by_fusion(self) -> int:
        """The size of the intermediates that ATen saves for backward and a fused kernel omits."""
        return 0

    def select_saved_tensors(
        self, operands: Items[Item], output: Any, saved: Any, /
    ) -> Items[Item]:
        """Selects the backward kernel's arguments after `grad` from the operands and results."""
        return (saved,)

    @property
    def saved_tensor_count(self) -> int:
        return len(self.select_saved_tensors(self.operands, *self.results))

    def select_gradient_specs(self, output_mask: Sequence[bool]) -> tuple[TensorSpec | None, ...]:
        pairs = zip(self.operands, output_mask, strict=True)
        return tuple(spec if is_required else None for spec, is_required in pairs)

    def make_spec(
        self, *shape: int, channels_last: bool = False, dtype: torch.dtype | None = None
    ) -> TensorSpec:
        strides = compute_dense_strides(shape, channels_last)
        return TensorSpec(shape, strides, dtype or self.dtype, self.device)


@functools.cache
def _derive_constant_type(base: type[Problem]) -> type[Problem]:
    return type(f"Constant{base.__name__}", (base,), {"has_constant_weights": True})


class BackwardConfig(NamedTuple):
    """The options of one backward pass. Its kernel returns one gradient or None per operand."""

    output_mask: tuple[bool, ...]  # Per operand: its gradient is required. At least one is.
    grad: TensorSpec  # Dense. For a conv, its layout may differ from the output's.
    frees_saved: bool = False  # No later pass reads `saved`, so the kernel may overwrite it.
