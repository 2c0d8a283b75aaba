"""Calls of fastcnn.nn.functional, and their comparison with stock torch."""

import torch
from torch import Tensor

import fastcnn.nn.functional as F

from . import memory, torch_functional

RELATIVE_TOLERANCES = {torch.float16: 3e-3, torch.bfloat16: 2.4e-2, torch.float64: 1e-12}


def make_integers(*shape):
    """Small integers: rounding cannot flip a ReLU mask or an argmax, and ties are frequent."""
    return torch.randint(-2, 3, shape).float()


def to_channels_last(images):
    return images.to(memory_format=torch.channels_last)


def copy_to_device(value, device):
    """A copy with the same strides and offset, whatever they are."""
    if not isinstance(value, Tensor):
        return value
    count = value.untyped_storage().nbytes() // value.element_size()
    storage = value.detach().as_strided((count,), (1,), 0).to(device, copy=True)
    copy = storage.as_strided(value.shape, value.stride(), value.storage_offset())
    return copy.requires_grad_(value.requires_grad)


def assert_close(actual, expected):
    """Compares tensors or sequences of them, relative to each one's largest finite value."""
    if not isinstance(expected, Tensor | None):
        for pair in zip(actual, expected, strict=True):
            assert_close(*pair)
    elif expected is None or not expected.is_floating_point() or not expected.numel():
        torch.testing.assert_close(actual, expected, check_device=False)
    else:
        scale = max(1.0, float(expected.detach().abs().nan_to_num(0, 0, 0).max()))
        bound = RELATIVE_TOLERANCES.get(expected.dtype, 1e-5) * scale
        options = {"rtol": 0, "atol": bound, "equal_nan": True, "check_device": False}
        torch.testing.assert_close(actual, expected, **options)


def assert_same_bits(actual, expected):
    assert memory.find_differing_indices(actual, expected) == []


class Call:
    """A function's name and arguments, on the CPU. Floating-point tensors are differentiated,
    except for the loss's target and class weights."""

    def __init__(self, name, *args, **options):
        self.name, self.args, self.options = name, args, options
        candidates = args[:1] if name == "cross_entropy" else args
        self.input_indices = [
            index
            for index, value in enumerate(candidates)
            if isinstance(value, Tensor) and value.is_floating_point()
        ]

    def __repr__(self):
        def format_value(value):
            return "x".join(map(str, value.shape)) if isinstance(value, Tensor) else str(value)

        options = (f"{name}={format_value(value)}" for name, value in self.options.items())
        return "-".join([self.name, *map(format_value, self.args), *options]).replace(" ", "")

    def make_inputs(self, device):
        return [
            copy_to_device(self.args[index], device).requires_grad_()
            for index in self.input_indices
        ]

    def bind(self, namespace, device):
        """The call as a function of `make_inputs()`. `namespace` is `F` or `torch_functional`."""
        target, input_indices = getattr(namespace, self.name), self.input_indices
        args = [copy_to_device(value, device) for value in self.args]
        options = {name: copy_to_device(value, device) for name, value in self.options.items()}

        def run(*inputs):
            arguments = list(args)
            for index, tensor in zip(input_indices, inputs, strict=True):
                arguments[index] = tensor
            return target(*arguments, **options)

        return run

    def bind_fastcnn(self, device):
        return self.bind(F, device)

    def bind_reference(self, device="cpu"):
        return self.bind(torch_functional, device)

    def run_reference(self):
        return run_forward_backward(self.bind_reference(), self.make_inputs("cpu"))

    def check(self, device, grad=None):
        """Compares values and gradients with torch on the CPU, and strides with torch on `device`.

        Returns fastcnn's output and gradients.
        """
        inputs = self.make_inputs(device)
        actual = run_forward_backward(self.bind_fastcnn(device), inputs, grad)
        assert_close(
            actual, run_forward_backward(self.bind_reference(), self.make_inputs("cpu"), grad)
        )
        assert actual[0].stride() == self.bind_reference(device)(*inputs).stride()
        assert_same_bits(inputs, self.make_inputs(device))
        with torch.no_grad():
            assert_close(self.bind_fastcnn(device)(*inputs), actual[0])
        return actual


def make_grad_output(output):
    """A `grad_output` of small integers, made without the random generator or a copy."""
    flat = (torch.arange(output.numel(), device=output.device) + 1) * 7 % 5 - 1
    return flat.view(output.shape).to(output.dtype) * 2


def run_forward_backward(function, inputs, grad=None):
    """The output, then each input's gradient."""
    output = function(*inputs)
    if not output.requires_grad:
        return [output]
    grad = make_grad_output(output) if grad is None else copy_to_device(grad, output.device)
    return [output, *torch.autograd.grad(output, inputs, grad)]


def list_sample_calls():
    """One call per kind of kernel. Tests share them, so that a GPU compiles them once."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        x, w, b = make_integers(3, 2, 8, 9), make_integers(4, 2, 3, 3), make_integers(4)
        rows, matrix = make_integers(5, 7), make_integers(4, 7)
    scale, shift = torch.tensor([2.0, -1]), torch.tensor([0.5, 0.25])
    return [
        Call("conv2d", x, w, b, padding=1),
        Call("conv2d_relu", to_channels_last(x), w, None, stride=2),
        Call("conv2d_relu_pool", x, w, b),
        Call("conv2d_relu_pool", to_channels_last(x), to_channels_last(w), b, pool="avg"),
        Call("max_pool2d", x, 3, 2, 1),
        Call("avg_pool2d", to_channels_last(x), 2),
        Call("adaptive_avg_pool2d", x, 1),
        Call("linear", rows, matrix, None),
        Call("linear_relu", rows, matrix, b),
        Call("cross_entropy", rows, torch.tensor([0, 6, -100, 3, 3]), label_smoothing=0.1),
        Call("batch_norm_relu", x, None, None, scale, shift, True),
    ]
