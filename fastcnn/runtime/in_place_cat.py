"""Finds the inputs of a concatenation that their producers can write into its result."""

from collections import Counter
from collections.abc import Sequence

from ..problems import CatProblem
from .step import Step


def find_pixel_strides(steps: Sequence[Step], untiled_steps: Sequence[Step]) -> dict[int, int]:
    """Maps each such value to the channel count of the concatenation, which is its only user."""
    cats = [step for step in untiled_steps if step.plan.forward.name == "cpu/cat"]
    if not cats:
        return {}
    use_counts = Counter(value for step in steps for value in step.operands)
    producers = {step.output: step for step in untiled_steps if step.plan.forward.make_strided}
    pixel_strides = {}
    for cat in cats:
        problem = cat.plan.problem
        assert isinstance(problem, CatProblem)
        for value, spec in zip(cat.operands, problem.operands, strict=True):
            if value is None or value not in producers or use_counts[value] != 1:
                continue
            if problem.channels_last and producers[value].plan.problem.output == spec:
                pixel_strides[value] = sum(problem.channel_counts)
    return pixel_strides
