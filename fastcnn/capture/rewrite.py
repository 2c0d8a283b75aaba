"""Rewrites a captured FX graph, so that it calls a compiled graph for each partition of our ops."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx
from torch.utils.checkpoint import checkpoint

from .. import torch_private
from ..graph.compiled_graph import CompiledGraph
from ..graph.fusion import fuse
from ..graph.ir import EXTERNAL_OPS, Node, Value, list_inputs
from ..graph.layout import assign_layouts
from ..graph.op_table import run_node
from ..graph.partition import partition
from ..nn.monkey_patches import find_patched_function
from .fx_importer import FxImporter


def fastcnn_backend(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """The backend of `torch.compile(model, backend="fastcnn")`."""
    if find_patched_function() is None:
        rewrite(module)
    return module.forward


def rewrite(module: fx.GraphModule) -> list[fx.Node]:
    """Returns the calls that torch still runs."""
    importer = FxImporter(module.graph)
    graph = assign_layouts(fuse(importer.build_graph()))
    rewritten = fx.Graph()
    calls: dict[Value, fx.Node] = {}

    def copy_call(value: Value) -> fx.Node:
        arguments = importer.arguments[value]
        call = rewritten.node_copy(importer.calls[value], lambda node: calls[arguments[node]])
        call.meta = {}  # Its weak references to the parameters would make `swap_tensors` raise.
        return call

    original_values = {call: value for value, call in enumerate(importer.calls)}
    for value in graph.inputs:
        calls[value] = copy_call(value)
    fallback_calls = []
    sizes = [None if _must_run_alone(node) else 0 for node in graph.nodes]
    for indices in partition(graph.nodes, graph.outputs, sizes):
        nodes = graph.nodes[indices.start : indices.stop]
        node = nodes[-1]
        if node.op in EXTERNAL_OPS:
            call = copy_call(node.origins[0].call_index)
            fallback_calls.append(importer.calls[node.origins[0].call_index])
            if torch_private.is_checkpoint(call):
                _rewrite_checkpoint(module, call)
        elif _must_run_alone(node):
            options = fx.node.map_arg(node.options, lambda size: calls[original_values[size]])
            tensors = [calls[value] for value in list_inputs(node)]
            call = rewritten.call_function(_bind_node(node), (options, *tensors))
        else:
            compiled = CompiledGraph(nodes)
            call = rewritten.call_function(compiled.run, tuple(map(calls.get, compiled.inputs)))
        calls[node.output] = call
    copy_call(len(importer.calls) - 1)
    module.graph = rewritten
    return fallback_calls


def _must_run_alone(node: Node) -> bool:
    """True for torch's ops, and for options that are computed from symbolic sizes."""
    symbolic: list[fx.Node] = []
    fx.node.map_arg(node.options, symbolic.append)
    return node.op in EXTERNAL_OPS or bool(symbolic)


def _bind_node(node: Node) -> Callable[..., Tensor]:
    def run_with_options(options: dict[str, Any], *tensors: Tensor) -> Tensor:
        values = dict(zip(list_inputs(node), tensors, strict=True))
        return run_node(node._replace(options=options), values)

    return run_with_options


def _rewrite_checkpoint(module: fx.GraphModule, call: fx.Node) -> None:
    """Dynamo's checkpoint operator relies on AOTAutograd to restore RNG state, and none runs."""
    region = getattr(module, call.args[0].target)  # type: ignore[union-attr, arg-type]
    options: dict[str, Any] = dict(call.kwargs)
    if (context := torch_private.get_checkpoint_context(region)) is not None:
        options["context_fn"] = context

    def run_checkpointed(region: fx.GraphModule, *operands: Any) -> Any:
        return checkpoint(region.forward, *operands, **options)

    call.target, call.kwargs = run_checkpointed, {}
    rewrite(region)
