"""Concatenation along the channels, as a step of an execution plan. Alone, it is torch's."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..dispatch import get_forced_backend
from ..problems import CatProblem, TensorSpec
from ..runtime.op import Op, Options
from .arguments import are_compatible


class Cat(Op):
    name = "cat"
    operand_names = ()  # Any number.
    problem_type = CatProblem

    def parse_options(self) -> Options:
        return ()

    def describe(self, *inputs: TensorSpec, training: bool) -> CatProblem | None:
        first = inputs[0]
        if len(first.shape) != 4 or not are_compatible(*inputs):
            return None
        batch_size, _, height, width = first.shape
        if any((x.shape[0], *x.shape[2:]) != (batch_size, height, width) for x in inputs):
            return None
        return CatProblem(
            device=first.device,
            dtype=first.dtype,
            batch_size=batch_size,
            training=training,
            channel_counts=tuple(x.shape[1] for x in inputs),
            input_size=(height, width),
            channels_last=all(x.is_channels_last for x in inputs),
        )

    def is_enabled(self) -> bool:
        return get_forced_backend() in (None, "cpu", "torch")

    def estimate_saved_ns(self, x: TensorSpec, *others: Any) -> float:
        return 0

    def bind_view_gradients(self, problem: Any) -> Callable[[Tensor], Sequence[Tensor]]:
        return functools.partial(Tensor.split_with_sizes, split_sizes=problem.channel_counts, dim=1)

    def get_gradient_specs(self, problem: Any, grad: TensorSpec) -> tuple[TensorSpec | None, ...]:
        return tuple(grad._replace(shape=spec.shape) for spec in problem.operands)

    def run_fallback(self, *inputs: Tensor) -> Tensor:
        return torch.cat(inputs, 1)


CAT = Cat()
