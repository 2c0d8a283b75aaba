"""Registers an op with `torch.library`, as `fastcnn::NAME` and `fastcnn::NAME_backward`."""

import dataclasses
import functools
import typing
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .. import dispatch, torch_private
from ..problems import Pair, Problem, Tensors, TensorSpec
from .dispatcher import get_specs
from .gradients import match_stock_strides, run_differentiable_backward
from .guards import is_transform_active
from .history import make_snapshot, retain_history
from .op import Op, Options
from .plan_cache import get_plan

_library = torch.library.Library("fastcnn", "DEF")
_SCHEMA_TYPES: dict[object, str] = {
    str: "str",
    torch.device: "Device",
    torch.dtype: "ScalarType",
    bool: "bool",
    float: "float",
    int: "SymInt",
    int | None: "int?",
    Pair: "SymInt[]",
    tuple[int, ...]: "SymInt[]",
}
# Exported programs refer to a backward operator's arguments by name. These are the arguments whose
# names differ from the problem's fields.
_SCHEMA_NAMES = {
    "allow_inexact_zeros": "rough",
    "batch_size": "batch",
    "has_running_stats": "has_running",
    "in_channels": "channels",
    "input_channels_last": "input_last",
    "input_size": "image",
    "is_mixed_precision": "mixed",
    "kernel_size": "kernel",
    "negative_slope": "slope",
    "out_channels": "filters",
    "output_channels_last": "output_last",
    "weight_channels_last": "weight_last",
}


def _get_schema_type(annotation: object) -> str:
    return "str" if typing.get_origin(annotation) is typing.Literal else _SCHEMA_TYPES[annotation]


def _freeze_lists(values: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(tuple(value) if isinstance(value, list) else value for value in values)


def _convert_all(specs: Sequence[TensorSpec | None], tensors: Tensors) -> list[Tensor | None]:
    pairs = zip(specs, tensors, strict=True)
    return [t if spec is None or t is None else spec.to_layout(t) for spec, t in pairs]


class _RegisteredOp:
    """The backward operator takes the problem's fields, as it may get no input that shows them."""

    def __init__(self, op: Op) -> None:
        self.op = op
        self.tensor_count = len(op.operand_names)
        self.fields = dataclasses.fields(op.problem_type)

    def get_operator(self, suffix: str = "") -> Any:
        return getattr(torch.ops.fastcnn, self.op.name + suffix).default

    def format_field_schema(self) -> str:
        return ", ".join(
            f"{_get_schema_type(field.type)} {_SCHEMA_NAMES.get(field.name, field.name)}"
            for field in self.fields
        )

    def parse_arguments(self, arguments: tuple[Any, ...]) -> tuple[Problem, Tensors, Options]:
        *others, training = arguments
        tensors = arguments[: self.tensor_count]
        options = _freeze_lists(tuple(others[self.tensor_count :]))
        problem = self.op.describe(*get_specs(tensors), *options, training=training)
        if problem is None or problem.mutated_indices:
            raise RuntimeError(
                f"fastcnn::{self.op.name} cannot take {get_specs(tensors)} with {options}"
            )
        return problem, tensors, options

    def build_problem(self, values: tuple[Any, ...]) -> Problem:
        names = (field.name for field in self.fields)
        return self.op.problem_type(**dict(zip(names, _freeze_lists(values), strict=True)))

    def forward(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        if torch_private.is_forward_ad_active():  # torch.library would give tangents of zero.
            raise NotImplementedError(
                f"fastcnn::{self.op.name} has no forward-mode derivative in an exported or traced "
                "program: differentiate the model itself"
            )
        problem, tensors, _ = self.parse_arguments(arguments)
        plan = get_plan(self.op, problem, (), None)
        plan.record_calls(1)
        output, saved = plan.forward.run(*_convert_all(problem.operands, tensors))
        return output, output.new_empty(0) if saved is None else saved

    def fake_forward(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        problem = self.parse_arguments(arguments)[0]
        return problem.output.empty(), (problem.saved or problem.make_spec(0)).empty()

    def backward(
        self, grad: Tensor, saved: Tensors, output_mask: list[bool], *values: Any
    ) -> list[Tensor]:
        problem = self.build_problem(values)
        sources = *problem.operands, *problem.results
        arguments = self.op.list_saved(problem, output_mask)[: problem.saved_tensor_count]
        specs = [argument and sources[argument.source_index] for argument in arguments]
        for spec, tensor in zip((problem.output, *specs), (grad, *saved), strict=True):
            actual = None if tensor is None else (tuple(tensor.shape), tensor.dtype, tensor.device)
            if actual != (spec and (spec.shape, spec.dtype, spec.device)):
                raise RuntimeError(
                    f"fastcnn::{self.op.name}_backward expected {spec}, got {actual}"
                )
        plan = get_plan(self.op, problem, (), None)
        kernel, grad_spec, _ = plan.select_backward(
            tuple(output_mask), False, TensorSpec.from_tensor(grad)
        )
        gradients = kernel.run(*_convert_all((grad_spec, *specs), (grad, *saved)))
        # An operator's results may share no storage with its inputs or with each other.
        addresses = {t.untyped_storage().data_ptr() for t in (grad, *saved) if t is not None}
        results = []
        for gradient in gradients:
            if gradient is not None:
                address = gradient.untyped_storage().data_ptr()
                results.append(gradient.clone() if address in addresses else gradient)
                addresses.add(address)
        return results

    def fake_backward(
        self, grad: Tensor, saved: Tensors, output_mask: list[bool], *values: Any
    ) -> list[Tensor]:
        specs = self.build_problem(values).select_gradient_specs(output_mask)
        return [spec.empty() for spec in specs if spec]

    def setup_context(
        self, ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]
    ) -> None:
        problem, operands, ctx.options = self.parse_arguments(inputs)
        ctx.problem, ctx.backend = problem, dispatch.get_forced_backend()
        ctx.mark_non_differentiable(output[1])
        if not problem.training:
            ctx.save_for_backward(*operands)
            return
        sources: Any = (*operands, *output)
        saved: list[Tensor | None] = []
        ctx.histories = {}  # By index in `saved`. Their values may be overwritten.
        for argument in self.op.list_saved(problem, ctx.needs_input_grad):
            tensor: Any = argument and sources[argument.source_index]
            if argument is None:
                pass
            elif argument.history_index is not None:
                ctx.histories[len(saved)] = retain_history(sources[argument.history_index])
                tensor = None
            elif argument.kind == "snapshot":
                tensor = make_snapshot(tensor)
            elif argument.kind == "unread" and not is_compiling():
                tensor = tensor.data  # It has a version counter of its own.
            saved.append(tensor)
        ctx.save_for_backward(*saved)

    def recompute_gradients(self, ctx: Any, output_mask: tuple[bool, ...], grad: Tensor) -> Tensors:
        """For a graph that was traced without gradients, whose forward pass saved no mask."""
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            # Views keep the gradients apart if one tensor is passed twice.
            tensors = [None if t is None else t.view_as(t) for t in ctx.saved_tensors]
            output = self.get_operator()(*tensors, *ctx.options, True)[0]
        required: Any = [
            t for t, is_required in zip(tensors, output_mask, strict=True) if is_required
        ]
        gradients = iter(torch.autograd.grad(output, required, grad, create_graph=create_graph))
        return tuple(next(gradients) if is_required else None for is_required in output_mask)

    def compute_gradients(self, ctx: Any, grad: Tensor, _saved_grad: Tensor | None) -> Tensors:
        problem, output_mask = ctx.problem, ctx.needs_input_grad[: self.tensor_count]
        if not problem.training:
            gradients = self.recompute_gradients(ctx, output_mask, grad)
        elif (
            torch.is_grad_enabled()
            or is_transform_active()
            or not torch_private.is_materialized(grad)
        ):
            saved = [ctx.histories.get(index, t) for index, t in enumerate(ctx.saved_tensors)]
            gradients = run_differentiable_backward(self.op, problem, output_mask, grad, saved)
        else:
            saved = list(ctx.saved_tensors[: problem.saved_tensor_count])
            values = (getattr(problem, field.name) for field in self.fields)
            with dispatch.use_backend(ctx.backend):
                results = iter(self.get_operator("_backward")(grad, saved, output_mask, *values))
            gradients = tuple(next(results) if is_required else None for is_required in output_mask)
            gradients = match_stock_strides(self.op, problem, grad, gradients)
        return gradients + (None,) * (len(ctx.needs_input_grad) - len(gradients))

    def run_autocast(self, device_type: str, *arguments: Any) -> Any:
        tensors = self.op.cast(arguments[: self.tensor_count])
        with torch.autocast(device_type, enabled=False):
            return self.get_operator()(*tensors, *arguments[self.tensor_count :])


def register_op[SomeOp: Op](op: SomeOp) -> SomeOp:
    registered, name, backward = _RegisteredOp(op), op.name, f"{op.name}_backward"
    tags = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
    arguments = f"{op.tensor_schema}, {op.option_schema}, bool training"
    _library.define(f"{name}({arguments}) -> (Tensor, Tensor)", tags=tags)
    arguments = f"Tensor grad, Tensor?[] kept, bool[] needs, {registered.format_field_schema()}"
    _library.define(f"{backward}({arguments}) -> Tensor[]", tags=tags)

    _library.impl(name, registered.forward, "CompositeExplicitAutograd")
    _library.impl(backward, registered.backward, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fastcnn::{name}", registered.fake_forward, lib=_library)
    torch.library.register_fake(f"fastcnn::{backward}", registered.fake_backward, lib=_library)
    torch.library.register_autograd(
        f"fastcnn::{name}",
        registered.compute_gradients,
        setup_context=registered.setup_context,
        lib=_library,
    )
    if op.autocast:
        for device_type in ("cpu", "cuda"):
            implementation = functools.partial(registered.run_autocast, device_type)
            _library.impl(name, implementation, f"Autocast{device_type.upper()}")
    return op
