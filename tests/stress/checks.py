"""Checks one problem against float64. Each check returns the names of the kernels that ran."""

from unittest import mock

import torch
from torch import nn

import fastcnn
from fastcnn import backends, dispatch
from fastcnn.backends import cpu
from fastcnn.problems import ACTIVATIONS, BackwardConfig, ConvBnTrainingProblem
from tests.support import cases, memory, norm_reference, reference
from tests.support.bounds import FLOAT32_UNIT_ROUNDOFF, Bounds, assert_no_mismatch, assert_within
from tests.support.calls import (
    Call,
    assert_close,
    assert_same_bits,
    make_grad_output,
    make_integers,
    run_forward_backward,
)
from tests.support.data import DataGenerator
from tests.support.kernel_harness import check_problem
from tests.support.reference import Expected


def _draw_data_kind(problem, rng):
    kinds = ["integers", "reals", "nonfinite"]
    if problem.op_name in ("pool", "loss"):
        kinds.append("-inf")
    if problem.op_name == "norm" and problem.statistics == "batch":
        kinds.append("offset")
    return rng.choice(kinds)


def check_kernels(problem, rng):
    """Runs the kernel harness. One case in ten also covers every BackwardConfig, and inference."""
    options = {"quick": rng.random() < 0.9, "misaligned": rng.random() < 0.5}
    return check_problem("cpu", problem, kinds=[_draw_data_kind(problem, rng)], **options)


def _run_all_kernels(problem, config, values, misaligned):
    """Each kernel's name and first result, for the ops that the kernel harness does not cover."""
    operands = [
        memory.copy_to_spec(value, spec, misaligned=misaligned)
        for value, spec in zip(values, problem.operands, strict=True)
    ]
    results = {}
    with memory.poison_allocations() as assert_guards_intact:
        for kernel in backends.list_kernels("cpu", problem, config):
            results[kernel.name] = kernel.run(*operands)[0]
            assert_guards_intact()
    return results


def check_conv_bn_inference(problem, rng):
    """A conv with a batch norm. A non-finite value may spread within its image, but not vanish."""
    data = DataGenerator(problem, _draw_data_kind(problem, rng))
    x, weight, bias, mean, variance, *rest = data.make_operands()
    variance = (variance.abs() + 0.25).float().double()
    geometry = {n: getattr(problem, n) for n in ("stride", "padding", "dilation", "groups")}
    sizes = (
        problem.batch_size,
        problem.in_channels,
        problem.input_size,
        problem.out_channels,
        problem.kernel_size,
    )
    conv = reference.forward(cases.make_conv(*sizes, **geometry), x, weight, bias).output
    options = {"eps": problem.eps, "negative_slope": problem.negative_slope}
    norm = cases.make_norm(1, problem.out_channels, 1, problem.activation, "running", **options)
    value = norm_reference.forward(norm, conv.value, *rest, mean, variance).output.value
    size = norm_reference.forward(norm, conv.magnitude, *rest, mean, variance).output.magnitude
    finite_images = slice(1 if data.nonfinite_values else 0, None)
    results = _run_all_kernels(
        problem, None, (x, weight, bias, mean, variance, *rest), rng.random() < 0.5
    )
    for name, y in results.items():
        assert_no_mismatch(
            ~value.isfinite() & y.isfinite(), f"{name} loses a non-finite value", got=y
        )
        assert_within(
            name, y[finite_images], Expected(value[finite_images], size[finite_images]), Bounds()
        )
    return set(results)


def check_conv_bn_training(conv, rng):
    """A conv with a training-mode batch norm, whose gradient may overwrite the conv's result."""
    options = {"channels_last": conv.output_channels_last, "has_running_stats": False}
    norm = cases.make_norm(
        conv.batch_size, conv.out_channels, conv.conv_size, rng.choice(ACTIVATIONS), **options
    )
    shared = {name: getattr(conv, name) for name in ("device", "dtype", "batch_size", "training")}
    problem = ConvBnTrainingProblem(**shared, conv=conv, norm=norm)
    data = DataGenerator(conv, rng.choice(("integers", "reals")))
    values = *data.make_operands(), *DataGenerator(norm, "reals").make_operands()[1:]
    operands = tuple(map(memory.copy_to_spec, values, problem.operands))
    grad = memory.copy_to_spec(data.make_values(norm.output), norm.output)
    output_mask, names = tuple(t is not None for t in operands), set()
    with memory.poison_allocations() as assert_guards_intact:
        for kernel in backends.list_kernels("cpu", problem):
            y, *saved = kernel.run(*operands)
            assert_within(
                kernel.name, saved[0], reference.forward(conv, *values[:3]).output, Bounds()
            )
            expected = norm_reference.forward(norm, saved[0].double(), *values[3:]).output
            assert_within(kernel.name, y, expected, Bounds())
            names.add(kernel.name)
        configs = (
            BackwardConfig(output_mask, norm.output, frees_saved) for frees_saved in (False, True)
        )
        saved_tensors = problem.select_saved_tensors(operands, y, *saved)
        assert_same_bits(
            *(
                backends.list_kernels("cpu", problem, r)[0].run(grad, *saved_tensors)
                for r in configs
            )
        )
        assert_guards_intact()
    return names


def check_execution_plan(conv, rng):
    """The conv and random layers after it, as one inference plan with a random L2 size."""
    geometry = (
        conv.kernel_size,
        conv.stride,
        conv.padding,
        conv.dilation,
        conv.groups,
        conv.has_bias,
    )
    width = rng.randint(1, 40)
    tail = [nn.ReLU(), nn.MaxPool2d(2, ceil_mode=True), nn.AvgPool2d(3, 1, 1)]
    layers = [
        nn.Conv2d(conv.in_channels, conv.out_channels, *geometry),
        *rng.sample(tail, rng.randint(0, 3)),
    ]
    layers += [nn.Conv2d(conv.out_channels, width, rng.choice((1, 3)), padding=1), nn.ReLU()]
    layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 9)] * rng.randrange(2)
    x, l2_bytes = conv.operands[0].empty().normal_(), 1 << rng.randint(12, 22)
    dispatch.clear()
    with torch.no_grad(), mock.patch.object(cpu, "get_l2_bytes", lambda: l2_bytes):
        with memory.poison_allocations() as assert_guards_intact:
            actual = fastcnn.nn.Sequential(*layers)(x)
            assert_guards_intact()
        assert_close([actual], [nn.Sequential(*layers).double()(_to_dense_float64(x)).float()])
    return {"in a plan"}


def check_dropout(problem, rng):
    """Both passes must multiply by the factors that they give to a tensor of ones."""
    data = DataGenerator(problem, _draw_data_kind(problem, rng))
    x, seed = (
        data.inject_nonfinite(data.make_values(problem.output), 0.1),
        torch.tensor(rng.getrandbits(63)),
    )
    (factors,) = _run_all_kernels(problem, None, (torch.ones_like(x), seed), False).values()
    value = x * (factors != 0) / (1 - problem.p)
    dropped, count = int((factors == 0).sum()), x.numel()
    assert abs(dropped - count * problem.p) <= 7 * (1 + (count * problem.p) ** 0.5), dropped
    for config in None, BackwardConfig((True, False), problem.output):
        ((name, y),) = _run_all_kernels(problem, config, (x, seed), rng.random() < 0.5).items()
        assert_within(name, y, Expected(value, value.abs().nan_to_num(0, 0, 0)), Bounds())
    return {name}


def _make_random_view(spec, rng):
    """Small integers at an offset: dense, or with any order of axes, gaps and repeats."""
    if spec is None:
        return None
    strides, extent = list(spec.strides), spec.numel
    if rng.random() < 0.6:
        extent = 1
        for axis in rng.sample(range(len(strides)), len(strides)):
            strides[axis] = extent * rng.choice((1, 1, 1, 1, 1, 1, 2, 2, 3, 0))
            extent = max(extent, strides[axis] * spec.shape[axis])
    offset = rng.choice((0, 1, 3, 16))
    return make_integers(extent + offset).as_strided(spec.shape, strides, offset)


def _make_arguments(problem, rng):
    """A function's name, the tensors to differentiate and its options."""
    x, *others = (_make_random_view(spec, rng) for spec in problem.operands)

    def get_fields(*names):
        return {name: getattr(problem, name) for name in names}

    if problem.op_name == "conv_transpose":
        options = get_fields("stride", "padding", "output_padding", "dilation", "groups")
        return "conv_transpose2d", (x, *others), options
    if problem.op_name == "conv":
        options = get_fields("stride", "padding", "dilation", "groups")
        if problem.has_pool:
            return "conv2d_relu_pool", (x, *others), options | {"pool": problem.epilogue}
        return "conv2d_relu" if problem.epilogue == "relu" else "conv2d", (x, *others), options
    if problem.op_name == "linear":
        return "linear_relu" if problem.relu else "linear", (x, *others), {}
    if problem.op_name == "pool":
        # No dilation: stock's backward pass writes out of bounds if a window holds only padding.
        options = get_fields("stride", "padding", "ceil_mode") | {
            "kernel_size": problem.kernel_size
        }
        if problem.kind == "avg":
            options |= get_fields("count_include_pad") | {"divisor_override": problem.divisor}
        return f"{problem.kind}_pool2d", (x,), options
    if problem.op_name == "norm":
        weight, bias = (_make_random_view(problem.parameter, rng) for _ in range(2))
        running = (
            _make_random_view(problem.parameter, rng).abs().contiguous() + 1 for _ in range(2)
        )
        # With few values in a channel, the gradient is a small difference of large terms.
        options = {
            "training": problem.statistics == "batch" and problem.reduction_size >= 16,
            "eps": 0.5,
        }
        return "batch_norm", (x, *running, weight, bias), options
    target, weight = others
    if problem.soft_target:
        target = target.softmax(1)
    else:
        target = torch.randint(problem.classes, target.shape)
    options = get_fields("ignore_index", "reduction") | {"label_smoothing": problem.smoothing}
    weight = None if weight is None else weight.abs() + 1
    return "cross_entropy", (x, target, weight), options


def _to_dense_float64(tensor):
    """The copy is contiguous, because torch's float64 kernels misread some strides."""
    if tensor is None or not tensor.is_floating_point():
        return tensor
    return tensor.to(torch.float64, memory_format=torch.contiguous_format)


def check_public_function(problem, rng):
    """The op's public function, on views."""
    name, arguments, options = _make_arguments(problem, rng)
    call, reference_call = (
        Call(name, *arguments, **options),
        Call(name, *map(_to_dense_float64, arguments), **options),
    )
    if name == "batch_norm":
        call.input_indices = reference_call.input_indices = [0, 3, 4]
    dispatch.clear()  # A plan keeps its instruction set.
    with fastcnn.use_backend("cpu"), memory.poison_allocations() as assert_guards_intact:
        actual = run_forward_backward(call.bind_fastcnn("cpu"), call.make_inputs("cpu"))
        assert_guards_intact()
    expected = [tensor.float() for tensor in reference_call.run_reference()]
    if name == "batch_norm":
        # The weight's gradient can cancel to nothing, and leave the float32 rounding of its terms.
        normalised = nn.functional.batch_norm(*reference_call.args[:3], **options)
        rounding = FLOAT32_UNIT_ROUNDOFF * (make_grad_output(normalised) * normalised).abs().sum(
            (0, 2, 3)
        )
        actual[2] = torch.where((actual[2] - expected[2]).abs() <= rounding, expected[2], actual[2])
    assert_close(actual, expected)
    (plan,) = dispatch.plans()
    return {name for names in plan.kernel_names for name in names.split(" & ")}
