"""The private APIs of torch's exporters that fastcnn uses."""

import functools
from collections.abc import Callable
from typing import Any

from .import_hooks import call_after_import


def functionalize(function: Callable[..., Any]) -> Callable[..., Any]:
    """Removes in-place operators inside a decomposition, where `torch.func`'s transform fails."""
    from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize

    return dispatch_functionalize(function, FunctionalTensorMode())


def extend_onnx_decompositions(make_decompositions: Callable[[], dict[Any, Any]]) -> None:
    """Adds to the exporter's table only. In torch's global one they would replace fake kernels."""

    def patch_module(module: Any) -> None:
        create_table = module.create_onnx_friendly_decomposition_table

        @functools.wraps(create_table)
        def create_extended_table(*args: Any, **kwargs: Any) -> dict[Any, Any]:
            return make_decompositions() | create_table(*args, **kwargs)

        module.create_onnx_friendly_decomposition_table = create_extended_table

    call_after_import("torch.onnx._internal.exporter._decomp", patch_module)
