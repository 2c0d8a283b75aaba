"""Prints a table of a module's layers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import torch_private
from ..capture import explain
from ..data.names import escape_unprintable
from ..table import format_table
from .contexts import use_mode


def print_summary(module: torch.nn.Module, shape: tuple[int, ...]) -> None:
    """Prints the layers in call order, and then the fused ops."""
    x = next(module.parameters()).new_zeros(1, *shape)
    rows: list[tuple[object, ...]] = [("layer", "type", "output", "parameters")]
    rows.append(("input", "", _format_shape(x), ""))

    def make_hook(name: str) -> Callable[..., None]:
        def record_row(submodule: torch.nn.Module, _: Any, output: Any) -> None:
            count = sum(parameter.numel() for parameter in submodule.parameters())
            names = map(escape_unprintable, (name, type(submodule).__name__))
            rows.append((*names, _format_shape(output), f"{count:,}"))

        return record_row

    leaves = [(name, leaf) for name, leaf in module.named_modules() if not list(leaf.children())]
    hooks = [submodule.register_forward_hook(make_hook(name)) for name, submodule in leaves]
    with use_mode(module, training=False):
        try:
            torch_private.plain_call(module, x)
        finally:
            for hook in hooks:
                hook.remove()
        total_count = sum(parameter.numel() for parameter in module.parameters())
        trainable_count = sum(p.numel() for p in module.parameters() if p.requires_grad)
        print(
            format_table(rows, left_aligned_count=3),
            f"{total_count:,} parameters, {trainable_count:,} trainable",
            sep="\n",
        )
        print("\nFused chains, in prediction:")
        explain(module, x)


def _format_shape(output: Any) -> str:
    return "x".join(map(str, output.shape[1:])) if isinstance(output, Tensor) else ""
