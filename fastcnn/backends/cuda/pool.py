"""Max and average pooling."""

from typing import Any

from ...executor import Buffer, Buffers, ProgramBuilder, Routine
from ...problems import BackwardConfig, PoolProblem
from .. import Kernel, gpu
from . import load_extension, make_struct
from .launch import make_forward_routine, make_native_kernel

# The kernels' offsets are 32-bit, including padding. Larger tensors take several launches.
MAX_LAUNCH_ELEMENTS = 2**30


def _make_axis(problem: PoolProblem, axis: int) -> Any:
    return make_struct(
        "PoolAxis",
        input_size=problem.input_size[axis],
        output_size=problem.output_size[axis],
        kernel_size=problem.kernel_size[axis],
        stride=problem.stride[axis],
        padding=problem.padding[axis],
        dilation=problem.dilation[axis],
    )


def _list_shapes(problem: PoolProblem) -> list[Any]:
    """Returns the native `PoolShape` of each method that supports the problem."""
    channels = problem.channels if problem.channels_last else 1
    images = problem.batch_size * problem.channels // channels
    image_elements = max(problem.input.numel, problem.output.numel) // images
    if max(image_elements, *problem.stride, *problem.dilation) > MAX_LAUNCH_ELEMENTS:
        return []
    shapes = [
        make_struct(
            "PoolShape",
            dtype=problem.dtype,
            method=method,
            max_shared_bytes=gpu.get_properties(problem.device).shared_memory,
            images=images,
            images_per_launch=MAX_LAUNCH_ELEMENTS // image_elements,
            rows=_make_axis(problem, 0),
            columns=_make_axis(problem, 1),
            channels=channels,
            is_max=problem.kind == "max",
            relu=problem.relu,
            count_include_pad=problem.count_include_pad,
            divisor=problem.divisor or 0,
        )
        for method in load_extension().PoolMethod.__members__.values()
    ]
    return [shape for shape in shapes if load_extension().is_pool_method_supported(shape)]


def forward(problem: PoolProblem) -> list[Kernel]:
    def make_kernel(shape: Any) -> Kernel:
        native_kernel = make_native_kernel("pool_forward", problem, shape)
        routine = make_forward_routine(native_kernel, problem, problem.saved)
        return Kernel(f"cuda/{shape.method.name}", routine)

    return [make_kernel(shape) for shape in _list_shapes(problem)]


def backward(problem: PoolProblem, config: BackwardConfig) -> list[Kernel]:
    def make_kernel(shape: Any) -> Kernel:
        native_kernel = make_native_kernel("pool_backward", problem, shape)

        def emit(builder: ProgramBuilder, grad: Buffer, mask: Buffer | None) -> Buffers:
            dx = builder.allocate(problem.input)
            builder.launch(native_kernel, grad, dx, mask)
            return (dx,)

        return Kernel(f"cuda/{shape.method.name}", Routine(problem.device, emit))

    return [make_kernel(shape) for shape in _list_shapes(problem)]
