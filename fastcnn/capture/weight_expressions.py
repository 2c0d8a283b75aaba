"""Splits off the calls of a captured graph that depend on the weights alone.

A mask, a standardization or a hand-written batch norm then runs once for a frozen model, and its
result is a constant that a kernel can prepare in turn.
"""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import fx

from .. import torch_private
from . import fx_ops

# Functions and methods that draw no random numbers and write to no argument.
_PURE_NAMES = frozenset(
    """
    add sub mul div truediv neg pow square sqrt rsqrt reciprocal exp abs sign round clamp sigmoid
    tanh softmax mean var std sum norm normalize matmul cat stack pad flip getitem reshape view
    reshape_as view_as unsqueeze squeeze flatten permute transpose t contiguous to float
    """.split()  # noqa: SIM905
)


def is_written(call: fx.Node) -> bool:
    """Whether the graph may modify the tensor that `call` returns, or a view of it."""
    example = torch_private.get_example_value(call)
    return example is not None and (
        example.is_inference()
        or torch_private.get_version(example) > 0
        or any(call in _list_updated_statistics(user) for user in call.users)
    )


def _list_updated_statistics(call: fx.Node) -> list[object]:
    """A norm updates its running statistics without incrementing their versions."""
    name = fx_ops.get_name(call)
    if call.op != "call_function" or name not in ("batch_norm", "instance_norm"):
        return []
    statistics, affine = ("running_mean", "running_var"), ("weight", "bias")
    is_functional = call.target in (F.batch_norm, F.instance_norm)
    operands = (*statistics, *affine) if is_functional else (*affine, *statistics)
    flag = "training" if name == "batch_norm" else "use_input_stats"
    arguments = dict(zip(("input", *operands, flag), call.args, strict=False)) | call.kwargs
    is_updating = arguments.get(flag, name == "instance_norm")
    return [arguments.get(key) for key in statistics] if is_updating else []


def _is_foldable(call: fx.Node) -> bool:
    if call.op not in ("call_function", "call_method"):
        return False
    name = fx_ops.get_name(call)
    # Without running statistics, it is how timm standardizes weights.
    is_pure = name in _PURE_NAMES or (name == "batch_norm" and call.args[1:3] == (None, None))
    return is_pure and torch_private.get_example_value(call) is not None and not is_written(call)


def split_weight_expressions(
    module: fx.GraphModule, is_weight: Sequence[bool]
) -> fx.GraphModule | None:
    """Moves those calls to a new module, which takes the same inputs. None if there are none.

    `is_weight` has an entry for each input. `module` then takes the new module's results as
    additional inputs.
    """
    graph = module.graph
    inputs = [call for call in graph.nodes if call.op == "placeholder"]
    constants = {call for call, is_constant in zip(inputs, is_weight, strict=True) if is_constant}
    folded = []
    for call in graph.nodes:
        sources = call.all_input_nodes
        if sources and constants.issuperset(sources) and _is_foldable(call):
            constants.add(call)
            folded.append(call)
    results = [call for call in folded if not constants.issuperset(call.users)]
    if not results:
        return None
    expressions, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for call in (*inputs, *folded):
        copies[call] = expressions.node_copy(call, copies.__getitem__)
        copies[call].meta = {}
    expressions.output(tuple(copies[call] for call in results))

    # Dynamo reads the inputs of the original graph again, so that must not change.
    remainder = fx.Graph()
    copies = {call: remainder.node_copy(call) for call in inputs}
    for call in results:
        copies[call] = remainder.placeholder(f"folded_{call.name}")
        copies[call].meta = dict(call.meta)
    for call in graph.nodes:
        if call not in copies and call not in constants:
            copies[call] = remainder.node_copy(call, copies.__getitem__)
    module.graph = remainder
    return fx.GraphModule({}, expressions)
