"""Tells signals (N, C, L) from grayscale images (N, H, W), which have as many axes."""

from collections.abc import Callable

import torch
from torch import nn

from .. import torch_private
from ..data import arrays
from .contexts import use_mode

Shape = tuple[int, ...]

_SIGNAL_LAYERS = nn.Conv1d, nn.ConvTranspose1d, nn.RNNBase


def make_signal_detector(
    module: nn.Module | None, input_shape: Shape | None, layout: str | None
) -> Callable[[Shape], str | None]:
    """Returns a function that gives a batch shape's signal layout, or None for images."""
    if input_shape is None:
        is_signal_net = module and any(isinstance(m, _SIGNAL_LAYERS) for m in module.modules())
    else:
        is_signal_net = len(input_shape) == 2
    layouts: list[str | None] = []  # The first batch decides.

    def detect_layout(shape: Shape) -> str | None:
        if not is_signal_net or layout in arrays.SIGNAL_LAYOUTS or len(shape) not in (2, 3):
            return None
        candidates = ["NLC", "NCL"] if layout == "NHWC" else ["NCL", "NLC"]
        if not layouts:
            layouts.append(_select_layout(module, input_shape, shape, candidates))
        return layouts[0]

    return detect_layout


def _select_layout(
    module: nn.Module | None, input_shape: Shape | None, shape: Shape, candidates: list[str]
) -> str | None:
    def is_accepted(layout: str) -> bool:
        example_shape = arrays.get_channels_first_shape(shape, layout)[1:]
        if input_shape is not None:
            return example_shape[0] == input_shape[0]
        assert module is not None
        try:
            with use_mode(module, training=False):
                x = next(p for p in module.parameters())
                torch_private.plain_call(
                    module, torch.zeros(2, *example_shape).to(x.device, x.dtype)
                )
        except (RuntimeError, ValueError, AssertionError):
            return False
        return True

    # A module with 1-D layers may still take images, and reshape them itself.
    if input_shape is None and len(shape) == 3 and is_accepted("NCHW"):
        return None
    return next(filter(is_accepted, candidates), candidates[0])
