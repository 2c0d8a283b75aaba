"""Random convolutional architectures from timm, each at a size that keeps its benchmark short."""

import copy
import functools
import importlib
import itertools
import random
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..capture.cache import Session
from ..capture.model import Accelerator, attach_all

PREFIX = "timm/"  # Of a case's `net`.
# The modules of `timm.models` whose architectures have no self-attention.
FAMILIES = """
    byobnet convmixer convnext cspnet densenet dla dpn efficientnet fasternet focalnet ghostnet
    hardcorenas hgnet hrnet inception_next inception_resnet_v2 inception_v3 inception_v4 mambaout
    mobilenetv3 nasnet nfnet pnasnet rdnet regnet repghost repvit res2net resnest resnet resnetv2
    rexnet selecsls senet sknet starnet tresnet vgg vovnet xception xception_aligned
""".split()  # noqa: SIM905

BATCH_SIZE = 8
IMAGE_SIZES = 128, 96, 64  # A model takes the first that is within the limits.
# Of one image. The first two bound the time of a step, and the last two that of the setup.
MAX_MULTIPLY_ADDS = 350_000_000
MAX_CONV_OUTPUT_ELEMENTS = 2_000_000
MAX_PARAMETER_COUNT = 30_000_000
MAX_MODULE_COUNT = 700


def _create_model(name: str) -> nn.Module:
    model: nn.Module = importlib.import_module("timm").create_model(name, num_classes=10)
    return model


@functools.lru_cache(maxsize=1)
def _get_prototype(name: str) -> tuple[nn.Module, Session]:
    return _create_model(name), Session()


def build_model(net: str, is_accelerated: bool) -> nn.Module:
    """A case needs seven instances. They share one initialization, and their captured graphs."""
    prototype, session = _get_prototype(net.removeprefix(PREFIX))
    model = copy.deepcopy(prototype)
    if is_accelerated:
        attach_all(model, session, Accelerator)
    return model


@torch.no_grad()
def _is_within_limits(model: nn.Module, image_size: int) -> bool:
    multiply_adds = element_count = 0

    def count_layer(layer: Any, _: object, y: Tensor) -> None:
        nonlocal multiply_adds, element_count
        multiply_adds += y.numel() * layer.weight[0].numel()
        element_count += y.numel()

    layers = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
    handles = [layer.register_forward_hook(count_layer) for layer in layers]
    try:
        model(torch.zeros(1, 3, image_size, image_size))
    except (RuntimeError, AssertionError):  # The architecture does not take this size.
        return False
    finally:
        for handle in handles:
            handle.remove()
    return multiply_adds <= MAX_MULTIPLY_ADDS and element_count <= MAX_CONV_OUTPUT_ELEMENTS


def _select_image_size(name: str) -> int | None:
    with torch.device("meta"):
        model = _create_model(name).eval()
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    if parameter_count > MAX_PARAMETER_COUNT or len(list(model.modules())) > MAX_MODULE_COUNT:
        return None
    model.to_empty(device="cpu")
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.detach().zero_()
    return next((size for size in IMAGE_SIZES if _is_within_limits(model, size)), None)


def _shuffle_names(seed: int) -> Iterator[str]:
    """Takes one name from each family in turn, since two families hold a third of all names."""
    timm, generator = importlib.import_module("timm"), random.Random(seed)
    families = [timm.list_models(module=family, exclude_filters="test_*") for family in FAMILIES]
    for names in (*families, families):
        generator.shuffle(names)
    return filter(None, itertools.chain.from_iterable(itertools.zip_longest(*families)))


def draw_cases(count: int, seed: int) -> list[str]:
    """Returns training cases. For one `seed`, a larger `count` only appends cases."""
    descriptions = (
        f"model:{BATCH_SIZE}x3x{size}x{size},net={PREFIX}{name}"
        for name in _shuffle_names(seed)
        if (size := _select_image_size(name))
    )
    return list(itertools.islice(descriptions, count))
