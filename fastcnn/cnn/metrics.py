"""Loss and accuracy, and their history over epochs."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Score(NamedTuple):
    """The loss and the accuracy, averaged over examples rather than over batches."""

    loss: float
    accuracy: float | None  # None in regression.

    def __str__(self) -> str:
        accuracy = "" if self.accuracy is None else f"  accuracy {self.accuracy:.4f}"
        return f"loss {self.loss:.4f}{accuracy}"


class Epoch(NamedTuple):
    train: Score  # Accumulated during the epoch, while the weights were being updated.
    validation: Score | None
    seconds: float  # Training time, excluding validation.
    lr: float  # Of the first parameter group, at the start of the epoch.
    metrics: Mapping[str, Any]  # The values of `fit`'s metrics, as NAME and as val_NAME.

    @property
    def monitored_loss(self) -> float:
        return (self.validation or self.train).loss

    def __str__(self) -> str:
        validation = f"  |  validation {self.validation}" if self.validation else ""
        metrics = f"  |  {text}" if (text := format_metrics(self.metrics)) else ""
        return f"{self.train}{validation}{metrics}  |  {self.seconds:.3f} s"

    @property
    def logs(self) -> dict[str, Any]:
        """The values under their Keras names: loss, accuracy, val_loss, val_accuracy and so on."""
        scores = {
            prefix + name: value
            for prefix, score in (("", self.train), ("val_", self.validation))
            for name, value in zip(Score._fields, score or (), strict=False)
            if value is not None
        }
        return scores | dict(self.metrics)


def format_metrics(metrics: Mapping[str, Any]) -> str:
    """Omits the values that are lists."""
    numbers = ((name, value) for name, value in metrics.items() if not isinstance(value, list))
    return "  ".join(f"{name} {value:.4f}" for name, value in numbers)


class History(list[Epoch]):
    """The completed epochs of a `fit` call."""

    interrupted = False  # Whether Ctrl-C stopped the training.
    replayed_steps = 0  # The number of steps that ran as a CUDA graph.

    @property
    def history(self) -> dict[str, list[float]]:
        """The curve of each name in the epochs' `logs`."""
        curves: dict[str, list[float]] = {}
        for epoch in self:
            for name, value in epoch.logs.items():
                curves.setdefault(name, []).append(value)
        return curves

    def plot(self) -> Any:
        """Returns a matplotlib figure of the curves."""
        from matplotlib import pyplot

        curves = self.history
        names = [
            name
            for name, values in curves.items()
            if not name.startswith("val_") and isinstance(values[0], float)
        ] or ["loss"]
        figure, axes = pyplot.subplots(
            1, len(names), figsize=(5 * len(names), 4), squeeze=False, layout="constrained"
        )
        for name, subplot in zip(names, axes[0], strict=True):
            for label, key in (("training", name), ("validation", f"val_{name}")):
                if key in curves:
                    numbers = [n for n, epoch in enumerate(self, 1) if key in epoch.logs]
                    subplot.plot(numbers, curves[key], ".-", label=label)
            subplot.set(xlabel="epoch", ylabel=name)
            subplot.xaxis.get_major_locator().set_params(integer=True)
            subplot.legend()
        return figure
