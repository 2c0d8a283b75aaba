"""Defers a training-mode batch norm and its activation to the one CPU conv that reads its output.

That output is then neither written nor saved, and the norm's backward passes run inside those of
the two convs, on data in cache.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from ..backends import cpu
from ..backends.cpu import conv
from ..problems import ConvBnTrainingProblem, DeferredNormProblem, NormProblem, TensorSpec
from .op import Op
from .plan_cache import get_plan
from .step import Step

# A smaller output stays in cache between separate passes, which are then as fast.
_MIN_BYTES = 3 << 20


class _DeferredNormOp(Op):
    """Adapts `ConvBnTraining` to a `DeferredNormProblem`."""

    def __init__(self, op: Op) -> None:
        self.op = op
        self.is_differentiable = op.is_differentiable  # type: ignore[method-assign]

    def get_gradient_specs(self, problem: Any, grad: TensorSpec) -> tuple[TensorSpec | None, ...]:
        dx, *others = self.op.get_gradient_specs(problem.plain, grad)
        return problem.operands[0] if problem.input_norm else dx, *others

    def get_passthrough_index(self, problem: Any) -> int | None:
        return self.op.get_passthrough_index(problem.plain)


def _get_supported_problem(step: Step) -> ConvBnTrainingProblem | None:
    problem = step.plan.problem
    if not (isinstance(problem, ConvBnTrainingProblem) and step.plan.forward.name[:4] == "cpu/"):
        return None
    return problem if conv.supports_deferred_norms(problem.conv, step.output_mask) else None


def _is_deferrable(norm: NormProblem, consumer_input: TensorSpec) -> bool:
    return (
        not norm.has_residual
        and norm.channels_last
        and norm.channels >= cpu.get_vector_width()
        and norm.output == consumer_input
        and norm.output.nbytes >= _MIN_BYTES
    )


def defer_norms(steps: Sequence[Step]) -> Sequence[Step]:
    """Returns the steps, with deferred problems on both sides of each norm that allows it."""
    problems = {step.output: each for step in steps if (each := _get_supported_problem(step))}
    use_counts = Counter(value for step in steps for value in step.operands)
    norms: dict[int | None, NormProblem] = {}
    for step in steps:
        value = step.operands[0]
        if value is None or not (value in problems and step.output in problems):
            continue
        norm = problems[value].norm
        if use_counts[value] == 1 and _is_deferrable(norm, problems[step.output].conv.input):
            norms[value] = norm

    def rewrite_step(step: Step) -> Step:
        plain = problems[step.output]
        problem = DeferredNormProblem(
            **plain.get_base_fields(),
            plain=plain,
            input_norm=norms.get(step.operands[0]),
            output_deferred=step.output in norms,
        )
        plan = get_plan(step.op, problem, step.output_mask, None)
        return step._replace(op=_DeferredNormOp(step.op), plan=plan)

    return [
        rewrite_step(step) if step.output in norms or step.operands[0] in norms else step
        for step in steps
    ]
