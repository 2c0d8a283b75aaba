"""Builds timm's image classifiers by name."""

import importlib.util
from typing import Any

import torch


def get_backbone_config(name: str) -> Any:
    """Returns timm's `PretrainedCfg`. It reads only timm's registry, never a hub or a path."""
    if importlib.util.find_spec("timm") is None:
        raise ValueError(f"the backbone {name!r} needs timm: pip install timm")
    import timm

    try:
        config = timm.get_pretrained_cfg(name)
    except RuntimeError:  # The architecture exists, but not the tag.
        config = None
    if config is None:
        raise ValueError(f"timm has no model {name!r}: see timm.list_pretrained()")
    return config


def build_backbone(
    name: str, input_shape: tuple[int, ...], class_count: int, pretrained: bool
) -> torch.nn.Module:
    config = get_backbone_config(name)
    import timm

    options: dict[str, Any] = {"img_size": input_shape[1:]} if config.fixed_input_size else {}
    try:
        return timm.create_model(
            name, pretrained, num_classes=class_count, in_chans=input_shape[0], **options
        )
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"timm cannot build {name!r} for {input_shape}: {error}") from error
