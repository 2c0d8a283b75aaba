"""One kernel call of an execution plan."""

from typing import NamedTuple

from ..dispatch import Plan
from .op import Op


class Step(NamedTuple):
    """Each operand is reshaped, cast or copied if the problem's spec for it requires that."""

    op: Op
    plan: Plan
    operands: tuple[int | None, ...]  # Values. The plan's inputs are numbered from 0, in order.
    output: int
    output_mask: tuple[bool, ...]  # For each operand, whether it requires a gradient.
