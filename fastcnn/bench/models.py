"""Whole models written in plain torch, which the fastcnn implementation passes to `accelerate`."""

import os
import pkgutil
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .. import networks
from ..capture import accelerate
from . import architectures, zoo

DEFAULT_BATCH_SIZE = 16
_DEFAULT_RECIPE = networks.Network((), optimizer="sgd", lr=0.01)


def check_model_name(net: str) -> None:
    known_names = [*zoo.MODELS, *networks.TUTORIAL]
    if net not in known_names and ":" not in net and not net.startswith(architectures.PREFIX):
        raise ValueError(
            f"net must be timm/NAME, MODULE:FACTORY or one of {', '.join(known_names)}, not {net!r}"
        )


def get_recipe(net: str) -> networks.Network:
    return networks.TUTORIAL.get(net, _DEFAULT_RECIPE)


def _format_case(net: str, batch_size: int, image: networks.Shape) -> str:
    return f"model:{'x'.join(map(str, (batch_size, *image)))},net={net}"


def make_suites(batch_size: int | None) -> dict[str, list[str]]:
    return {
        "handwritten": [
            _format_case(name, batch_size or net.batch_size, net.image)
            for name, net in networks.TUTORIAL.items()
        ],
        "models": [
            _format_case(name, batch_size or DEFAULT_BATCH_SIZE, spec.image) + mode
            for name, spec in zoo.MODELS.items()
            for mode in ("", ",infer")
        ],
    }


def build_model(nn: ModuleType, shape: tuple[int, ...], net: str) -> torch.nn.Module:
    if net.startswith(architectures.PREFIX):
        return architectures.build_model(net, is_accelerated=nn is not torch.nn)
    model: torch.nn.Module
    if net in networks.TUTORIAL:
        model = zoo.Handwritten(networks.TUTORIAL[net], shape[1:])
    else:
        model = zoo.MODELS[net].build() if net in zoo.MODELS else _call_factory(net)
    return model if nn is torch.nn else accelerate(model)


def _call_factory(factory: str) -> torch.nn.Module:
    if os.getcwd() not in sys.path:  # As under `python -m`.
        sys.path.append(os.getcwd())
    model = pkgutil.resolve_name(factory)()
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"{factory}() must return a torch.nn.Module, not {type(model).__name__}")
    return model


def get_first_tensor(output: Any) -> Tensor:
    """Returns the first tensor in a model's output, which may be nested in tuples and dicts."""
    while not isinstance(output, Tensor):
        output = next(iter(output.values())) if isinstance(output, Mapping) else output[0]
    return output


def make_loss(cross_entropy: torch.nn.Module) -> Callable[[Any, Tensor], Tensor]:
    """The loss is cross-entropy for logits of 10 or more classes, and otherwise the mean square."""

    def compute_loss(output: Any, target: Tensor) -> Tensor:
        y = get_first_tensor(output)
        return cross_entropy(y, target) if y.dim() == 2 and y.shape[1] >= 10 else y.square().mean()

    return compute_loss


def set_batch_norms_to_training(model: torch.nn.Module) -> list[torch.nn.BatchNorm2d]:
    batch_norms = [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    return [batch_norm.train() for batch_norm in batch_norms]


@torch.no_grad()
def calibrate_batch_norms(model: torch.nn.Module, x: Tensor) -> None:
    """Sets the running statistics from `x`. With the initial ones, activations become denormal."""
    for batch_norm in set_batch_norms_to_training(model.eval()):
        batch_norm.momentum = 1.0
    model(x if len(x) > 1 else torch.cat([x, torch.randn_like(x)]))
