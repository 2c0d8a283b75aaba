"""Real models against float64, with a tolerance derived from float32 torch's own error."""

import copy
import importlib

import pytest
import torch
from torch import nn

import fastcnn
from fastcnn.bench import models, zoo
from fastcnn.bench.verify import BASELINE_ERROR_FACTOR

from .support import make_images

slow = pytest.mark.slow


def load_timm_model():
    return importlib.import_module("timm").create_model("resnet18.a1_in1k", pretrained=True)


def load_hugging_face_model():
    classifier = importlib.import_module("transformers").ResNetForImageClassification
    return classifier.from_pretrained("microsoft/resnet-50")


def make_case(name, shape=(4, 3, 32, 32), required_package=None, build=None, marks=slow):
    return pytest.param(
        build or zoo.MODELS[name].build, shape, required_package, id=name, marks=marks
    )


CASES = [
    make_case("unet", (2, 3, 8, 8), marks=()),
    make_case("dcgan", (4, 100, 1, 1), build=lambda: zoo.DCGAN(16), marks=()),
    make_case("dqn", (1, 4, 84, 84), marks=()),
    make_case("resnet18", required_package="torchvision", marks=()),
    make_case("alexnet", (2, 3, 63, 63), "torchvision"),
    *(
        make_case(name, required_package="torchvision")
        for name in (
            *("vgg11_bn", "squeezenet1_1", "mobilenet_v2"),
            *("densenet121", "googlenet", "efficientnet_b0"),
        )
    ),
    make_case("timm-resnet18", required_package="timm", build=load_timm_model),
    make_case("hf-resnet50", required_package="transformers", build=load_hugging_face_model),
]


def compute_results(model, x):
    """The output, the gradients, the running statistics, and then the output in eval mode."""
    # Dropout stays off, as each model would draw its own bits.
    models.set_batch_norms_to_training(model.eval())
    y = models.get_first_tensor(model(x))
    parameters = dict(model.named_parameters())
    gradients = torch.autograd.grad(y, list(parameters.values()), make_images(*y.shape).to(y))
    with torch.no_grad():
        inferred = models.get_first_tensor(model.eval()(x))
    tensors = {"output": y, "eval output": inferred, **dict(model.named_buffers())}
    tensors |= {f"{name}.grad": grad for name, grad in zip(parameters, gradients, strict=True)}
    return {name: tensor.detach().double() for name, tensor in tensors.items()}


def assert_as_accurate_as_torch(baseline_model, optimized, x):
    """Compares each parameter's gradient, each buffer and each output separately."""
    reference = compute_results(copy.deepcopy(baseline_model).double(), x.double())
    actual, baseline = compute_results(optimized, x), compute_results(baseline_model, x)
    excesses = {}
    for name, expected in reference.items():
        limit = max(
            1e-5 * expected.norm(), BASELINE_ERROR_FACTOR * (baseline[name] - expected).norm()
        )
        if not (error := (actual[name] - expected).norm()) <= limit:
            excesses[name] = float(error / limit)
    assert not excesses


@pytest.mark.parametrize(("build", "shape", "required_package"), CASES)
def test_real_model(build, shape, required_package):
    if required_package:
        pytest.importorskip(required_package)
    baseline_model, x = build(), make_images(*shape)
    optimized = fastcnn.accelerate(copy.deepcopy(baseline_model))
    assert_as_accurate_as_torch(baseline_model, optimized, x)

    report = fastcnn.explain(optimized.train(), x)
    assert not report.uncaptured
    fused = [step for chain in report.chains for step in chain.steps.split(" + ")]
    kinds = {"conv": nn.Conv2d, "conv_transpose": nn.ConvTranspose2d, "norm": nn.BatchNorm2d}
    for name, kind in kinds.items():
        assert fused.count(name) == sum(
            isinstance(module, kind) for module in baseline_model.modules()
        )
    activations = ("relu", "relu_", "hardtanh", "leaky_relu", "silu")
    assert not any(report.left[name] for name in activations)
