"""What each kernel must return, from stock torch on the CPU in float64.

Nothing here calls fastcnn, so the `torch` backend is tested like any other.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastcnn.problems import BLOCKED


class Expected(NamedTuple):
    value: Tensor
    # The same sums over absolute values, which is what rounding errors are proportional to.
    magnitude: Tensor


class Forward(NamedTuple):
    output: Expected
    activation_mask: (
        Tensor | None
    )  # What backward receives: a pool mask, a ReLU's output or grad_logits.
    windows: Expected | None = None  # A pooled conv's pre-activations: see `unfold_windows`.
    grad_logits: Expected | None = None


def forward(problem, *operands):
    return _FORWARD[problem.op_name](problem, *operands)


def backward(problem, grad, operands, activation_mask):
    """One Expected, or None, per operand."""
    return _BACKWARD[problem.op_name](problem, grad, operands, activation_mask)


def _evaluate_with_magnitude(function, *tensors):
    sizes = (None if t is None else t.abs().nan_to_num(0, 0, 0) for t in tensors)
    return Expected(function(*tensors), function(*sizes).abs())


def _compute_input_gradient(function, spec, grad):
    """The gradient of a linear function, which does not depend on its argument."""
    x = torch.zeros(spec.shape, dtype=torch.float64, requires_grad=True)
    return torch.autograd.grad(function(x), x, grad)[0]


def _get_geometry(problem):
    return problem.stride, problem.padding, problem.dilation, problem.groups


def unfold_windows(images):
    """The 2x2 windows, with their positions along a new last axis."""
    return images.unfold(2, 2, 2).unfold(3, 2, 2).flatten(4)


def _conv_forward(problem, x, weight, bias):
    conv = _evaluate_with_magnitude(
        lambda *t: F.conv2d(*t, *_get_geometry(problem)), x, weight, bias
    )
    if problem.epilogue == "none":
        return Forward(conv, None)
    active = conv.value.relu()
    if problem.epilogue == "relu":
        return Forward(Expected(active, conv.magnitude), active)

    rounded = conv.value.to(problem.dtype).double()
    if problem.epilogue == "max":
        output = Expected(F.max_pool2d(active, 2), F.max_pool2d(conv.magnitude, 2))
        maximum, index = F.max_pool2d(rounded, 2, return_indices=True)
        width = rounded.shape[3]
        mask = (2 * (index // width % 2) + index % width % 2).masked_fill(maximum <= 0, BLOCKED)
    else:
        divisor = 4 if problem.epilogue == "avg" else 1
        pooled = (F.avg_pool2d(t, 2, divisor_override=divisor) for t in (active, conv.magnitude))
        output = Expected(*pooled)
        mask = (~(unfold_windows(rounded) <= 0) * 2 ** torch.arange(4)).sum(-1)
    return Forward(output, mask.to(torch.uint8), Expected(*map(unfold_windows, conv)))


def decode_pool_mask(problem, mask):
    """For each 2x2 window, the positions to which `mask` passes the gradient."""
    mask, positions = mask.long().unsqueeze(-1), torch.arange(4)
    return mask == positions if problem.epilogue == "max" else (mask >> positions) % 2 == 1


def _epilogue_backward(problem, grad, activation_mask):
    if problem.epilogue == "none":
        return grad
    if problem.epilogue == "relu":
        return grad.masked_fill(activation_mask <= 0, 0)
    window_grad = grad / 4 if problem.epilogue == "avg" else grad
    windows = torch.where(decode_pool_mask(problem, activation_mask), window_grad.unsqueeze(-1), 0)
    even = F.pixel_shuffle(windows.movedim(-1, 2).flatten(1, 2), 2)
    height, width = problem.conv_size
    return F.pad(even, (0, width % 2, 0, height % 2))


def _conv_backward(problem, grad, operands, activation_mask):
    x, weight, _ = operands
    grad, geometry = _epilogue_backward(problem, grad, activation_mask), _get_geometry(problem)
    nn_grad = torch.nn.grad
    return (
        _evaluate_with_magnitude(
            lambda w, g: nn_grad.conv2d_input(x.shape, w, g, *geometry), weight, grad
        ),
        _evaluate_with_magnitude(
            lambda x, g: nn_grad.conv2d_weight(x, weight.shape, g, *geometry), x, grad
        ),
        _evaluate_with_magnitude(lambda g: g.sum((0, 2, 3)), grad),
    )


def _run_avg_pool(problem, x):
    options = problem.ceil_mode, problem.count_include_pad, problem.divisor
    return F.avg_pool2d(x, problem.kernel_size, problem.stride, problem.padding, *options)


def _get_window_origins(problem):
    rows, columns = (
        torch.arange(problem.output_size[i]) * problem.stride[i] - problem.padding[i]
        for i in (0, 1)
    )
    return rows[:, None], columns


def _pool_forward(problem, x):
    if problem.kind == "avg":
        return Forward(_evaluate_with_magnitude(lambda x: _run_avg_pool(problem, x), x), None)
    options = (
        problem.kernel_size,
        problem.stride,
        problem.padding,
        problem.dilation,
        problem.ceil_mode,
    )
    y, index = F.max_pool2d(x, *options, return_indices=True)
    top, left = _get_window_origins(problem)
    row = (index // problem.input_size[1] - top) // problem.dilation[0]
    column = (index % problem.input_size[1] - left) // problem.dilation[1]
    blocked = F.max_pool2d(torch.zeros_like(x), *options).isinf()  # Nothing but padding.
    if problem.relu:
        y, blocked = y.relu(), blocked | (y <= 0)
    mask = (row * problem.kernel_size[1] + column).masked_fill(blocked, BLOCKED)
    return Forward(Expected(y, torch.zeros_like(y)), mask.to(torch.uint8))


def _scatter_to_argmax(problem, grad, mask):
    blocked, (top, left) = mask == BLOCKED, _get_window_origins(problem)
    row = top + mask.long() // problem.kernel_size[1] * problem.dilation[0]
    column = left + mask.long() % problem.kernel_size[1] * problem.dilation[1]
    index = (row * problem.input_size[1] + column).masked_fill(blocked, 0)
    dx = grad.new_zeros(problem.input.shape)
    dx.flatten(2).scatter_add_(2, index.flatten(2), grad.masked_fill(blocked, 0).flatten(2))
    return dx


def _pool_backward(problem, grad, operands, mask):
    def compute_input_gradient(grad):
        if problem.kind == "max":
            return _scatter_to_argmax(problem, grad, mask)
        return _compute_input_gradient(lambda x: _run_avg_pool(problem, x), problem.input, grad)

    return (_evaluate_with_magnitude(compute_input_gradient, grad),)


def _linear_forward(problem, x, weight, bias):
    output = _evaluate_with_magnitude(F.linear, x, weight, bias)
    if not problem.relu:
        return Forward(output, None)
    active = output.value.relu()
    return Forward(output._replace(value=active), active)


def _linear_backward(problem, grad, operands, activation_mask):
    x, weight, _ = operands
    if problem.relu:
        grad = grad.masked_fill(activation_mask <= 0, 0)
    return (
        _evaluate_with_magnitude(torch.mm, grad, weight),
        _evaluate_with_magnitude(torch.mm, grad.T, x),
        _evaluate_with_magnitude(lambda g: g.sum(0), grad),
    )


def _compute_loss_coefficients(problem, target, weight):
    """The coefficient of each log-probability in the loss."""
    weight = torch.ones(problem.classes, dtype=torch.float64) if weight is None else weight
    if problem.soft_target:
        probabilities, is_counted = target.movedim(1, -1).abs(), 1
        count = problem.batch_size * problem.positions
    else:
        is_counted = (target != problem.ignore_index).unsqueeze(-1)
        probabilities = (target.unsqueeze(-1) == torch.arange(problem.classes)).double()
        count = (is_counted * probabilities * weight).sum()
    coefficients = (
        is_counted
        * weight
        * ((1 - problem.smoothing) * probabilities + problem.smoothing / problem.classes)
    )
    return (coefficients / count if problem.reduction == "mean" else coefficients).movedim(-1, 1)


def _loss_forward(problem, logits, target, weight):
    leaf = logits.clone().requires_grad_()
    loss = F.cross_entropy(
        leaf,
        target,
        weight,
        ignore_index=problem.ignore_index,
        reduction=problem.reduction,
        label_smoothing=problem.smoothing,
    )
    (grad_logits,) = torch.autograd.grad(loss, leaf, torch.ones_like(loss))
    coefficients, log_p = _compute_loss_coefficients(problem, target, weight), logits.log_softmax(1)
    rows = (coefficients * (1 - log_p)).nan_to_num(0, 0, 0).sum(1)
    output = Expected(loss.detach(), rows if problem.reduction == "none" else rows.sum())
    magnitude = (log_p.exp() * coefficients.sum(1, keepdim=True) + coefficients).nan_to_num(0, 0, 0)
    return Forward(output, grad_logits, grad_logits=Expected(grad_logits, magnitude))


def _loss_backward(problem, grad, operands, grad_logits):
    factor = grad.unsqueeze(1) if problem.reduction == "none" else grad
    return _evaluate_with_magnitude(torch.mul, grad_logits, factor), None, None


def _resize(problem, x):
    """Uses torch's float32 coordinates. A pixel of weight zero is not read."""
    factors = problem.height_scale_factor, problem.width_scale_factor
    options = {"mode": problem.mode, "align_corners": problem.align_corners or None}
    for axis, size, factor in zip((2, 3), problem.output_size, factors, strict=True):
        target = {"scale_factor": (factor, 1)} if factor else {"size": (size, 1)}
        identity = torch.eye(x.shape[axis])[None, :, :, None]
        matrix = F.interpolate(identity, **target, **options)[0, :, :, 0].double()
        sources, destinations = matrix.nonzero(as_tuple=True)
        terms = x.movedim(axis, -1)[..., sources] * matrix[sources, destinations]
        sums = terms.new_zeros(*terms.shape[:-1], size).index_add(-1, destinations, terms)
        x = sums.movedim(-1, axis)
    return x


def _upsample_forward(problem, x):
    return Forward(_evaluate_with_magnitude(lambda x: _resize(problem, x), x), None)


def _upsample_backward(problem, grad, operands, _):
    def compute_gradient(grad):
        return _compute_input_gradient(lambda x: _resize(problem, x), problem.input, grad)

    return (_evaluate_with_magnitude(compute_gradient, grad),)


_FORWARD = {
    "conv": _conv_forward,
    "pool": _pool_forward,
    "linear": _linear_forward,
    "loss": _loss_forward,
    "upsample": _upsample_forward,
}
_BACKWARD = {
    "conv": _conv_backward,
    "pool": _pool_backward,
    "linear": _linear_backward,
    "loss": _loss_backward,
    "upsample": _upsample_backward,
}
