"""The one autograd function, which runs an execution plan.

A second derivative needs the history of the saved activations, which are hidden inside the plan.
So the function has a second output, the *handle*: a zero-stride tensor with an element for each of
theirs. `_HiddenActivations` routes their gradients to it, and the plan adds those to its own.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.compiler import is_dynamo_compiling

from .. import torch_private
from ..executor import get_portable_signature, get_signature
from ..executor.builder import make_view
from ..problems import Tensors
from .backward import SavedItem, propagate_gradients
from .execution_plan import ExecutionPlan
from .gradients import run_differentiable_backward
from .partial_backward import get_input_mask, unpack_required_tensors
from .replay.captured_plan import CapturedPlan
from .step import Step


class ExecutionPlanFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: ExecutionPlan, *inputs: Tensor | None) -> Any:
        output, handle, *saved = plan.run_forward(list(inputs))
        ctx.plan = plan
        try:  # A single step is never skipped: see `partial_backward`.
            ctx.versions = len(plan.steps) > 1 and list(map(torch_private.get_version, saved))
        except RuntimeError:  # An inference tensor, for which autograd raises a clearer error.
            ctx.versions = False
        ctx.set_materialize_grads(False)
        if handle is None:
            ctx.save_for_backward(*saved)
            return (output,)
        ctx.save_for_backward(*saved, handle)
        return output, handle

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, handle_grad: Tensor | None = None) -> Tensors:
        plan = full_plan = ctx.plan
        if is_dynamo_compiling() or not isinstance(ctx, BackwardCFunction):
            # Compiled autograd passes a substitute for `ctx`, and cannot trace native kernels.
            tensors = [grad, handle_grad, *ctx.saved_tensors]
            return torch.compiler.disable(_run_backward)(plan, tensors, None)
        if plan.is_large and not torch_private.is_full_backward():
            plan = plan.restrict_gradients(get_input_mask(ctx, plan))
        try:
            tensors = [grad, handle_grad, *ctx.saved_tensors]
        except RuntimeError:
            if torch.is_grad_enabled() or torch_private.is_full_backward():
                raise
            tensors = []
        if not tensors:
            plan = full_plan.restrict_gradients(get_input_mask(ctx, plan))
            tensors = [grad, handle_grad, *unpack_required_tensors(ctx, plan)]
        return _run_backward(plan, tensors, None if torch_private.is_graph_retained() else ctx)


def _run_backward(plan: ExecutionPlan, tensors: list[Any], finished_ctx: Any) -> Tensors:
    """`tensors` are the gradients of the output and of the handle, then the saved tensors.

    `finished_ctx` is the context that holds those, if no later pass may read them.
    """
    handle = tensors.pop() if plan.hidden_items else None
    if not (torch.is_grad_enabled() or torch_private.is_intercepted()):
        signature = get_signature(tensors) or get_portable_signature(tensors)
        if signature is not None:
            if finished_ctx is not None:
                # The program then holds the only references, and frees each after its last use.
                torch_private.clear_saved_tensors(finished_ctx)
            return None, *plan.run_backward(signature, tensors, finished_ctx is not None)
    if isinstance(plan, CapturedPlan):  # Its next replay overwrites what it has saved.
        tensors = plan.copy_static_tensors(tensors)
    grad, handle_grad, *saved = tensors
    return None, *_run_differentiable_backward(plan, grad, handle_grad, saved, handle)


_apply = torch_private.get_native_apply(ExecutionPlanFunction)


def run_plan(plan: ExecutionPlan, inputs: list[Any]) -> Tensor:
    output: Tensor = (_apply(plan, *inputs) if plan.is_training else plan.run_forward(inputs))[0]
    return output


class _HiddenActivations(torch.autograd.Function):
    """Returns copies of the activations, whose gradients it concatenates for the handle."""

    generate_vmap_rule = True

    @staticmethod
    def forward(handle: Tensor, *activations: Tensor) -> tuple[Tensor, ...]:
        # The plan's last backward pass may overwrite what it saved.
        return tuple(activation.clone() for activation in activations)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Any) -> None:
        ctx.dtype = inputs[0].dtype

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensors:
        flattened = [grad.reshape(-1).to(ctx.dtype) for grad in grads]
        return torch.cat(flattened), *[None] * len(grads)


def _unpack_saved(
    plan: ExecutionPlan, saved: list[Tensor], handle: Tensor | None
) -> dict[SavedItem | None, Any]:
    """Returns each saved item as a tensor with its history."""
    tensors: dict[SavedItem | None, Any] = {None: None}
    for item in (item for items in plan.saved_items for item in items if item):
        root, root_spec = saved[item.tensor_index], plan.saved_specs[item.tensor_index]
        if (root_spec.numel, root_spec.dtype) == (item.spec.numel, item.spec.dtype):
            tensors[item] = root if root.shape == item.spec.shape else root.reshape(item.spec.shape)
        else:
            tensors[item] = make_view(item.spec, item.offset, root)
    if handle is not None and torch.is_grad_enabled():
        hidden = (tensors[item].detach() for item in plan.hidden_items)
        tensors.update(
            zip(plan.hidden_items, _HiddenActivations.apply(handle, *hidden), strict=True)
        )
    return tensors


def _run_differentiable_backward(
    plan: ExecutionPlan,
    grad: Tensor | None,
    handle_grad: Tensor | None,
    saved: list[Tensor],
    handle: Tensor | None,
) -> list[Tensor | None]:
    tensors = _unpack_saved(plan, saved, handle)
    initial: list[tuple[int | None, Any]] = [(plan.steps[-1].output, grad)]
    if handle_grad is not None:
        pieces = handle_grad.split([item.spec.numel for item in plan.hidden_items])
        initial += zip((item.hidden_value for item in plan.hidden_items), pieces, strict=True)

    def run_step(step: Step, grad: Tensor, items: tuple[SavedItem | None, ...]) -> Tensors:
        problem, arguments = step.plan.problem, [tensors[item] for item in items]
        return run_differentiable_backward(step.op, problem, step.output_mask, grad, arguments)

    def accumulate(gradients: dict[int, Tensor], value: int, gradient: Tensor) -> None:
        spec = plan.value_specs[value]
        assert spec is not None
        if gradient.shape != spec.shape:
            gradient = gradient.reshape(spec.shape)
        gradient = gradient.to(spec.dtype)
        gradients[value] = gradients[value] + gradient if value in gradients else gradient

    return propagate_gradients(plan, initial, run_step, accumulate)
