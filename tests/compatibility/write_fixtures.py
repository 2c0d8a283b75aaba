"""Wrote the fixtures at commit 6671c55: `python -m tests.compatibility.write_fixtures`.

The fixtures represent files that users already have, so do not regenerate them with later code.
"""

import shutil
import tempfile
from pathlib import Path

import safetensors.torch
import torch

import fastcnn
from fastcnn import layers, nn

from . import scenarios
from .scenarios import FIXTURE_DIRECTORY


def write_model_files():
    architecture = [
        layers.Conv(4, 3, padding=1, bias=False),
        layers.BatchNorm(activation="relu"),
        layers.MaxPool(),
        layers.Dense(3),
    ]
    net = fastcnn.CNN(architecture, normalize=True, seed=0, device="cpu")
    with tempfile.TemporaryDirectory() as directory:
        checkpoint = Path(directory, "checkpoint")

        def copy_checkpoint(net, history):
            # Callbacks run before the current epoch's checkpoint is written.
            if len(history) == scenarios.CHECKPOINT_EPOCH + 1:
                shutil.copyfile(checkpoint, FIXTURE_DIRECTORY / "format-1-checkpoint.safetensors")

        history = scenarios.fit_with_checkpoint(net, checkpoint, callbacks=copy_checkpoint)
    net.save(FIXTURE_DIRECTORY / "format-1-trained.safetensors")
    return {
        "checkpoint": scenarios.get_fit_results(net, history),
        "trained": scenarios.predict_probabilities(net),
    }


def build_classifier(library):
    return library.Sequential(
        library.Conv2d(3, 4, 3, padding=1),
        library.ReLU(),
        library.MaxPool2d(2),
        library.ConvTranspose2d(4, 4, 2, stride=2, bias=False),
        library.BatchNorm2d(4),
        library.LeakyReLU(0.1),
        library.AvgPool2d(2),
        library.MaxPool2d(3, stride=1, padding=1),
        library.AdaptiveAvgPool2d(2),
        library.Flatten(),
        library.Linear(16, 3),
    )


def write_pickles():
    single_layers = [
        nn.AdaptiveAvgPool2d((2, 3)),
        nn.AvgPool2d(3, 2, 1, count_include_pad=False),
        nn.BatchNorm2d(3),
        nn.Conv2d(3, 2, 3, padding=1, padding_mode="reflect"),
        nn.ConvReLU2d(3, 2, 3, stride=2),
        nn.ConvTranspose2d(3, 1, 3),
        nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 3.0]), label_smoothing=0.1),
        nn.Dropout(0.25).eval(),
        nn.Linear(8, 2),
        nn.MaxPool2d(3, 2, ceil_mode=True),
        nn.SumPool2d(2),
        build_classifier(nn),
    ]
    modules = {type(module).__name__: module for module in single_layers}
    modules["accelerated"] = fastcnn.accelerate(build_classifier(torch.nn))
    for name, module in modules.items():
        scenarios.run_forward_and_backward(module, name)
    torch.save(modules, FIXTURE_DIRECTORY / "modules.pt")
    return {name: scenarios.run_forward_and_backward(modules[name], name) for name in modules}


class ClassifierLoss(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.classifier = build_classifier(nn)
        self.loss = nn.CrossEntropyLoss(reduction="none")

    def forward(self, x, target):
        return self.loss(self.classifier(x), target)


def write_program(module, name, inputs):
    program = torch.export.export(module, inputs)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It contains absolute paths.
    torch.export.save(program, FIXTURE_DIRECTORY / f"{name}.pt2")
    return program.module()


def write_programs():
    results = {}
    for name, training in (("export-training", True), ("export-eval", False)):
        with torch.set_grad_enabled(training):
            module = ClassifierLoss().train(training)
            exported = write_program(module, name, scenarios.make_inputs(name))
        results[name] = scenarios.run_forward_and_backward(exported, name)
    write_program(nn.Dropout(0.25), "export-dropout", (torch.ones(2, 500, requires_grad=True),))
    return results


def write_schemas():
    schemas = sorted(str(s) for s in torch._C._jit_get_all_schemas() if "fastcnn::" in s.name)
    (FIXTURE_DIRECTORY / "schemas.txt").write_text("".join(f"{schema}\n" for schema in schemas))


if __name__ == "__main__":
    torch.manual_seed(0)
    results = write_model_files() | write_pickles() | write_programs()
    tensors = {
        f"{name}/{key}": tensor.contiguous()
        for name, outputs in results.items()
        for key, tensor in outputs.items()
    }
    safetensors.torch.save_file(tensors, FIXTURE_DIRECTORY / "expected.safetensors")
    write_schemas()
