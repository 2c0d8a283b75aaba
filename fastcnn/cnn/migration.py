"""Upgrades the contents of a saved file from an older format to the current one."""

from typing import Any

import torch


def migrate(contents: dict[str, Any], version: int) -> None:
    """Modifies `contents`, which was read from a file of format `version`, in place."""
    if version < 2:
        _migrate_from_format_1(contents)
    if version < 3:
        _migrate_from_format_2(contents)


def _migrate_from_format_2(contents: dict[str, Any]) -> None:
    contents["backbone"] = contents["preprocessing"]["input_dtype"] = None
    if (training := contents.get("training")) is not None:
        training["history"] = [(*epoch, {}) for epoch in training["history"]]
        training["user_generators"] = []


def _migrate_from_format_1(contents: dict[str, Any]) -> None:
    contents["preprocessing"] |= {"pixel_range": None, "quantize_deep_files": True}
    # Format 1 trained on regression targets as they were given.
    is_trained_regression = contents["task"] == "regression" and contents["epochs_trained"] > 0
    contents["targets"] = {"pixel_range": None, "layout": "NCHW"} if is_trained_regression else None
    contents["has_misleading_indices"] = False
    if "training" not in contents:
        return
    training = contents["training"]
    groups = training["optimizer"]["param_groups"]
    # The history has the first group's initial rate. Assume that all groups decayed alike.
    _, _, _, initial_lr = training["history"][0]
    current_lr = float(groups[0]["lr"])
    decay = current_lr / initial_lr if current_lr and initial_lr else 1
    # Only torch's optimizers are known to keep no running state in their parameter groups.
    is_from_torch = hasattr(torch.optim, training["settings"]["optimizer"])
    training["initial_groups"] = [
        (group if is_from_torch else {}) | {"lr": float(group["lr"]) / decay} for group in groups
    ]
    training["initial_scheduler"] = None
    training["generators"] = []
