"""The `metrics` argument of `fit` and `evaluate`: objects with torchmetrics' interface."""

import copy
import re
from typing import Any

import torch
from torch import Tensor

from .checkpoint import to_python
from .criterion import Criterion

_WORD_BOUNDARY = re.compile(r"(?<=[a-z0-9])(?=[A-Z][a-z])|(?<=[a-z]{2})(?=[A-Z])")


def parse_metrics(metrics: Any) -> dict[str, Any]:
    """Takes a metric, a list, a dict or a MetricCollection. Returns the metrics by name."""
    if hasattr(metrics, "items"):
        pairs = [(str(name), metric) for name, metric in metrics.items()]
    else:
        items = metrics if isinstance(metrics, list | tuple) else [metrics]
        # Accuracy is always reported.
        items = [m for m in items if m is not None and not (isinstance(m, str) and m == "accuracy")]
        pairs = [
            (_WORD_BOUNDARY.sub("_", type(metric).__name__).lower(), metric) for metric in items
        ]
    for _, metric in pairs:
        methods = (getattr(metric, name, None) for name in ("update", "compute", "reset"))
        if isinstance(metric, type) or not all(map(callable, methods)):
            raise TypeError(
                "metrics= takes torchmetrics objects, such as torchmetrics.AUROC('binary'), "
                f"not {metric!r}"
            )
    if len(dict(pairs)) < len(pairs):
        raise ValueError("metrics= has two metrics of one class: name them in a dict")
    return dict(pairs)


class UserMetrics:
    """Copies of the metrics, for one pass over the data."""

    def __init__(
        self, metrics: dict[str, Any], criterion: Criterion, device: torch.device, is_sharded: bool
    ) -> None:
        """If `is_sharded`, `compute` is a collective call that merges the ranks' states."""
        # One at a time, since the metrics of a MetricCollection may share their state.
        self._metrics = {name: copy.deepcopy(metric) for name, metric in metrics.items()}
        self._criterion = criterion
        for metric in self._metrics.values():
            if isinstance(metric, torch.nn.Module):
                for part in metric.to(device).modules():
                    if not is_sharded:
                        vars(part)["distributed_available_fn"] = lambda: False
            metric.reset()

    def update(self, outputs: Tensor, targets: Tensor) -> None:
        if not self._metrics:
            return
        criterion = self._criterion
        if criterion.task == "classification":
            outputs = outputs.softmax(1)
        elif criterion.applies_sigmoid:
            is_single_output = criterion.classifies and not criterion.is_multi_label
            outputs = (outputs[:, 0] if is_single_output else outputs).sigmoid()
        targets = targets.long() if criterion.classifies else targets.to(outputs.dtype)
        for metric in self._metrics.values():
            metric.update(outputs.contiguous(), targets.contiguous())

    def compute(self) -> dict[str, Any]:
        """Returns numbers, or lists of them. A metric that gives a dict adds each of its keys."""
        values: dict[str, Any] = {}
        for name, metric in self._metrics.items():
            result = metric.compute()
            values |= (
                {f"{name}_{key}": to_python(value) for key, value in result.items()}
                if isinstance(result, dict)
                else {name: to_python(result)}
            )
        return values
