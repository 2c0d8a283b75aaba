"""Finds the tensor in a module's result, and detects a final softmax or sigmoid."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..runtime.execution_plan import ExecutionPlan

_BOUNDED_NODE_NAMES = ("Sigmoid", "Hardsigmoid", "Softmax")
_BOUNDED_ACTIVATIONS = ("sigmoid", "hardsigmoid")


def extract_tensor(result: Any) -> Tensor:
    """Hugging Face's models return `logits`, and torchvision's segmentation models "out"."""
    output = result if isinstance(result, Tensor) else getattr(result, "logits", None)
    if output is None and isinstance(result, Mapping):
        output = result.get("logits", result.get("out"))
    if not isinstance(output, Tensor):
        raise TypeError(
            'the module must return a tensor, an object with `logits` or a dict with "out", '
            f"not {type(result)}"
        )
    return output


def is_softmax_output(output: Tensor, autocast_dtype: torch.dtype | None) -> bool:
    """Log-probabilities are valid logits, so they give False."""
    output = output.detach()
    error = (output.sum(1, dtype=torch.float64) - 1).abs().max()
    epsilon = max(
        torch.finfo(dtype).eps for dtype in (output.dtype, autocast_dtype or output.dtype)
    )
    return bool(output.min() >= 0 and error < max(1e-5, 2 * epsilon))


def is_sigmoid_output(output: Tensor, compiled_result: bool) -> bool:
    """Whether every path of `output`'s autograd graph passes through a sigmoid.

    The values cannot show it, since a new net's logits may also lie within [0, 1].
    `compiled_result` is the answer for a graph that `torch.compile` hides.
    """
    if output.grad_fn is None or output.min() < 0 or output.max() > 1:
        return False
    pending, visited = [output.grad_fn], set()
    while pending:
        node = pending.pop()
        if node in visited or node.name().startswith(_BOUNDED_NODE_NAMES):
            continue
        if node.name().startswith("CompiledFunction"):
            return compiled_result
        visited.add(node)
        parents = [parent for parent, _ in node.next_functions]
        if not any(parents):
            return False
        if isinstance(plan := getattr(node, "plan", None), ExecutionPlan):
            parents = list(itertools.compress(parents, _find_unbounded_inputs(plan)))
        pending += filter(None, parents)
    return True


def _find_unbounded_inputs(plan: ExecutionPlan) -> list[bool]:
    """For each input tensor of a fused plan, whether it reaches the output without a sigmoid."""
    values: set[int | None] = {plan.steps[-1].output}
    for step in reversed(plan.steps):
        problem = getattr(step.plan.problem, "norm", step.plan.problem)  # After a fused conv.
        activation = getattr(problem, "activation", None)
        if step.output in values and activation not in _BOUNDED_ACTIVATIONS:
            values.update(step.operands)
    return [value in values for value, spec in enumerate(plan.input_specs) if spec is not None]
