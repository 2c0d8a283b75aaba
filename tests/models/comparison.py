"""Compares one step of a random model on fastcnn with stock torch in float32 and float64."""

import contextlib
import functools

import torch
import torch.nn.functional as F

import fastcnn
from tests.models.generator import generate_cases
from tests.support.threshold import use_launch_threshold

FRONTENDS = ("nn", "accelerate")
# Rounding can flip a ReLU or an argmax for one draw of the data. A fault shows for every draw.
DATA_SEEDS = (0, 1, 2)


def initialize_state(model):
    """Gives every parameter and buffer a value that depends only on torch's seed."""
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            tensor.zero_()
        elif name.endswith("running_var"):
            tensor.copy_(torch.rand(tensor.shape) + 0.5)
        else:
            tensor.copy_(torch.randn(tensor.shape) * tensor[0].numel() ** -0.5)


def make_random_like(tensor):
    """Returns weights for a loss. Their layout becomes that of the incoming gradient."""
    weights = torch.randn(tensor.shape).to(tensor.dtype)
    is_channels_last = torch.rand(()) < 0.3 and tensor.dim() == 4
    return weights.to(memory_format=torch.channels_last) if is_channels_last else weights


def compute_gradients(loss, tensors, **options):
    tensors = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
    if not (loss.requires_grad and tensors):
        return {}
    gradients = torch.autograd.grad(loss, list(tensors.values()), allow_unused=True, **options)
    return {name: g for name, g in zip(tensors, gradients, strict=True) if g is not None}


def run_step(case, model, data_seed, dtype=torch.float32):
    """Returns every tensor that a user can observe in one step, by name."""
    torch.manual_seed(data_seed)
    initialize_state(model)
    model.zero_grad()
    inputs = {f"input {i}": spec.make_tensor(dtype) for i, spec in enumerate(case.inputs)}
    with torch.set_grad_enabled(case.derivative_order > 0):
        outputs = {f"output {i}": y for i, y in enumerate(model(*inputs.values()))}
    observed = inputs | outputs | {f"buffer {name}": b for name, b in model.named_buffers()}
    if case.overwrites_biases:
        for name, tensor in model.state_dict().items():
            if name.endswith("bias"):
                tensor.add_(1)

    torch.manual_seed(data_seed)  # Dropout has advanced the generator by another amount.
    result = outputs["output 0"]
    loss = (result * make_random_like(result)).sum()
    if case.derivative_order > 0 and loss.requires_grad:
        is_second_order = case.derivative_order == 2
        gradients = compute_gradients(
            loss, inputs | outputs, retain_graph=True, create_graph=is_second_order
        )
        observed |= {f"gradient of {name}": g for name, g in gradients.items()}
        if is_second_order:
            penalized = [g for name, g in gradients.items() if name in inputs]
            parameters = dict(model.named_parameters())
            penalized += compute_gradients(loss, parameters, create_graph=True).values()
            loss = loss + sum(g.square().mean() for g in penalized)
        loss.backward()
        observed |= {
            f"gradient of {name}": p.grad
            for name, p in model.named_parameters()
            if p.grad is not None
        }
    return {name: tensor.detach() for name, tensor in observed.items()}


def _make_gradient_strided(module, inputs, output):
    """torch's CPU batch norm backward misreads some dense gradients at batch size 1."""
    if output.requires_grad:
        output.register_hook(lambda g: g if g is None else torch.stack((g, g), -1)[..., 0])
    return output.clone()


def build_reference_model(case):
    model = case.build_model(torch.nn).double()
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d | torch.nn.InstanceNorm2d):
            module.register_forward_hook(_make_gradient_strided)
    return model


def _with_gradient_hook(x, hook):
    alias = torch.ops.aten.alias(x)
    alias.register_hook(lambda g: g if g is None else hook(g))
    return alias


class DocumentedStridesMode(torch.overrides.TorchFunctionMode):
    """Applies to stock torch the two cases of "Gradient strides" in docs/differences.md that
    concern inputs: a global pool, and a convolution at batch size 1."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        is_global_pool = function is F.adaptive_avg_pool2d and args[1] == 1
        is_single_image_conv = function in (F.conv2d, F.conv_transpose2d) and len(args[0]) == 1
        if (is_global_pool or is_single_image_conv) and (x := args[0]).requires_grad:
            # A max-pool, unlike `is_contiguous`, reads the layout as a convolution does.
            if F.max_pool2d(x.detach(), 1).stride() == torch.empty(x.shape).stride():
                x = _with_gradient_hook(x, lambda g: g.clone(memory_format=torch.contiguous_format))
            elif is_global_pool:  # Whether torch expands it depends on its version.
                x = _with_gradient_hook(x, lambda g: g[..., :1, :1].contiguous().expand(g.shape))
            args = x, *args[1:]
        return function(*args, **kwargs or {})


def get_significant_strides(name, tensor):
    """Ops read a gradient's size-1 strides only if it is dense in channels-last and not in NCHW."""
    is_channels_last = tensor.is_contiguous(memory_format=torch.channels_last)
    if not name.startswith("gradient") or (is_channels_last and not tensor.is_contiguous()):
        return tensor.stride()
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def find_stride_errors(actual, stock, documented):
    if actual.keys() != stock.keys():
        return [f"missing or unexpected tensors: {sorted(actual.keys() ^ stock.keys())}"]
    return [
        f"{name} of shape {tuple(tensor.shape)}: "
        f"expected strides {stock[name].stride()}, got {tensor.stride()}"
        for name, tensor in actual.items()
        if get_significant_strides(name, tensor)
        not in [get_significant_strides(name, results[name]) for results in (stock, documented)]
    ]


def find_value_errors(actual, stock, reference):
    """Returns a message, by name, for each tensor that is much less accurate than stock's."""
    norms = {name: float(tensor.double().norm()) for name, tensor in reference.items()}
    # A gradient that cancels to 0, such as a bias's before a batch norm, is all rounding error.
    gradient_scale = max((n for name, n in norms.items() if name.startswith("gradient")), default=0)
    errors = {}
    for name, exact in reference.items():
        error, stock_error = (float((t[name].double() - exact).norm()) for t in (actual, stock))
        floor = 2e-6 * gradient_scale if name.startswith("gradient") else 1e-7
        if not error <= 10 * stock_error + 2e-5 * norms[name] + floor:
            errors[name] = (
                f"{name} of norm {norms[name]:.1e}: error {error:.1e}, stock's {stock_error:.1e}"
            )
    return errors


@functools.lru_cache(maxsize=len(DATA_SEEDS))
def compute_expected(case, data_seed):
    """Returns stock's results, those with the documented gradient strides, and those in float64."""
    stock = run_step(case, case.build_model(torch.nn), data_seed)
    with DocumentedStridesMode():
        documented = run_step(case, case.build_model(torch.nn), data_seed)
    return stock, documented, run_step(case, build_reference_model(case), data_seed, torch.float64)


def draw_valid_case(seed, index):
    """Returns the first candidate that stock torch accepts."""
    for case in generate_cases(seed, index):
        # The error is usually that of an in-place op on a tensor that was saved for backward.
        with contextlib.suppress(RuntimeError):
            stock, _, _ = compute_expected(case, DATA_SEEDS[0])
            if all(tensor.isfinite().all() for tensor in stock.values()):
                return case
    raise AssertionError("generate_cases is infinite")


def find_errors(case, model):
    value_errors = None
    for data_seed in DATA_SEEDS:
        stock, documented, reference = compute_expected(case, data_seed)
        actual = run_step(case, model, data_seed)
        if stride_errors := find_stride_errors(actual, stock, documented):
            return stride_errors
        errors = find_value_errors(actual, stock, reference)
        value_errors = {
            n: e for n, e in errors.items() if value_errors is None or n in value_errors
        }
        if not value_errors:
            break
    return list(value_errors.values())


def check_case(case, frontend):
    """Checks one model with the shipped launch threshold and without one.

    Returns the names of fastcnn's own kernels that ran, for each of the two.
    """
    if frontend == "accelerate":
        torch.compiler.reset()
        model = fastcnn.accelerate(case.build_model(torch.nn))
    else:
        model = case.build_model(fastcnn.nn)
    kernel_names = []
    for is_enabled in (True, False):
        try:
            with use_launch_threshold(is_enabled):
                fastcnn.dispatch.clear()
                errors = find_errors(case, model)
                names = {name for plan in fastcnn.dispatch.plans() for name in plan.kernel_names}
            assert not errors, "\n".join(errors)
        except Exception as error:
            error.add_note(f"{case}\nfrontend: {frontend}, launch threshold: {is_enabled}")
            raise
        kernel_names.append({name for name in names if not name.startswith("torch/")})
    return kernel_names
