"""torch's own OpInfo and ModuleInfo samples. test_torch_samples.py runs this in its own process."""

import copy
import re

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import ModuleErrorEnum, module_db

import fastcnn
import fastcnn.nn.functional as F
from tests.support.calls import Call, assert_close, run_forward_backward

FUNCTIONS = ["conv2d", "max_pool2d", "avg_pool2d", "adaptive_avg_pool2d", "linear", "cross_entropy"]
FUNCTIONS += ["batch_norm"]
MODULES = ["Conv2d", "MaxPool2d", "AvgPool2d", "AdaptiveAvgPool2d", "Linear", "CrossEntropyLoss"]
MODULES += ["BatchNorm2d"]
OP_INFO = {info.name.removeprefix("nn.functional."): info for info in reversed(op_db)}
MODULE_INFO = {info.name.removeprefix("nn."): info for info in module_db}
SETTINGS = {"device": "cpu", "dtype": torch.float32, "requires_grad": False, "training": True}


@pytest.fixture
def runs_kernels():
    fastcnn.dispatch.clear()
    yield
    names = [name for plan in fastcnn.dispatch.plans() for name in plan.kernel_names]
    assert any(name.startswith("cpu/") for name in names)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_samples(runs_kernels, name):
    for sample in OP_INFO[name].sample_inputs("cpu", torch.float32):
        options = sample.kwargs | ({"return_indices": False} if name == "max_pool2d" else {})
        args = sample.args
        if name == "batch_norm":  # By name, the running statistics are not differentiated.
            options |= dict(zip(("running_mean", "running_var"), args, strict=False))
            options |= dict(zip(("weight", "bias"), args[2:], strict=False))
            args = ()
        Call(name, sample.input, *args, **options).check("cpu")


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if OP_INFO[name].error_inputs_func])
def test_function_errors(name):
    for error in OP_INFO[name].error_inputs("cpu"):
        sample = error.sample_input
        with pytest.raises(error.error_type, match=error.error_regex or None):
            getattr(F, name)(sample.input, *sample.args, **sample.kwargs)


def build_module(namespace, name, arguments):
    torch.manual_seed(0)
    return getattr(namespace, name)(
        *copy.deepcopy(arguments.args), **copy.deepcopy(arguments.kwargs)
    )


def run_module(namespace, name, sample):
    module = build_module(namespace, name, sample.constructor_input)
    given = sample.forward_input
    others, options = given.args[1:], dict(given.kwargs)
    x = (given.args[0] if given.args else options.pop("input")).detach().requires_grad_()

    def function(*_):
        output = module(x, *others, **options)
        return output[0] if isinstance(output, tuple) else output

    return run_forward_backward(function, [x, *module.parameters()])


@pytest.mark.parametrize("name", MODULES)
def test_module_samples(runs_kernels, name):
    info = MODULE_INFO[name]
    for sample in info.module_inputs_func(info, **SETTINGS):
        assert_close(run_module(fastcnn.nn, name, sample), run_module(torch.nn, name, sample))


@pytest.mark.parametrize("name", [n for n in MODULES if MODULE_INFO[n].module_error_inputs_func])
def test_module_errors(name):
    info = MODULE_INFO[name]
    for error in info.module_error_inputs_func(info, **SETTINGS):
        sample = error.module_error_input
        with pytest.raises(error.error_type, match=re.compile(error.error_regex)):
            module = build_module(fastcnn.nn, name, sample.constructor_input)
            if error.error_on == ModuleErrorEnum.FORWARD_ERROR:
                module(*sample.forward_input.args, **sample.forward_input.kwargs)
