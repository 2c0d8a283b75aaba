"""Describes `ConvReLU2d` and `SumPool2d` to third-party tools, which know only torch's layers.

Neither class may equal a class of torch's: a tool would then replace it and lose the ReLU or the
divisor.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_module_registration_hook

from ..import_hooks import call_after_import
from . import functional
from .layers import Conv2d, ConvReLU2d, Linear, SumPool2d
from .replacement import copy_as

# Marks a `Conv2d` that is a `ConvReLU2d` whose ReLU a PEFT wrapper applies.
_RELU_IN_WRAPPER = "relu_in_peft_wrapper"
# On that wrapper, the handle of the forward hook that applies the ReLU.
_RELU_HOOK = "relu_hook_handle"


def _apply_relu(module: torch.nn.Module, args: Any, output: Tensor) -> Tensor:
    return output.relu()


def move_relu_across_peft_wrapper(
    parent: torch.nn.Module, name: str, child: torch.nn.Module | None
) -> torch.nn.Module | None:
    """A module registration hook that keeps a `ConvReLU2d`'s ReLU after its PEFT adapters.

    A wrapper computes `base_layer(x) + adapter(x)`, builds the adapter from `type(base_layer)`, and
    merges by adding weights. All three need a linear `base_layer`. So the wrapper gets a `Conv2d`
    and applies the ReLU last, and unloading it puts a `ConvReLU2d` back into the model.
    """
    if child is None:
        return None
    is_wrapper = name == "base_layer" and hasattr(type(parent), "get_base_layer")
    if is_wrapper and _RELU_HOOK in vars(child):  # Mixed adapter types nest their wrappers.
        vars(child).pop(_RELU_HOOK).remove()
        vars(parent)[_RELU_HOOK] = parent.register_forward_hook(_apply_relu)
    if is_wrapper and isinstance(child, ConvReLU2d):
        if type(child) is not ConvReLU2d:
            raise TypeError(
                f"PEFT cannot adapt {type(child).__name__}, a subclass of ConvReLU2d, because the "
                "adapter must come before the ReLU. Use a Conv2d followed by a ReLU."
            )
        conv = copy_as(child, Conv2d)
        setattr(conv, _RELU_IN_WRAPPER, True)
        vars(parent)[_RELU_HOOK] = parent.register_forward_hook(_apply_relu)
        return conv
    if name != "base_layer" and _RELU_IN_WRAPPER in vars(child):
        conv_relu = copy_as(child, ConvReLU2d)
        delattr(conv_relu, _RELU_IN_WRAPPER)
        return conv_relu
    return None


def _register_peft_hook(peft: Any) -> None:
    register_module_module_registration_hook(move_relu_across_peft_wrapper)  # type: ignore[arg-type]


def _register_thop_rules(profile: Any) -> None:
    rules = profile.register_hooks
    rules[ConvReLU2d] = rules[torch.nn.Conv2d]  # thop counts a ReLU as zero.
    rules[SumPool2d] = rules[torch.nn.AvgPool2d]


def _run_hooks(hooks: list[Any], *arguments: Any) -> None:
    for hook in hooks:
        hook(*arguments)


def _register_ptflops_rules(pytorch_ops: Any) -> None:
    rules = pytorch_ops.MODULES_MAPPING
    conv_relu_rules = [rules[torch.nn.Conv2d], rules[torch.nn.ReLU]]
    rules[ConvReLU2d] = functools.partial(_run_hooks, conv_relu_rules)
    rules[SumPool2d] = rules[torch.nn.AvgPool2d]
    # ptflops counts calls of `F.relu` and others by patching `torch.nn.functional`. Without our
    # copies of those names, each access goes to the module's `__getattr__` and finds the patch.
    for name, value in vars(torch.nn.functional).items():
        if callable(value) and vars(functional).get(name) is value and name.islower():
            delattr(functional, name)


def _accept_layers_in_fx_patterns(optimization: Any) -> None:
    """`torch.fx.experimental.optimization.fuse` compares classes with `is`."""
    matches_pattern = optimization.matches_module_pattern

    def matches_module_pattern(pattern: Any, node: Any, modules: dict[str, Any]) -> bool:
        calls = (*node.args[:1], node)
        classes = [type(modules.get(getattr(call, "target", ""))) for call in calls]
        return matches_pattern(classes if classes == list(pattern) else pattern, node, modules)

    optimization.matches_module_pattern = matches_module_pattern


def _accept_layers_in_fused_modules(fused: Any) -> None:
    """Unlike torch's other fused modules, these two compare classes with `is`."""

    def convert_linear(initialize: Any) -> Any:
        @functools.wraps(initialize)
        def __init__(self: Any, linear: Any, *args: Any, **kwargs: Any) -> None:
            if type(linear) is Linear:
                linear = copy_as(linear, torch.nn.Linear)
            initialize(self, linear, *args, **kwargs)

        return __init__

    for fused_class in (fused.LinearLeakyReLU, fused.LinearTanh):
        fused_class.__init__ = convert_linear(fused_class.__init__)


def _unfuse_for_mkldnn(mkldnn: Any) -> None:
    """`to_mkldnn` replaces every instance of `Conv2d` by a convolution without a ReLU."""
    convert = mkldnn.to_mkldnn

    def split_conv_relus(module: torch.nn.Module) -> torch.nn.Module:
        if isinstance(module, ConvReLU2d):
            return torch.nn.Sequential(copy_as(module, torch.nn.Conv2d), torch.nn.ReLU())
        for name, child in module.named_children():
            setattr(module, name, split_conv_relus(child))
        return module

    @functools.wraps(convert)
    def to_mkldnn(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        return convert(split_conv_relus(module), *args, **kwargs)

    mkldnn.to_mkldnn = to_mkldnn


call_after_import("torch.fx.experimental.optimization", _accept_layers_in_fx_patterns)
call_after_import("torch.ao.nn.intrinsic.modules.fused", _accept_layers_in_fused_modules)
call_after_import("torch.utils.mkldnn", _unfuse_for_mkldnn)
call_after_import("peft", _register_peft_hook)
call_after_import("thop.profile", _register_thop_rules)
call_after_import("ptflops.pytorch_ops", _register_ptflops_rules)
