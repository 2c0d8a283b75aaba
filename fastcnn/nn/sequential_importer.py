"""Runs a list of layers, importing each consecutive sequence of known layers as a graph.

The cache key is the layers' attributes and tensor metadata, not their identity. So it references no
module or tensor, and needs no invalidation for mutations, hooks, copies, replicas or threads.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from .. import torch_private
from ..dispatch import cached_runners
from ..executor import get_portable_signature, get_signature
from ..graph.compiled_graph import interpret, specialize
from ..graph.expression import append_expression
from ..graph.fusion import fuse
from ..graph.ir import AFFINE_OPS, Graph, Node, Origin, list_free_values
from ..graph.layout import assign_layouts
from ..graph.lowering import infer_spec
from ..graph.one_dimensional import wrap_in_views
from ..problems import TensorSpec
from ..runtime.guards import current_observer, get_mode
from ..runtime.plan_cache import Runner
from ..torch_private import (
    BUFFERS,
    CALL_OVERRIDE,
    CHILDREN,
    HOOK_TABLES,
    PARAMETERS,
    PLAIN_OVERRIDES,
)
from .layer_types import LAYER_TYPES
from .monkey_patches import find_patched_function

# A graph may end early, and its successor then reads the other layers again. This bounds that cost.
MAX_LAYER_COUNT = 96


class _CacheEntry(NamedTuple):
    layer_count: int  # The number of leading layers that `runner` covers.
    input_indices: list[int]  # Into the list of tensors from `_pop_layers`.
    runner: Runner | None  # None if those layers do nothing.


def run_layers(layers: Iterable[nn.Module], x: Any) -> Any:
    is_plain_container = type(layers).__iter__ is nn.Sequential.__iter__  # It costs a Python call.
    pending = list(getattr(layers, CHILDREN).values() if is_plain_container else iter(layers))
    pending.reverse()
    # After a graph break in this loop, Dynamo skips this frame and compiles each call from it.
    is_traced = is_compiling() or bool(torch_private.get_frame_callback())
    is_patched = not is_traced and find_patched_function()
    while pending:
        layer_count = 0
        is_known = id(type(pending[-1])) in LAYER_TYPES
        if is_known and not (is_patched or torch_private.are_module_calls_observed()):
            x, layer_count = _run_known_layers(pending, x, is_traced)
        if pending and not layer_count:
            x = pending.pop()(x)
    return x


def _run_known_layers(pending: list[Any], x: Any, is_traced: bool) -> tuple[Any, int]:
    """Pops and runs the layers of one graph. Returns its result and their count, possibly 0."""
    mode = None if is_traced else get_mode(x)
    if not (mode or _may_import_traced(x)):
        return x, 0
    layers, attributes, tensors = _pop_layers(pending, x, is_traced)
    if not layers:
        return x, 0
    fields = attributes, tensors
    signature = mode and (get_signature(fields) or get_portable_signature(fields))
    entry: Any = signature and cached_runners.get((mode, signature))
    if entry is None:
        entry = _compile_layers(layers, attributes, tensors, signature and (mode, signature))
    layer_count, input_indices, runner = entry
    pending += reversed(layers[layer_count:])
    return x if runner is None else runner([tensors[index] for index in input_indices]), layer_count


def _may_import_traced(x: Any) -> bool:
    """Whether a tracer or a dispatch mode is active that needs to see ops, but no modules."""
    if is_compiling():
        return isinstance(x, Tensor) and not torch_private.is_capturing_for_fastcnn()
    return (
        type(x) in (Tensor, nn.Parameter)
        and not torch_private.is_jit_tracing()
        and not torch_private.is_functorch_active()
    )


def _pop_layers(
    pending: list[Any], x: Tensor, is_traced: bool
) -> tuple[list[nn.Module], list[Any], list[Any]]:
    """Pops layers up to the first that must be called, and expands containers.

    Returns the layers, a flat list of their class ids and attributes, and `x` plus their tensors.
    This runs on every call, so it makes no Python call itself.
    """
    layers: list[nn.Module] = []
    attributes, tensors = [], [x]
    while pending and len(layers) < MAX_LAYER_COUNT:
        layer = pending[-1]
        layer_class = type(layer)
        class_id = id(layer_class)
        layer_type = LAYER_TYPES.get(class_id)
        if layer_type is None:
            break
        convert, attribute_names, parameter_names, buffer_names, forward, conv_forward, _ = (
            layer_type
        )
        if layer_class.forward is not forward or (
            conv_forward and getattr(layer_class, torch_private.CONV_FORWARD) is not conv_forward
        ):
            break
        state = layer.__dict__
        if (
            any([getattr(layer, name) for name in HOOK_TABLES])  # noqa: C419
            or not isinstance(state.get(CALL_OVERRIDE), PLAIN_OVERRIDES)
            or "forward" in state
            or torch_private.CONV_FORWARD in state
        ):
            break
        pending.pop()
        if convert is None:
            pending += reversed(getattr(layer, CHILDREN).values())
            continue
        layers.append(layer)
        attributes.append(class_id)
        attributes += [getattr(layer, name) for name in attribute_names]
        for table_name, names in (PARAMETERS, parameter_names), (BUFFERS, buffer_names):
            if names:  # Reading the table bypasses `Module.__getattr__`.
                table = {} if is_traced else state[table_name]
                tensors += [table[n] if n in table else getattr(layer, n) for n in names]
    return layers, attributes, tensors


def _freeze(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def _convert_layers(
    layers: list[nn.Module], attributes: list[Any], tensors: list[Any]
) -> list[list[Node]]:
    """Returns the nodes of the leading layers that convert. Values are indices of `tensors`."""
    layer_nodes = []
    attribute_index, tensor_index = 0, 1
    for layer in layers:
        layer_type = LAYER_TYPES[id(type(layer))]
        fields = {}
        attribute_index += 1  # Past the class id.
        for name in layer_type.attributes:
            fields[name] = _freeze(attributes[attribute_index])
            attribute_index += 1
        # The guard does not compare a tensor's value.
        if layer_type.convert is None or any(isinstance(v, Tensor) for v in fields.values()):
            break
        names = *layer_type.parameters, *layer_type.buffers
        own_tensors = tensors[tensor_index : tensor_index + len(names)]
        if not all(tensor is None or isinstance(tensor, Tensor) for tensor in own_tensors):
            break
        for name in names:
            fields[name] = None if tensors[tensor_index] is None else tensor_index
            tensor_index += 1
        result = layer_type.convert(input=0, **fields)
        if result is None:
            break
        layer_nodes.append(result if isinstance(result, list) else [result])
    return layer_nodes


def _import_layers(
    layers: list[nn.Module], attributes: list[Any], tensors: list[Any]
) -> tuple[Graph, int]:
    """Returns the graph of some leading layers, and their number.

    The graph ends before a layer whose output strides are unknown, since the layout could not be
    restored after it. If that is the first layer, the graph ends before the next conv.
    """
    specs = [TensorSpec.from_tensor(t) if _is_strided(t) else None for t in tensors]
    is_grad_enabled = torch.is_grad_enabled()
    differentiable = {
        i for i, t in enumerate(tensors) if specs[i] and is_grad_enabled and t.requires_grad
    }
    observer = None if is_compiling() else current_observer.get()
    graph = Graph([], [], [], specs, differentiable)
    nodes = graph.nodes
    x, rank, layer_count = 0, tensors[0].dim(), 0
    for layer, own_nodes in zip(layers, _convert_layers(layers, attributes, tensors), strict=False):
        ops, ranks = [node.op for node in own_nodes], LAYER_TYPES[id(type(layer))].ranks
        if (ranks and rank not in ranks) or (nodes and not specs[x] and "conv" in ops):
            break
        if own_nodes and own_nodes[0].in_place and _is_padded_conv_ambiguous(nodes, specs):
            break  # Only a call in place keeps the conv's size-1 strides.
        node_count, y = len(nodes), x
        for node in own_nodes:
            node = node._replace(operands=node.operands | {"x": y})
            expression = wrap_in_views(node, lambda value: specs[value])
            if expression is None or (rank != 4 and node.op in AFFINE_OPS and not specs[y]):
                y = -1
                break
            origin = Origin(
                node.options.get("activation", node.op), observer and observer.get_path(layer)
            )
            y = append_expression(expression._replace(origins=(origin,)), graph)
        if y < 0 or (node_count and specs[x] and not specs[y]):
            del nodes[node_count:]
            break
        x, rank, layer_count = y, 2 if "flatten" in ops else rank, layer_count + 1
    return graph._replace(inputs=list_free_values(nodes), outputs=[x]), layer_count


def _is_padded_conv_ambiguous(nodes: list[Node], specs: list[Any]) -> bool:
    """Whether the nodes are a pad and a conv whose result is dense in both layouts."""
    if [node.op for node in nodes] != ["pad", "conv"] or not specs[0] or len(specs[0].shape) != 4:
        return False
    pad, conv = nodes
    left, right, top, bottom = pad.options["amounts"]
    batch_size, channels, height, width = specs[0].shape
    padded = specs[0].reshape((batch_size, channels, height + top + bottom, width + left + right))
    result = infer_spec(conv, dict(enumerate(specs)) | {pad.output: padded})
    return result is not None and result.is_layout_ambiguous


def _is_strided(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested


def _compile_layers(
    layers: list[nn.Module], attributes: list[Any], tensors: list[Any], key: object
) -> _CacheEntry:
    """With no `key`, the graph runs node by node."""
    graph, layer_count = _import_layers(layers, attributes, tensors)
    runner, is_cacheable = None, True
    if graph.nodes:
        nodes = assign_layouts(fuse(graph)).nodes
        if key is None:
            return _CacheEntry(
                layer_count, graph.inputs, lambda t: interpret(nodes, graph.inputs, t)
            )
        runner, is_cacheable = specialize(nodes, graph.inputs, [tensors[i] for i in graph.inputs])
    entry = _CacheEntry(layer_count, graph.inputs, runner)
    # An observer's nodes hold the paths of these specific layers.
    if key is not None and is_cacheable and current_observer.get() is None:
        cached_runners.add(key, entry)
    return entry
