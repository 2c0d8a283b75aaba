"""Files written by released versions still open, and give the results recorded with them."""

import shutil

import numpy as np
import pytest
import safetensors.torch
import torch

import fastcnn
from fastcnn import layers, nn

from . import scenarios
from .scenarios import FIXTURE_DIRECTORY

SCHEMAS = (FIXTURE_DIRECTORY / "schemas.txt").read_text().splitlines()
LAYER_NAMES = [
    "AdaptiveAvgPool2d",
    "AvgPool2d",
    "BatchNorm2d",
    "Conv2d",
    "ConvReLU2d",
    "ConvTranspose2d",
    "CrossEntropyLoss",
    "Dropout",
    "Linear",
    "MaxPool2d",
    "Sequential",
    "SumPool2d",
]
PROGRAM_NAMES = ["export-training", "export-eval", "export-dropout"]

requires_export_format = pytest.mark.skipif(
    torch.__version__ < "2.16", reason="torch.export does not load programs from a newer torch"
)


def assert_matches_recording(actual, name):
    recording = safetensors.torch.load_file(FIXTURE_DIRECTORY / "expected.safetensors")
    prefix = f"{name}/"
    expected = {k.removeprefix(prefix): v for k, v in recording.items() if k.startswith(prefix)}
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def load_pickled_module(name):
    return torch.load(FIXTURE_DIRECTORY / "modules.pt", weights_only=False)[name]


def load_program(name):
    return torch.export.load(FIXTURE_DIRECTORY / f"{name}.pt2")


def get_operator_name(schema):
    return schema.removeprefix("fastcnn::").partition("(")[0]


def test_format_1_model_with_every_layer_type():
    net = fastcnn.load(FIXTURE_DIRECTORY / "format-1.safetensors", device="cpu")
    x = (torch.arange(2 * 3 * 12 * 10) * 37 % 256).byte().view(2, 3, 12, 10)
    assert net.classes == ["blue", "grün", "red"]
    assert {type(layer) for layer in net.layers} == set(layers.LAYER_TYPES.values())
    # Computed by torch, in float64.
    expected = [[-5.00993, -0.00672, -10.63454], [-5.11006, -0.00608, -10.60729]]
    np.testing.assert_allclose(np.log(net.predict_proba(x)), expected, atol=1e-4)


def test_format_1_trained_model():
    net = fastcnn.load(FIXTURE_DIRECTORY / "format-1-trained.safetensors", device="cpu")
    assert (net.classes, net.epochs_trained) == (["ant", "bee", "cat"], scenarios.FINAL_EPOCH)
    assert_matches_recording(scenarios.predict_probabilities(net), "trained")


def test_format_1_checkpoint_resumes_to_the_recorded_result(tmp_path):
    checkpoint = shutil.copy(FIXTURE_DIRECTORY / "format-1-checkpoint.safetensors", tmp_path)
    saved = fastcnn.load(checkpoint, device="cpu")
    assert saved.epochs_trained == scenarios.CHECKPOINT_EPOCH
    net = fastcnn.CNN(saved.layers, normalize=True, device="cpu")
    history = scenarios.fit_with_checkpoint(net, checkpoint, resume=True)
    assert_matches_recording(scenarios.get_fit_results(net, history), "checkpoint")


def test_format_2_checkpoint_keeps_its_pixel_range_and_resumes(tmp_path):
    checkpoint = shutil.copy(FIXTURE_DIRECTORY / "format-2-checkpoint.safetensors", tmp_path)
    images, labels = scenarios.make_deep_dataset()
    net = fastcnn.load(checkpoint, device="cpu")
    weight, bias = net.module.state_dict().values()
    expected = torch.nn.functional.linear((images.flatten(1) - 100) / 3900, weight, bias).softmax(1)
    np.testing.assert_allclose(net.predict_proba(images[:1]), expected[:1], atol=1e-6)
    resumed, uninterrupted = (fastcnn.CNN(net.layers, seed=0, device="cpu") for _ in range(2))
    resumed.fit(images, labels, epochs=3, checkpoint=checkpoint, resume=True, verbose=False)
    uninterrupted.fit(images, labels, epochs=3, verbose=False)
    torch.testing.assert_close(resumed.module.state_dict(), uninterrupted.module.state_dict())


def test_format_3_checkpoint_resumes_a_binary_net(tmp_path):
    checkpoint = shutil.copy(FIXTURE_DIRECTORY / "format-3-checkpoint.safetensors", tmp_path)
    saved = fastcnn.load(checkpoint, device="cpu")
    assert (saved.classes, saved.epochs_trained) == ([False, True], 2)
    resumed, uninterrupted = (
        fastcnn.CNN(saved.layers, loss="binary_cross_entropy", seed=0, device="cpu")
        for _ in range(2)
    )
    actual = scenarios.fit_binary_net(resumed, 3, checkpoint=checkpoint, resume=True)
    expected = scenarios.fit_binary_net(uninterrupted, 3)
    torch.testing.assert_close(actual.history, expected.history, rtol=1e-5, atol=1e-6)
    torch.testing.assert_close(resumed.module.state_dict(), uninterrupted.module.state_dict())


@pytest.mark.parametrize("name", LAYER_NAMES)
def test_pickled_layer(name):
    module = load_pickled_module(name)
    assert isinstance(module, getattr(nn, name))
    assert_matches_recording(scenarios.run_forward_and_backward(module, name), name)


def test_pickled_accelerated_model_still_runs_kernels():
    model = load_pickled_module("accelerated")
    fastcnn.dispatch.clear()
    results = scenarios.run_forward_and_backward(model, "accelerated")
    assert_matches_recording(results, "accelerated")
    assert fastcnn.dispatch.plans()


@requires_export_format
@pytest.mark.parametrize("name", ["export-training", "export-eval"])
def test_exported_program(name):
    results = scenarios.run_forward_and_backward(load_program(name).module(), name)
    assert_matches_recording(results, name)


@requires_export_format
def test_exported_dropout():
    x = torch.ones(2, 500, requires_grad=True)
    output = load_program("export-dropout").module()(x)
    assert output.unique().tolist() == pytest.approx([0, 1 / 0.75])
    assert (output == 0).float().mean().item() == pytest.approx(0.25, abs=0.05)
    torch.testing.assert_close(torch.autograd.grad(output.sum(), x)[0], output)


@requires_export_format
def test_exported_programs_use_every_forward_operator():
    targets = {str(n.target) for name in PROGRAM_NAMES for n in load_program(name).graph.nodes}
    names = [name for name in map(get_operator_name, SCHEMAS) if not name.endswith("_backward")]
    assert len(names) == 9
    assert {f"fastcnn.{name}.default" for name in names} <= targets


@pytest.mark.parametrize("schema", SCHEMAS, ids=get_operator_name)
def test_operator_schema_is_unchanged(schema):
    """Exported programs refer to operators and their arguments by name."""
    assert str(getattr(torch.ops.fastcnn, get_operator_name(schema)).default._schema) == schema
