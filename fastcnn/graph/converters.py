"""Builds a node from the arguments of the torch function of the same name, for both importers.

A tensor argument may be any object that stands for a tensor. None means that no node fits the call.
"""

from collections.abc import Callable, Sequence
from typing import Any

from ..activations import Activation, resolve_activation
from ..ops.conv import compute_same_padding
from ..problems import TensorSpec
from ..torch_private import get_legacy_reduction
from .ir import Node


def convert_conv2d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> Node:
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return Node("conv", {"x": input, "weight": weight, "bias": bias}, options)


def resolve_same_padding(node: Node, specs: Sequence[TensorSpec | None]) -> Node:
    """Replaces a conv's `padding="same"` by numbers, if it pads both sides alike."""
    if node.op != "conv" or node.options["padding"] != "same":
        return node
    weight, options = specs[node.operands["weight"]], node.options  # type: ignore[index]
    same = weight and compute_same_padding(weight.shape, options["stride"], options["dilation"])
    if not same:
        return node
    padding, extra = same
    return node._replace(options=options | {"padding": padding}) if extra == (0, 0) else node


def convert_conv_transpose2d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: Any = 1,
    dilation: Any = 1,
) -> Node:
    node = convert_conv2d(input, weight, bias, stride, padding, dilation, groups)
    return Node("conv_transpose", node.operands, node.options | {"output_padding": output_padding})


def convert_linear(input: Any, weight: Any, bias: Any = None) -> Node:
    return Node("linear", {"x": input, "weight": weight, "bias": bias}, {})


def convert_batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: Any = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Node | None:
    if type(training) is not bool:
        return None
    operands = {"x": input, "weight": weight, "bias": bias}
    operands |= {"running_mean": running_mean, "running_var": running_var}
    return Node("batch_norm", operands, {"training": training, "momentum": momentum, "eps": eps})


def convert_activation(name: Activation, input: Any, **arguments: Any) -> Node | None:
    activation = resolve_activation(name, arguments)
    negative_slope = arguments.get("negative_slope", 0.0)
    # With a negative value, torch's own backward pass refuses the in-place form.
    if activation is None or type(negative_slope) not in (int, float) or not negative_slope >= 0:
        return None
    options = {"activation": activation, "negative_slope": float(negative_slope)}
    return Node("activation", {"x": input}, options, in_place=bool(arguments.get("inplace")))


def _make_window(kernel_size: Any, stride: Any, padding: Any, ceil_mode: Any) -> dict[str, Any]:
    stride = kernel_size if stride in (None, (), []) else stride
    window = {"kernel_size": kernel_size, "stride": stride, "padding": padding}
    return window | {"ceil_mode": ceil_mode}


def convert_max_pool2d(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: Any = False,
    return_indices: Any = False,
) -> Node | None:
    options = _make_window(kernel_size, stride, padding, ceil_mode) | {"dilation": dilation}
    return None if return_indices else Node("max_pool", {"x": input}, options)


def convert_avg_pool2d(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: Any = False,
    count_include_pad: Any = True,
    divisor_override: Any = None,
) -> Node:
    options = _make_window(kernel_size, stride, padding, ceil_mode)
    options |= {"count_include_pad": count_include_pad, "divisor_override": divisor_override}
    return Node("avg_pool", {"x": input}, options)


def convert_adaptive_avg_pool2d(input: Any, output_size: Any) -> Node:
    return Node("adaptive_avg_pool", {"x": input}, {"output_size": output_size})


def convert_dropout(
    input: Any, p: Any = 0.5, training: Any = True, inplace: Any = False
) -> Node | None:
    if training is not True or type(p) is not float or not 0 < p < 1:
        return None
    return Node("dropout", {"x": input}, {"p": p}, in_place=bool(inplace))


def convert_cross_entropy(
    input: Any,
    target: Any,
    weight: Any = None,
    size_average: bool | None = None,
    ignore_index: Any = -100,
    reduce: bool | None = None,
    reduction: Any = "mean",
    label_smoothing: Any = 0.0,
) -> Node:
    if size_average is not None or reduce is not None:
        reduction = get_legacy_reduction(size_average, reduce)
    options = {"ignore_index": ignore_index, "reduction": reduction, "smoothing": label_smoothing}
    return Node("cross_entropy", {"x": input, "target": target, "weight": weight}, options)


def convert_group_norm(
    input: Any, num_groups: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> Node:
    operands = {"x": input, "weight": weight, "bias": bias}
    return Node("group_norm", operands, {"groups": num_groups, "eps": eps})


def convert_instance_norm(
    input: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: Any = True,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Node | None:
    if use_input_stats is not True or running_mean is not None or running_var is not None:
        return None
    return Node("instance_norm", {"x": input, "weight": weight, "bias": bias}, {"eps": eps})


def convert_interpolate(
    input: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: Any = "nearest",
    align_corners: Any = None,
    recompute_scale_factor: Any = None,
    antialias: Any = False,
) -> Node | None:
    if mode not in ("nearest", "bilinear") or recompute_scale_factor or antialias:
        return None
    options = {"size": size, "scale_factor": scale_factor}
    return Node("upsample", {"x": input}, options | {"mode": mode, "align_corners": align_corners})


# For each option with a value per spatial axis, its value on an axis of size 1.
_UNIT_AXIS_OPTIONS = {"padding": 0, "output_padding": 0} | dict.fromkeys(
    ("kernel_size", "stride", "dilation", "output_size"), 1
)


def convert_1d(convert_2d: Callable[..., Node | None], *args: Any, **kwargs: Any) -> Node | None:
    """torch's 1-D functions take the arguments of the 2-D ones, with one value for each pair."""
    node = convert_2d(*args, **kwargs)
    if node is None:
        return None
    options = dict(node.options)
    for name, unit in _UNIT_AXIS_OPTIONS.items():
        if name in options and not isinstance(value := options[name], str):
            values = value if isinstance(value, tuple | list) else (value,)
            if len(values) != 1 or values[0] is None:
                return None
            options[name] = unit, values[0]
    return node._replace(options=options, is_1d=True)
