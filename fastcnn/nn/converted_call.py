"""Runs a call of one of torch's functions as the nodes that the importers make of it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..graph.expression import list_leaves, run_expression
from ..graph.ir import Node
from ..graph.one_dimensional import wrap_in_views
from ..problems import TensorSpec
from ..runtime.dispatcher import check_fallback
from ..runtime.guards import is_eager_mode, is_plain_tensor


def run_converted(
    stock_function: Callable[..., Any], convert: Callable[..., Node | None], arguments: Any
) -> Any:
    node = convert(*arguments)
    # Other tracers should record torch's own operator, and not a 2-D one between views.
    is_supported = is_eager_mode() or (is_compiling() and not torch.onnx.is_in_onnx_export())
    if node is not None and is_supported and all(is_plain_tensor(t) for t in list_leaves(node)):
        expression = wrap_in_views(node, TensorSpec.from_tensor)
        if expression is not None:
            return _run_with_stock_errors(expression, stock_function, arguments)
    return check_fallback(stock_function(*arguments), "a call with these arguments")


def _run_with_stock_errors(
    expression: Node, stock_function: Callable[..., Any], arguments: Any
) -> Tensor:
    try:
        return run_expression(expression)
    except (RuntimeError, TypeError, ValueError) as caught:
        error = caught
    stock_function(*arguments)  # If they are invalid, its message has the caller's own shapes.
    raise error
