"""The computations that `write_fixtures.py` records and that the tests repeat."""

from pathlib import Path

import numpy as np
import torch

FIXTURE_DIRECTORY = Path(__file__).with_name("fixtures")
CHECKPOINT_EPOCH = 2
FINAL_EPOCH = 4


def make_values(*shape):
    """Returns float32 values in [-1, 1) that do not depend on a random number generator."""
    indices = torch.arange(torch.Size(shape).numel())
    return ((indices * indices * 31 + indices * 7919) % 1009 / 504.5 - 1).view(shape)


def make_dataset():
    images = ((make_values(40, 3, 8, 8) + 1) * 127.5).byte()
    return images, ["ant", "bee", "cat", "ant"] * 10


def make_deep_dataset():
    """Returns 12-bit images with values from 100 to 4000, and their labels."""
    images, labels = make_dataset()
    return images[:, 0].int() * 3900 // int(images[:, 0].max()) + 100, labels


def fit_with_checkpoint(net, checkpoint, **options):
    return net.fit(
        *make_dataset(),
        epochs=FINAL_EPOCH,
        batch_size=8,
        lr=0.01,
        scheduler=lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5),
        validation=0.2,
        early_stopping=9,
        checkpoint=checkpoint,
        verbose=False,
        **options,
    )


def fit_binary_net(net, epochs, **options):
    """Uses the entries that format 3 added: a sigmoid task, a metric and a user's generator."""
    images, labels = make_dataset()
    generator = np.random.default_rng(0)
    options |= {"metrics": MeanTarget(), "class_weight": "balanced", "verbose": False}
    options["augment"] = lambda batch: batch + generator.random()
    return net.fit(images, np.array(labels) == "ant", epochs=epochs, **options)


class MeanTarget:
    def reset(self):
        self.targets = []

    def update(self, _, targets):
        self.targets.append(targets)

    def compute(self):
        return torch.cat(self.targets).float().mean()


def get_fit_results(net, history):
    losses = {name: torch.tensor(history.history[name]) for name in ("loss", "val_loss")}
    return dict(net.module.state_dict()) | losses


def predict_probabilities(net):
    return {"probabilities": torch.as_tensor(net.predict_proba(make_dataset()[0][:4]))}


def make_inputs(name):
    """Returns the arguments for the module or exported program `name`."""
    if name == "CrossEntropyLoss":
        return make_values(2, 3), torch.tensor([2, 0])
    images = make_values(2, 3, 8, 8)
    return (images, torch.tensor([2, 0])) if name.startswith("export") else (images,)


def run_forward_and_backward(module, name):
    """Returns the output, every gradient and the updated buffers of one call."""
    x, *other_inputs = make_inputs(name)
    output = module(x.requires_grad_(), *other_inputs)
    leaves = {"input": x} | dict(module.named_parameters())
    gradients = torch.autograd.grad(output, list(leaves.values()), make_values(*output.shape))
    results = {f"grad_{key}": gradient for key, gradient in zip(leaves, gradients, strict=True)}
    results |= {"output": output} | dict(module.named_buffers())
    return {key: value.detach().clone() for key, value in results.items()}
