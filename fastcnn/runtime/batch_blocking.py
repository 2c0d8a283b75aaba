"""Keeps the activations between few-channel CPU convs, and into a linear layer, batch-blocked.

Those convs compute with one image in each SIMD lane, so the layout spares their transposes.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends import cpu
from ..backends.cpu import conv
from ..problems import BlockedProblem, ConvProblem, DropoutProblem, LinearProblem, Tensors
from .op import Op, SavedArgument
from .plan_cache import get_plan
from .step import Step

# A smaller batch has too few blocks for the threads to share.
_MIN_BLOCKS_PER_THREAD = 2


def _to_blocks(tensor: Tensor, block_size: int) -> Tensor:
    padded = F.pad(tensor, (0, 0) * (tensor.dim() - 1) + (0, -len(tensor) % block_size))
    return padded.unflatten(0, (-1, block_size)).movedim(1, -1)


def _from_blocks(tensor: Tensor, batch_size: int) -> Tensor:
    return tensor.movedim(-1, 1).flatten(0, 1)[:batch_size]


class _BlockedOp(Op):
    """Adapts an op to a `BlockedProblem`."""

    def __init__(self, op: Op) -> None:
        self.op = op
        self.takes_seed = op.takes_seed  # type: ignore[misc]

    def list_saved(self, problem: Any, output_mask: Sequence[bool]) -> list[SavedArgument | None]:
        return self.op.list_saved(problem.plain, output_mask)

    def compute_gradients(
        self, problem: Any, output_mask: tuple[bool, ...], grad: Tensor, *saved: Any
    ) -> Tensors:
        plain = problem.plain
        specs = plain.output, *plain.select_saved_tensors(plain.operands, *plain.results)
        arguments = [
            _from_blocks(tensor, spec.shape[0])
            if spec and tensor.dim() > len(spec.shape)
            else tensor
            for tensor, spec in zip((grad, *saved), specs, strict=True)
        ]
        grad_input, *others = self.op.compute_gradients(plain, output_mask, *arguments)
        if grad_input is not None and problem.input_blocked:
            grad_input = _to_blocks(grad_input, problem.block_size)
        return grad_input, *others


def _estimate_cycles(step: Step, input_blocked: bool, output_blocked: bool) -> float:
    """Returns the part of a step's cost that depends on the blocking. It is infinite if no kernel
    supports that."""
    problem = step.plan.problem
    if isinstance(problem, ConvProblem) and problem.op_name == "conv":
        return conv.estimate_step_cycles(problem, step.output_mask, input_blocked, output_blocked)
    if isinstance(problem, DropoutProblem):
        return 0 if input_blocked == output_blocked else math.inf
    is_supported = isinstance(problem, LinearProblem) or not input_blocked
    return 0 if is_supported and not output_blocked else math.inf


def _select_blocked_outputs(steps: Sequence[Step]) -> tuple[bool, ...]:
    """Returns for each step whether to block its output, such that the total cost is least."""
    use_counts = Counter(value for step in steps for value in step.operands)
    # By whether the last output is blocked: the least cost so far, and its choices.
    best: dict[bool, tuple[float, tuple[bool, ...]]] = {False: (0, ())}
    for step, following in zip(steps, [*steps[1:], None], strict=True):
        is_private = following is not None and following.operands[0] == step.output
        is_private &= use_counts[step.output] == 1 and step.plan.problem.training
        best = {
            is_blocked: min(
                (cycles + _estimate_cycles(step, choice, is_blocked), (*choices, is_blocked))
                for choice, (cycles, choices) in best.items()
            )
            for is_blocked in ((False, True) if is_private else (False,))
        }
    return best[False][1]


def block_activations(steps: Sequence[Step]) -> Sequence[Step]:
    """Returns the steps of a training plan, with blocked problems where those are cheaper."""
    convs = [step.plan for step in steps if step.plan.problem.op_name == "conv"]
    if not (convs and all(plan.forward.name.startswith("cpu/") for plan in convs)):
        return steps
    block_size = cpu.get_vector_width()
    min_batch_size = _MIN_BLOCKS_PER_THREAD * torch.get_num_threads() * block_size
    if not steps[-1].plan.problem.training or convs[0].problem.batch_size < min_batch_size:
        return steps
    outputs = _select_blocked_outputs(steps)
    result = []
    for step, input_blocked, output_blocked in zip(steps, (False, *outputs), outputs, strict=False):
        if input_blocked or output_blocked:
            plain = step.plan.problem
            problem = BlockedProblem(
                **plain.get_base_fields(),
                plain=plain,
                block_size=block_size,
                input_blocked=input_blocked,
                output_blocked=output_blocked,
            )
            plan = get_plan(step.op, problem, step.output_mask, None)
            step = step._replace(op=_BlockedOp(step.op), plan=plan)
        result.append(step)
    return result
