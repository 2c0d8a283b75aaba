"""Backward passes that need only some of a plan's gradients: `inputs=` and `autograd.grad`.

Stock torch computes no other gradient, and does not unpack the tensors that the nodes which it
skips have saved. So an optimizer may already have updated those layers.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .. import torch_private
from .backward import ForwardRecord
from .step import Step


def get_input_mask(ctx: Any, record: ForwardRecord) -> tuple[bool, ...]:
    """Returns, for each of the plan's inputs, whether the running pass may use its gradient."""
    mask = [spec is not None for spec in record.input_specs]
    indices = [index for index, is_tensor in enumerate(mask) if is_tensor]
    for index, (node, _) in zip(indices, ctx.next_functions, strict=True):
        try:
            mask[index] = node is not None and torch_private.will_execute_node(node)
        except RuntimeError:  # A leaf whose gradient `autograd.grad` returns.
            # Each such exception takes 15 µs, and a call that lists one parameter lists the rest.
            if index > 0:
                break
    return tuple(mask)


def restrict_steps(steps: Sequence[Step], input_mask: Sequence[bool]) -> list[Step]:
    """Returns the steps, each with only the gradients that lead to an input in `input_mask`."""
    required = {value for value, is_required in enumerate(input_mask) if is_required}
    restricted = []
    for step in steps:
        pairs = zip(step.operands, step.output_mask, strict=True)
        mask = tuple(is_differentiable and value in required for value, is_differentiable in pairs)
        if any(mask):
            required.add(step.output)
        is_supported = step.op.is_differentiable(mask)
        restricted.append(step._replace(output_mask=mask) if is_supported else step)
    return restricted


def unpack_required_tensors(ctx: Any, record: ForwardRecord) -> Sequence[Tensor]:
    """As `ctx.saved_tensors`, but it allows in-place changes to what only skipped steps saved."""
    pairs = zip(record.steps, record.saved_items, strict=True)
    items = (item for step, items in pairs if any(step.output_mask) for item in items if item)
    tensors = torch_private.get_unchecked_saved_tensors(ctx)
    if ctx.versions and all(
        torch_private.get_version(tensors[item.tensor_index]) == ctx.versions[item.tensor_index]
        for item in items
    ):
        return tensors
    saved: Sequence[Tensor] = ctx.saved_tensors  # It raises torch's error.
    return saved
