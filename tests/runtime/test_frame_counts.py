"""The Python function calls in one warm call. Native kernels, CPU or CUDA, add none."""

import pytest
import torch
import torchvision

import fastcnn
from fastcnn import networks, nn
from tests.support.plans import list_called_files

LENET = networks.TUTORIAL["lenet"]
# Each has a factory, an image, and the limits for forward plus backward and for inference.
MODELS = {
    "lenet": (lambda: LENET.build(nn), (1, 28, 28), 45, 15),
    "lenet behind other layers": (
        lambda: nn.Sequential(nn.ReLU(), nn.ZeroPad2d(2), *LENET.build(nn)),
        (1, 24, 24),
        70,
        35,
    ),
    "accelerated lenet": (lambda: fastcnn.accelerate(LENET.build(torch.nn)), (1, 28, 28), 80, 50),
    "resnet18": (lambda: fastcnn.accelerate(torchvision.models.resnet18()), (3, 64, 64), 200, 60),
    "resnet50": (lambda: fastcnn.accelerate(torchvision.models.resnet50()), (3, 64, 64), 400, 60),
}


def count_frames(function):
    """Excludes the frame of `function` itself."""
    return len(list_called_files(function)) - 1


@pytest.mark.parametrize("name", MODELS)
def test_frames_of_a_warm_call(name):
    make_model, image, max_training_frames, max_inference_frames = MODELS[name]
    model, x = make_model(), torch.randn(4, *image)
    assert count_frames(lambda: model(x).sum().backward()) <= max_training_frames
    assert type(model(x).grad_fn).__name__ == "ExecutionPlanFunctionBackward"
    model.eval()
    with torch.no_grad():
        assert count_frames(lambda: model(x)) <= max_inference_frames
