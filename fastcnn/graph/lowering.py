"""Turns nodes into problems, for inputs of known geometry."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from ..ops.norm import has_ambiguous_gradient, has_nchw_gradient
from ..problems import Problem, TensorSpec
from ..runtime.op import Op, Options
from .ir import Node, Value, has_unknown_strides, list_inputs
from .op_table import OPS, select_sizes


class Description(NamedTuple):
    op: Op
    problem: Problem
    options: Options
    operands: tuple[Value | None, ...]
    output_mask: tuple[bool, ...]


class LoweredNode(NamedTuple):
    node: Node
    spec: TensorSpec | None  # Of its result. None if no problem describes it or an earlier node.
    description: Description | None = None  # None for a view.


def _describe(
    node: Node, specs: Mapping[Value, TensorSpec], differentiable: set[Value]
) -> Description | None:
    _, op, parse_options = OPS[node.op]
    if op is None or parse_options is None:
        return None
    options = parse_options(**node.options)
    if options is None:
        return None
    operands = tuple(node.operands.get(name) for name in op.operand_names or node.operands)
    operand_specs = [None if value is None else specs[value] for value in operands]
    if node.op == "activation":  # Its kernel takes images.
        operand_specs = [spec and _as_images(spec) for spec in operand_specs]
    mask = tuple(value in differentiable for value in operands)
    if node.op == "batch_norm" and mask[0]:
        x = specs[node.operands["x"]]  # type: ignore[index]
        if has_nchw_gradient(x) or has_ambiguous_gradient(x):
            return None
    problem = op.describe(*op.cast_specs(operand_specs), *options, training=any(mask))
    if problem is None or not op.is_differentiable(mask):
        return None
    return Description(op, problem, options, operands, mask)


def _as_images(spec: TensorSpec) -> TensorSpec:
    if len(spec.shape) not in (2, 3) or not spec.is_dense(channels_last=False):
        return spec
    return spec.reshape((*spec.shape[:2], 1, math.prod(spec.shape[2:])))


def _get_output_spec(
    node: Node, source: TensorSpec, description: Description | None
) -> TensorSpec | None:
    if description is not None:
        keeps_rank = node.op != "activation" or len(source.shape) == 4
        return description.problem.output if keeps_rank else source.as_dense()
    if node.op == "to_layout" and node.options["axes"] is not None:
        return source.reshape(select_sizes(source.shape, node.options["axes"]))
    if node.op == "to_layout" and len(source.shape) == 4:
        return source.as_dense(node.options["channels_last"])
    if node.op == "flatten" and len(source.shape) == 2:
        return source if source.is_dense(channels_last=False) else None
    if node.op == "flatten" and len(source.shape) > 2 and source.numel:
        batch_size = source.shape[0]
        return source.reshape((batch_size, source.numel // batch_size))
    return None


def infer_spec(node: Node, specs: Mapping[Value, TensorSpec]) -> TensorSpec | None:
    """Returns the geometry of an unfused node's result under stock torch, if it is known."""
    source = specs[node.operands["x"]]  # type: ignore[index]
    if node.in_place:
        return source
    if node.op == "activation" and has_unknown_strides(node, source):
        return None
    return _get_output_spec(node, source, _describe(node, specs, set()))


def _decompose(node: Node) -> list[Node]:
    """The first part of a fused conv takes the layout that was assigned to the whole."""
    first, *others = node.parts
    inherited = {
        name: node.options[name] for name in node.options.keys() & {"output_channels_last"}
    }
    if node.op == "conv_bn_training":
        inherited["allow_inexact_zeros"] = True
    return [first._replace(options=first.options | inherited), *others]


def lower(nodes: Sequence[Node], inputs: Mapping[Value, torch.Tensor]) -> list[LoweredNode]:
    """A fused node that no kernel implements is replaced by its parts."""
    specs = {value: TensorSpec.from_tensor(tensor) for value, tensor in inputs.items()}
    is_grad_enabled = torch.is_grad_enabled()
    differentiable = {value for value in inputs if is_grad_enabled and inputs[value].requires_grad}
    lowered: list[LoweredNode] = []
    pending = list(reversed(nodes))
    while pending:
        node = pending.pop()
        description = None if node.in_place else _describe(node, specs, differentiable)
        if description is not None and not description.op.is_enabled():
            description = None
        if description is None and node.parts:
            pending += reversed(_decompose(node))
            continue
        spec = _get_output_spec(node, specs[node.operands["x"]], description)
        if spec is None:
            return [*lowered, *(LoweredNode(rest, None) for rest in (node, *reversed(pending)))]
        lowered.append(LoweredNode(node, spec, description))
        specs[node.output] = spec
        if not differentiable.isdisjoint(list_inputs(node)):
            differentiable.add(node.output)
    return lowered
