"""Max and average pooling."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ..backends.torch.pool import needs_nchw
from ..problems import BLOCKED, Pair, PoolProblem, Tensors, TensorSpec
from ..runtime.dispatcher import check_fallback, dispatch_op
from ..runtime.guards import is_plain_tensor, requires_gradient
from ..runtime.layout import is_channels_last, to_layout
from ..runtime.library import register_op
from ..runtime.op import Op, Options
from .arguments import are_compatible, is_in_range, parse_pair


def _make_problem(
    x: TensorSpec, kernel_size: Pair, stride: Pair, padding: Pair, **fields: Any
) -> PoolProblem | None:
    if len(x.shape) != 4 or not are_compatible(x):
        return None
    if not (is_in_range(kernel_size, 1) and is_in_range(stride, 1) and is_in_range(padding, 0)):
        return None
    if padding[0] > kernel_size[0] // 2 or padding[1] > kernel_size[1] // 2:
        return None
    problem = PoolProblem(
        device=x.device,
        dtype=x.dtype,
        batch_size=x.shape[0],
        channels=x.shape[1],
        input_size=(x.shape[2], x.shape[3]),
        kernel_size=kernel_size,
        stride=stride,
        padding=padding,
        channels_last=x.is_channels_last,
        **fields,
    )
    return problem if problem.output_size[0] >= 1 and problem.output_size[1] >= 1 else None


def _parse_window(kernel_size: Any, stride: Any, padding: Any) -> tuple[Pair, Pair, Pair] | None:
    has_stride = not (stride is None or (type(stride) in (tuple, list) and not stride))
    kernel_size, padding = parse_pair(kernel_size), parse_pair(padding)
    stride = parse_pair(stride) if has_stride else kernel_size
    if kernel_size is None or stride is None or padding is None:
        return None
    return kernel_size, stride, padding


class MaxPool(Op):
    name = "max_pool"
    operand_names = ("x",)
    tensor_schema = "Tensor x"
    option_schema = (
        "int[] kernel, int[] stride, int[] padding, int[] dilation, bool ceil_mode, bool relu"
    )
    problem_type = PoolProblem

    def parse_options(
        self,
        kernel_size: Any,
        stride: Any,
        padding: Any,
        dilation: Any,
        ceil_mode: Any,
        relu: bool = False,
    ) -> Options | None:
        window, dilation = _parse_window(kernel_size, stride, padding), parse_pair(dilation)
        if window is None or dilation is None or type(ceil_mode) is not bool:
            return None
        return *window, dilation, ceil_mode, relu

    def describe(self, x: TensorSpec, *options: Any, training: bool) -> PoolProblem | None:
        kernel_size, stride, padding, dilation, ceil_mode, relu = options
        if not is_in_range(dilation, 1) or kernel_size[0] * kernel_size[1] > BLOCKED:
            return None
        fields = {"dilation": dilation, "ceil_mode": ceil_mode, "relu": relu}
        return _make_problem(
            x, kernel_size, stride, padding, kind="max", training=training, **fields
        )

    def estimate_saved_ns(self, x: TensorSpec, *others: Any) -> float:
        return x.numel * (0.8 if x.is_dense(channels_last=False) else 0.25)

    def run_fallback(self, x: Tensor, *options: Any) -> Tensor:
        *window, relu = options
        y: Tensor = F.max_pool2d(x, *window)
        if not relu:
            return y
        # `relu` would save the result, which a caller may overwrite if the ReLU came first.
        y = F.threshold(y, 0, 0) if y.requires_grad else y.relu()
        if (
            is_plain_tensor(y)
            and TensorSpec.from_tensor(y).is_layout_ambiguous
            and is_channels_last(x)
        ):
            y = to_layout(y, channels_last=True)  # Match the kernels' output strides.
        return y


class AvgPool(Op):
    name = "avg_pool"
    operand_names = ("x",)
    tensor_schema = "Tensor x"
    option_schema = (
        "SymInt[] kernel, SymInt[] stride, int[] padding, bool ceil_mode, bool count_include_pad, "
        "int? divisor"
    )
    problem_type = PoolProblem

    def parse_options(
        self,
        kernel_size: Any,
        stride: Any,
        padding: Any,
        ceil_mode: Any,
        count_include_pad: Any,
        divisor_override: Any,
    ) -> Options | None:
        window = _parse_window(kernel_size, stride, padding)
        if window is None or type(ceil_mode) is not bool or type(count_include_pad) is not bool:
            return None
        if not (divisor_override is None or type(divisor_override) is int):
            return None
        return *window, ceil_mode, count_include_pad, divisor_override

    def describe(self, x: TensorSpec, *options: Any, training: bool) -> PoolProblem | None:
        kernel_size, stride, padding, ceil_mode, count_include_pad, divisor = options
        if divisor is not None and not 0 < abs(divisor) < 2**24:
            return None
        fields = {
            "ceil_mode": ceil_mode,
            "count_include_pad": count_include_pad,
            "divisor": divisor,
        }
        return _make_problem(
            x, kernel_size, stride, padding, kind="avg", training=training, **fields
        )

    def estimate_saved_ns(self, x: TensorSpec, *others: Any) -> float:
        return x.numel * (5 if x.is_dense(channels_last=False) else 0.5)

    def run_fallback(self, x: Tensor, *options: Any) -> Tensor:
        _, _, padding, *_ = options
        if requires_gradient([x]) and needs_nchw(x, padding) and is_channels_last(x):
            return to_layout(F.avg_pool2d(x.contiguous(), *options), channels_last=True)
        return F.avg_pool2d(x, *options)


class AdaptiveAvgPool(Op):
    """If `output_size` divides the input size, this is an average pool with stride == kernel."""

    name = "adaptive_avg_pool"
    operand_names = ("x",)
    tensor_schema = "Tensor x"
    option_schema = "SymInt[] output_size"
    problem_type = PoolProblem

    def parse_options(self, output_size: Any) -> Options | None:
        has_invalid_length = isinstance(output_size, tuple | list) and len(output_size) != 2
        size = None if has_invalid_length else parse_pair(output_size)
        return size and (size,)

    def describe(self, x: TensorSpec, size: Pair, *, training: bool) -> PoolProblem | None:
        if (
            len(x.shape) != 4
            or not is_in_range(size, 1)
            or x.shape[2] % size[0]
            or x.shape[3] % size[1]
        ):
            return None
        window = x.shape[2] // size[0], x.shape[3] // size[1]
        return _make_problem(x, window, window, (0, 0), kind="avg", training=training)

    def estimate_saved_ns(self, x: TensorSpec, *others: Any) -> float:
        return x.numel * (0.5 if x.is_dense(channels_last=False) else 2)

    def bind_view_gradients(self, problem: Any) -> Callable[[Tensor], Sequence[Tensor]] | None:
        """torch's global pool is a mean, whose gradient is never channels-last. An expanded
        gradient suits a consumer in either layout."""
        pixel_count, shape = math.prod(problem.input_size), problem.input.shape
        if not (problem.channels_last and problem.is_global and pixel_count > 1):
            return None
        return lambda grad: ((grad / pixel_count).expand(shape),)

    def compute_gradients(
        self, problem: Any, output_mask: tuple[bool, ...], grad: Tensor, *saved: Any
    ) -> Tensors:
        if compute := self.bind_view_gradients(problem):
            return tuple(compute(grad))
        return super().compute_gradients(problem, output_mask, grad, *saved)

    def run_fallback(self, x: Tensor, size: Any) -> Tensor:
        return F.adaptive_avg_pool2d(x, size)


MAX_POOL = register_op(MaxPool())
AVG_POOL = register_op(AvgPool())
ADAPTIVE_AVG_POOL = register_op(AdaptiveAvgPool())


def _run_pool(op: Op, x: Tensor, options: Options) -> Tensor:
    if isinstance(x, Tensor) and x.dim() == 3 and is_plain_tensor(x) and x.numel():
        # torch pools an unbatched image as contiguous, whatever its strides.
        return dispatch_op(op, (x.contiguous().unsqueeze(0),), options).squeeze(0)
    return dispatch_op(op, (x,), options)


def max_pool(
    x: Tensor,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: bool,
    relu: bool = False,
) -> Tensor:
    arguments = kernel_size, stride, padding, dilation, ceil_mode, relu
    options = MAX_POOL.parse_options(*arguments)
    if options is None:
        return check_fallback(MAX_POOL.run_fallback(x, *arguments), "a max pool with these options")
    return _run_pool(MAX_POOL, x, options)


def avg_pool(
    x: Tensor,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> Tensor:
    others = padding, ceil_mode, count_include_pad, divisor_override
    options = AVG_POOL.parse_options(kernel_size, stride, *others)
    if options is None:
        result = AVG_POOL.run_fallback(x, kernel_size, () if stride is None else stride, *others)
        return check_fallback(result, "an average pool with these options")
    return _run_pool(AVG_POOL, x, options)


def adaptive_avg_pool(x: Tensor, output_size: Any) -> Tensor:
    sizes = output_size
    is_pair = isinstance(sizes, tuple | list) and len(sizes) == 2
    has_none = is_pair and (sizes[0] is None or sizes[1] is None)
    if has_none and is_plain_tensor(x) and x.dim() in (3, 4):
        sizes = [x.shape[i - 2] if sizes[i] is None else sizes[i] for i in (0, 1)]
    options = ADAPTIVE_AVG_POOL.parse_options(sizes)
    if options is None or (isinstance(x, Tensor) and x.dim() < 3):
        result = ADAPTIVE_AVG_POOL.run_fallback(x, output_size)
        return check_fallback(result, "an adaptive pool to this size")
    return _run_pool(ADAPTIVE_AVG_POOL, x, options)
