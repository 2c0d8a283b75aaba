"""Synthetic inputs for validating and timing kernels."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from .. import backends
from ..problems import BackwardConfig, LossProblem, Problem, Tensors, TensorSpec

_MAX_ELEMENTS = 2**26  # Far past any cache, so a larger batch would rank kernels no differently.
# By op, the indices of the operands that must be positive: weights, probabilities and variances.
_POSITIVE_OPERANDS = {"loss": (1, 2), "norm": (5,), "conv_bn_inference": (4,)}


def limit_batch_size(problem: Problem) -> Problem:
    """The problem, with a smaller batch if its tensors exceed _MAX_ELEMENTS."""
    largest = max(spec.numel for spec in (problem.output, problem.operands[0]) if spec is not None)
    batch = max(1, min(problem.batch_size, problem.batch_size * _MAX_ELEMENTS // largest))
    return dataclasses.replace(problem, batch_size=batch)


def resize_request(
    config: BackwardConfig | None, original: Problem, resized: Problem
) -> BackwardConfig | None:
    """The same request for `resized`, which differs from `original` in its sizes."""
    if config is None:
        return None
    if config.grad == original.output:
        return config._replace(grad=resized.output)
    channels_last = config.grad.strides[1] < config.grad.strides[3]
    return config._replace(
        grad=resized.make_spec(*resized.output.shape, channels_last=channels_last)
    )


def _convert_floats(tensors: Tensors, dtype: torch.dtype) -> Tensors:
    return tuple(t.to(dtype) if t is not None and t.is_floating_point() else t for t in tensors)


class SampleInputs:
    """One problem's operands as small integers, on which sums are exact in every precision."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self._generator = torch.Generator(problem.device).manual_seed(0)
        positive = _POSITIVE_OPERANDS.get(problem.op_name, ())
        self.operands = tuple(
            self.draw_tensor(spec, 1 if index in positive else -1)
            for index, spec in enumerate(problem.operands)
        )

    def draw_tensor(self, spec: TensorSpec | None, minimum: int = -1) -> Tensor | None:
        if spec is None:
            return None
        if isinstance(self.problem, LossProblem) and spec.dtype == torch.int64:
            return spec.empty().random_(0, self.problem.classes, generator=self._generator)
        return spec.empty().random_(minimum, minimum + 3, generator=self._generator)

    def run_reference(self, config: BackwardConfig | None, arguments: Tensors) -> Tensors:
        """The pass in torch's operators, in float64."""
        precise = dataclasses.replace(self.problem, dtype=torch.float64)
        (kernel,) = backends.list_kernels("torch", precise, config)
        return kernel.run(*_convert_floats(arguments, torch.float64))

    def make_arguments(
        self, config: BackwardConfig | None, forward: Callable[..., Tensors] | None = None
    ) -> Tensors:
        """A kernel's arguments. `forward` (default: float64 reference) makes the saved tensors."""
        if config is None:
            return self.operands
        problem, operands = self.problem, self.operands
        output, saved = forward(*operands) if forward else self.run_reference(None, operands)
        assert output is not None
        if saved is not None and problem.saved is not None:
            saved = saved.to(problem.saved.dtype)
        saved_tensors = problem.select_saved_tensors(operands, output.to(problem.dtype), saved)
        # A scalar gradient of zero would make every result zero.
        return self.draw_tensor(config.grad, -1 if config.grad.numel > 1 else 1), *saved_tensors

    def make_step(
        self, call: Callable[..., Tensor], output_mask: tuple[bool, ...]
    ) -> Callable[[], object]:
        """A forward and backward pass through a differentiable form of the op."""
        operands = [
            None if t is None else t.detach().requires_grad_(needed)
            for t, needed in zip(self.operands, output_mask, strict=True)
        ]
        leaves = [t for t in operands if t is not None and t.requires_grad]
        if not leaves:
            return lambda: call(*operands)
        grad = self.problem.output.empty().fill_(1)
        return lambda: torch.autograd.grad(call(*operands), leaves, grad)
