"""Convolution: the direct and depthwise kernels, and cuDNN's convolution with a fused epilogue."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ... import torch_private
from ...executor import Buffer, Buffers, ProgramBuilder, Routine
from ...problems import BackwardConfig, ConvProblem, Pair, Tensors, TensorSpec
from .. import Kernel, gpu
from . import load_extension, make_struct
from .launch import (
    align_buffer,
    make_layer_backward_routine,
    make_native_kernel,
    make_workspace_spec,
)
from .moments import allocate_with_moments, feeds_batch_norm

# Blocks per multiprocessor. More hide latency better, and fewer allow larger tiles.
_RESIDENT_BLOCKS = (2, 3, 6, 1)
# If both channel counts exceed this, cuDNN's larger GEMM tiles are usually faster.
_MAX_DIRECT_CHANNELS = 32
_MAX_HALF_TILE_CHANNELS = 64  # The same, for float16 and bfloat16 tiles.
# Those tiles pad the channels to a multiple of 8, so with fewer than this, float tiles are smaller.
_MIN_HALF_TILE_CHANNELS = 5
# The epilogue indexes groups of four output channels by blockIdx.y.
_MAX_OUT_CHANNELS = 4 * 65_535


def _uses_half_tiles(problem: ConvProblem) -> bool:
    return (
        problem.dtype != torch.float32
        and problem.in_channels >= _MIN_HALF_TILE_CHANNELS
        and load_extension().supports_half_tiles(problem.device.index or 0)
    )


def _make_shape(problem: ConvProblem, config: BackwardConfig | None) -> Any:
    rows, columns = (
        make_struct(
            "ConvAxis",
            input_size=problem.input_size[i],
            kernel_size=problem.kernel_size[i],
            stride=problem.stride[i],
            padding=problem.padding[i],
            dilation=problem.dilation[i],
            output_size=problem.conv_size[i],
        )
        for i in (0, 1)
    )
    has_output_layout = config is None or config.grad.strides == problem.output.strides
    return make_struct(
        "ConvShape",
        dtype=problem.dtype,
        tf32=problem.tf32,
        batch_size=problem.batch_size,
        in_channels=problem.in_channels,
        out_channels=problem.out_channels,
        rows=rows,
        columns=columns,
        epilogue=getattr(load_extension().Epilogue, problem.epilogue),
        input_channels_last=problem.input_channels_last,
        weight_channels_last=problem.weight_channels_last,
        output_channels_last=problem.output_channels_last,
        grad_channels_last=problem.output_channels_last == has_output_layout,
        feeds_batch_norm=feeds_batch_norm(problem),
    )


def _is_within_limits(problem: ConvProblem) -> bool:
    """Whether offsets within an image fit in 32 bits, and the channels in the grid."""
    sizes = (
        problem.input.strides[0],
        _make_conv_output_spec(problem).strides[0],
        problem.weight.numel,
        problem.batch_size,
    )
    return max(sizes) < 2**30 and problem.out_channels <= _MAX_OUT_CHANNELS


def _list_direct_plans(problem: ConvProblem, shape: Any) -> dict[str, Any]:
    if problem.groups > 1:
        return {}
    properties = gpu.get_properties(problem.device)
    half_tiles = _uses_half_tiles(problem)
    prefix = "cuda/direct-half" if half_tiles else "cuda/direct"
    return {
        f"{prefix}-{blocks}": load_extension().plan_direct_conv(
            shape,
            make_struct(
                "ConvBudget",
                multiprocessor_count=properties.multiprocessors,
                shared_bytes=properties.shared_memory,
                resident_blocks=blocks,
                half_tiles=half_tiles,
            ),
        )
        for blocks in _RESIDENT_BLOCKS
    }


def _order_kernels(problem: ConvProblem, direct: list[Kernel], cudnn: Kernel) -> list[Kernel]:
    limit = _MAX_HALF_TILE_CHANNELS if _uses_half_tiles(problem) else _MAX_DIRECT_CHANNELS
    prefers_direct = min(problem.in_channels, problem.out_channels) <= limit
    return [*direct, cudnn] if prefers_direct else [cudnn, *direct]


def _get_geometry(problem: ConvProblem) -> tuple[Pair, Pair, Pair]:
    return problem.stride, problem.padding, problem.dilation


def _make_conv_output_spec(problem: ConvProblem) -> TensorSpec:
    """Returns the spec of the output before the epilogue, in the layout that cuDNN returns."""
    channels_last = problem.input_channels_last or problem.weight_channels_last
    return problem.make_spec(
        problem.batch_size, problem.out_channels, *problem.conv_size, channels_last=channels_last
    )


def _make_direct_forward(name: str, problem: ConvProblem, plan: Any) -> Kernel:
    native_kernel = make_native_kernel("conv_forward", problem, plan)

    def emit(builder: ProgramBuilder, *operands: Buffer | None) -> Buffers:
        if feeds_batch_norm(problem):
            output = allocate_with_moments(problem, plan.moments_per_channel)
            moments = output.moments
        else:
            output, moments = builder.allocate(problem.output), None
        mask = builder.allocate(problem.saved)
        builder.launch(native_kernel, *operands, output, mask, moments)
        return output, mask

    return Kernel(name, Routine(problem.device, emit))


def _has_depthwise_kernel(problem: ConvProblem) -> bool:
    return (
        problem.groups == problem.in_channels == problem.out_channels
        and problem.in_channels % 4 == 0
        and problem.input_channels_last
        and problem.kernel_size in ((3, 3), (5, 5), (7, 7))
        and problem.stride in ((1, 1), (2, 2))
        and problem.dilation == (1, 1)
        # The kernels index the row tiles of the whole batch in 32 bits.
        and problem.batch_size * max(map(math.prod, (problem.input_size, problem.conv_size)))
        < 2**30
    )


def _append_epilogue(
    problem: ConvProblem, emit_conv: Callable[[ProgramBuilder, Buffer, Buffer], Buffer]
) -> Routine:
    """`emit_conv(builder, x, weight)` computes the convolution alone, without the bias."""
    native_kernel = make_native_kernel("conv_epilogue_forward", problem, _make_shape(problem, None))

    def emit(builder: ProgramBuilder, x: Buffer, weight: Buffer, bias: Buffer | None) -> Buffers:
        conv_output = emit_conv(builder, x, weight)
        in_place = conv_output.spec == problem.output
        output = conv_output if in_place else builder.allocate(problem.output)
        mask = builder.allocate(problem.saved)
        if not in_place or problem.epilogue != "none" or problem.has_bias:
            builder.launch(native_kernel, conv_output, bias, output, mask)
        return output, mask

    return Routine(problem.device, emit)


def _make_cudnn_forward(problem: ConvProblem) -> Kernel:
    conv_output_spec = _make_conv_output_spec(problem)
    options = *_get_geometry(problem), problem.groups

    def run_cudnn(x: Tensor, weight: Tensor) -> Tensor:
        # This is also a transposed convolution's input gradient, which autocast must not cast.
        with torch_private.disable_autocast():
            return conv_output_spec.to_layout(torch.conv2d(x, weight, None, *options))

    def emit_conv(builder: ProgramBuilder, x: Buffer, weight: Buffer) -> Any:
        return builder.call(run_cudnn, x, weight, result=conv_output_spec)

    return Kernel("cuda/cudnn", _append_epilogue(problem, emit_conv), exact=False)


def _make_depthwise_forward(problem: ConvProblem) -> Kernel:
    is_fused = _make_conv_output_spec(problem) == problem.output
    shape = _make_shape(
        problem if is_fused else dataclasses.replace(problem, epilogue="none"), None
    )
    native_kernel = make_native_kernel("depthwise_forward", problem, shape)

    def emit_conv(
        builder: ProgramBuilder, x: Buffer, weight: Buffer, bias: Buffer | None = None
    ) -> Buffer:
        output: Buffer = builder.allocate(_make_conv_output_spec(problem))
        builder.launch(native_kernel, align_buffer(builder, x), weight, bias, output)
        return output

    if is_fused:
        routine = Routine(problem.device, lambda *arguments: (emit_conv(*arguments), None))
    else:
        routine = _append_epilogue(problem, emit_conv)
    return Kernel("cuda/depthwise", routine)


def list_forward_plans(problem: ConvProblem) -> dict[str, Any]:
    if not _is_within_limits(problem):
        return {}
    plans = _list_direct_plans(problem, _make_shape(problem, None))
    return {name: plan for name, plan in plans.items() if plan.forward_fits}


def forward(problem: ConvProblem) -> list[Kernel]:
    if not _is_within_limits(problem):
        return []
    if _has_depthwise_kernel(problem):
        return [_make_depthwise_forward(problem), _make_cudnn_forward(problem)]
    direct = [
        _make_direct_forward(name, problem, plan)
        for name, plan in list_forward_plans(problem).items()
    ]
    return _order_kernels(problem, direct, _make_cudnn_forward(problem))


def _prepend_epilogue_backward(
    problem: ConvProblem, config: BackwardConfig, emit_conv_backward: Callable[..., Buffers]
) -> Routine:
    """`emit_conv_backward(builder, conv_grad, x, weight)` returns dx and dweight."""
    shape = _make_shape(problem, config)
    native_kernel = make_native_kernel("conv_epilogue_backward", problem, shape)
    needs_input, needs_weight, needs_bias = config.output_mask
    float_count = load_extension().get_conv_epilogue_workspace_floats(
        problem.device.index or 0, shape
    )
    runs_conv = needs_input or needs_weight
    writes_conv_grad = runs_conv and (
        problem.epilogue != "none" or config.grad != _make_conv_output_spec(problem)
    )

    def emit(
        builder: ProgramBuilder, grad: Buffer, x: Buffer, weight: Buffer, mask: Buffer | None
    ) -> Buffers:
        conv_grad = builder.allocate(_make_conv_output_spec(problem) if writes_conv_grad else None)
        dbias = builder.allocate(problem.bias if needs_bias else None)
        if conv_grad or dbias:
            workspace = builder.allocate(make_workspace_spec(problem, float_count * needs_bias))
            builder.launch(native_kernel, grad, mask, conv_grad, dbias, workspace)
        if not runs_conv:
            return None, None, dbias
        return *emit_conv_backward(builder, conv_grad or grad, x, weight), dbias

    return Routine(problem.device, emit)


def _make_cudnn_backward(problem: ConvProblem, config: BackwardConfig) -> Kernel:
    dx_spec, dweight_spec, _ = problem.select_gradient_specs(config.output_mask)
    output_mask = *config.output_mask[:2], False
    options = None, *_get_geometry(problem), False, (0, 0), problem.groups, output_mask
    convolution_backward = torch.ops.aten.convolution_backward.default.op  # No Python frame.

    def run_cudnn(*tensors: Tensor) -> Tensors:
        dx, dweight, _ = convolution_backward(*gpu.align_tensors(*tensors), *options)
        return dx_spec and dx_spec.to_layout(dx), dweight_spec and dweight_spec.to_layout(dweight)

    def emit_conv_backward(builder: ProgramBuilder, *arguments: Buffer) -> Buffers:
        return builder.run(run_cudnn, arguments, (dx_spec, dweight_spec))

    routine = _prepend_epilogue_backward(problem, config, emit_conv_backward)
    return Kernel("cuda/cudnn", routine, exact=False)


def _make_depthwise_backward(problem: ConvProblem, config: BackwardConfig) -> Kernel:
    shape = _make_shape(problem, config)
    native_kernel = make_native_kernel("depthwise_backward", problem, shape)
    float_count = load_extension().get_depthwise_workspace_floats(problem.device.index or 0, shape)
    dx_spec, dweight_spec, _ = problem.select_gradient_specs(config.output_mask)

    def emit_conv_backward(
        builder: ProgramBuilder, grad: Buffer, x: Buffer, weight: Buffer
    ) -> Buffers:
        dx, dweight = builder.allocate(dx_spec), builder.allocate(dweight_spec)
        workspace = builder.allocate(make_workspace_spec(problem, float_count if dweight else 0))
        inputs = align_buffer(builder, grad), dweight and align_buffer(builder, x), weight
        builder.launch(native_kernel, *inputs, dx, dweight, workspace)
        return dx, dweight

    routine = _prepend_epilogue_backward(problem, config, emit_conv_backward)
    return Kernel("cuda/depthwise", routine)


def backward(problem: ConvProblem, config: BackwardConfig) -> list[Kernel]:
    if not _is_within_limits(problem):
        return []
    if _has_depthwise_kernel(problem):
        return [_make_depthwise_backward(problem, config), _make_cudnn_backward(problem, config)]
    shape = _make_shape(problem, config)
    needs_input, needs_parameters = config.output_mask[0], any(config.output_mask[1:])

    def make_direct_kernel(name: str, plan: Any) -> Kernel:
        native_kernel = make_native_kernel("conv_backward", problem, plan)
        float_count = plan.workspace_floats * needs_parameters
        return Kernel(
            name, make_layer_backward_routine(native_kernel, problem, config, float_count)
        )

    direct = [
        make_direct_kernel(name, plan)
        for name, plan in _list_direct_plans(problem, shape).items()
        if (plan.input_gradient_fits or not needs_input)
        and (plan.weight_gradient_fits or not needs_parameters)
    ]
    return _order_kernels(problem, direct, _make_cudnn_backward(problem, config))
