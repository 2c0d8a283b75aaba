"""Softmax cross-entropy."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from ..backends.torch import loss as torch_loss
from ..problems import LossProblem, Tensors, TensorSpec
from ..runtime.dispatcher import check_fallback, dispatch_op, is_launch_bound
from ..runtime.guards import is_eager_mode, is_plain_tensor, is_transform_active, requires_gradient
from ..runtime.history import attach_history
from ..runtime.layout import is_channels_last, with_gradient_layout
from ..runtime.library import register_op
from ..runtime.op import Op, Options, SavedArgument
from .arguments import are_compatible


class Loss(Op):
    name = "loss"
    operand_names = "x", "target", "weight"
    tensor_schema = "Tensor logits, Tensor target, Tensor? weight"
    option_schema = "int ignore_index, str reduction, float smoothing"
    problem_type = LossProblem
    autocast = "float32"

    def parse_options(self, ignore_index: Any, reduction: Any, smoothing: Any) -> Options | None:
        if type(ignore_index) is not int or type(reduction) is not str:
            return None
        is_number = type(smoothing) in (float, int)
        return (ignore_index, reduction, float(smoothing)) if is_number else None

    def describe(
        self,
        logits: TensorSpec,
        target: TensorSpec | None,
        weight: TensorSpec | None,
        ignore_index: int,
        reduction: Any,
        smoothing: float,
        *,
        training: bool,
    ) -> LossProblem | None:
        if target is None or len(logits.shape) not in (2, 3) or not are_compatible(logits, weight):
            return None
        if reduction not in ("none", "mean", "sum") or not 0 <= smoothing <= 1:
            return None
        batch_size, classes = logits.shape[:2]
        soft_target = target.dtype == logits.dtype
        problem = LossProblem(
            device=logits.device,
            dtype=logits.dtype,
            batch_size=batch_size,
            training=training,
            classes=classes,
            positions=logits.shape[2] if len(logits.shape) == 3 else 1,
            soft_target=soft_target,
            has_weight=weight is not None,
            ignore_index=ignore_index,
            smoothing=smoothing,
            reduction=reduction,
        )
        expected = problem.target
        is_valid = (
            logits.shape == problem.input.shape
            and target.shape == expected.shape
            and target.dtype == expected.dtype
            and target.device == expected.device
            and (weight is None or weight.shape == (classes,))
            and (-(2**63) <= ignore_index < (0 if soft_target else 2**63))
        )
        return problem if is_valid else None

    def estimate_saved_ns(self, x: TensorSpec, *others: Any) -> float:
        return x.numel * (0.9 + 72 / max(x.shape[1], 1)) if len(x.shape) > 1 else 0

    def run_fallback(
        self, logits: Tensor, target: Tensor, weight: Tensor | None, *options: Any
    ) -> Tensor:
        ignore_index, reduction, smoothing = options
        return F.cross_entropy(
            logits,
            target,
            weight,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=smoothing,
        )

    def is_differentiable(self, output_mask: tuple[bool, ...]) -> bool:
        _, needs_dtarget, needs_dweight = output_mask
        return not (needs_dtarget or needs_dweight)

    def list_saved(self, problem: Any, output_mask: Sequence[bool]) -> list[SavedArgument | None]:
        (grad_logits,) = super().list_saved(problem, output_mask)
        assert grad_logits is not None
        # A second derivative recovers the logits, so as in torch the caller may overwrite them.
        index_of = self.operand_names.index
        logits = grad_logits._replace(history_index=index_of("x"))
        weight = SavedArgument(index_of("weight")) if problem.has_weight else None
        return [grad_logits, logits, SavedArgument(index_of("target")), weight]

    def compute_gradients(
        self, problem: Any, output_mask: tuple[bool, ...], grad: Tensor, *saved: Any
    ) -> Tensors:
        grad_logits, logits, target, weight = saved
        if torch.is_grad_enabled():
            scaled_target = torch_loss.scale_target(problem, target, weight)
            log_softmax = torch_loss.recover_log_softmax(grad_logits, scaled_target)
            log_softmax = attach_history(log_softmax, logits)
            grad_logits = torch_loss.compute_grad_logits(log_softmax, scaled_target)
        return torch_loss.compute_gradients(problem, output_mask, grad, grad_logits)


LOSS = register_op(Loss())


def _compute_reshaped(
    logits: Tensor, target: Tensor, weight: Tensor | None, options: Any
) -> Tensor | None:
    """Computes the loss of non-2-D logits by reshaping. Returns None if the shapes mismatch."""
    is_soft_target = target.shape == logits.shape and target.is_floating_point()
    shape = () if logits.dim() == 1 else (logits.shape[0], *logits.shape[2:])
    if not (is_soft_target or target.shape == shape):
        return None
    if logits.dim() == 1:
        rows, labels = logits.unsqueeze(0), target.unsqueeze(0)
    elif is_channels_last(logits) or logits.numel() == logits.shape[0] * logits.shape[1]:
        if (
            logits.dim() == 4
            and requires_gradient([logits])
            and not (is_compiling() or is_transform_active())
        ):
            logits = with_gradient_layout(logits, channels_last=False)  # As torch's log_softmax.
        rows = logits.movedim(1, -1).flatten(0, -2)
        labels = target.movedim(1, -1).flatten(0, -2) if is_soft_target else target.flatten()
    else:
        rows, labels = logits.flatten(2), target.flatten(2 if is_soft_target else 1)
    loss = dispatch_op(LOSS, (rows, labels, weight), options)
    return loss.view(shape) if loss.dim() else loss


def cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    smoothing: float,
) -> Tensor:
    options = LOSS.parse_options(ignore_index, reduction, smoothing)
    if (
        options is None
        or (isinstance(target, Tensor) and target.requires_grad)
        or (isinstance(weight, Tensor) and weight.requires_grad)
    ):
        result = LOSS.run_fallback(x, target, weight, ignore_index, reduction, smoothing)
        return check_fallback(result, "a cross-entropy with these arguments")
    if (
        isinstance(x, Tensor)
        and x.dim() not in (0, 2)
        and is_plain_tensor(x)
        and is_plain_tensor(target)
        and x.numel()
        and target.dtype != torch.uint8
    ):
        if is_eager_mode() and is_launch_bound(LOSS, TensorSpec.from_tensor(x)):
            return LOSS.run_fallback(x, target, weight, *options)
        if (loss := _compute_reshaped(x, target, weight, options)) is not None:
            return loss
    return dispatch_op(LOSS, (x, target, weight), options)
