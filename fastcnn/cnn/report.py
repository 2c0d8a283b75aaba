"""The result types of `evaluate`."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..data.labels import Label
from ..data.names import escape_unprintable
from ..table import format_table
from .metrics import Score, format_metrics

_MAX_DISPLAYED_CLASSES = 30


@dataclass(frozen=True, eq=False, repr=False)
class Confusion:
    """A confusion matrix: `counts[i, j]` images or pixels of class i were predicted as class j."""

    classes: list[Label]
    counts: np.ndarray

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.counts, dtype, copy=copy)

    def __repr__(self) -> str:
        names = list(map(escape_unprintable, self.classes))
        rows = ([name, *row] for name, row in zip(names, self.counts, strict=True))
        return format_table([["true \\ predicted", *names], *rows])

    def plot(self) -> Any:
        """Returns a matplotlib figure of the matrix."""
        from matplotlib import pyplot

        figure, axes = pyplot.subplots(layout="constrained")
        figure.colorbar(axes.imshow(self.counts, cmap="Blues", vmin=0))
        axes.set(xlabel="predicted", ylabel="true")
        if len(self.classes) <= _MAX_DISPLAYED_CLASSES:
            ticks, names = range(len(self.classes)), list(map(escape_unprintable, self.classes))
            axes.set_xticks(ticks, names, rotation=90, parse_math=False)
            axes.set_yticks(ticks, names, parse_math=False)
            for (row, column), count in np.ndenumerate(self.counts):
                color = "white" if 2 * count > self.counts.max() else "black"
                axes.text(column, row, str(count), ha="center", va="center", color=color, size=8)
        return figure


def _require_classifier[Value](value: Value | None) -> Value:
    if value is None:
        raise AttributeError("a regression has no classes: its report holds only loss and metrics")
    return value


def _divide_counts(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return numerator / np.maximum(denominator, 1)


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """The loss and a classifier's metrics. Arrays are in the order of `classes`; 0 / 0 gives 0."""

    score: Score
    metrics: dict[str, Any] = field(default_factory=dict)  # The values of `evaluate`'s metrics.
    _classes: list[Label] | None = None
    # (classes, classes), or (labels, 2, 2) in a multi-label task. The target's axis comes first.
    _counts: np.ndarray | None = None
    _is_segmentation: bool = False

    @property
    def loss(self) -> float:
        return self.score.loss

    @property
    def classes(self) -> list[Label]:
        return _require_classifier(self._classes)

    @property
    def confusion(self) -> Confusion:
        if self._get_counts().ndim == 3:
            raise AttributeError("a multi-label report has no confusion matrix")
        return Confusion(self.classes, self._get_counts())

    @property
    def accuracy(self) -> float:
        """The fraction of images, of pixels, or of a multi-label task's 0s and 1s that is right."""
        return _require_classifier(self.score.accuracy)

    @property
    def support(self) -> np.ndarray:
        """The number of images, or of pixels, in each class."""
        return self._sum_counts(-1)

    @property
    def precision(self) -> np.ndarray:
        return _divide_counts(self._count_true_positives(), self._sum_counts(-2))

    @property
    def recall(self) -> np.ndarray:
        return _divide_counts(self._count_true_positives(), self.support)

    @property
    def f1(self) -> np.ndarray:
        return _divide_counts(2 * self._count_true_positives(), self._sum_counts(-2) + self.support)

    @property
    def iou(self) -> np.ndarray:
        """The intersection over union."""
        intersection = self._count_true_positives()
        return _divide_counts(intersection, self._sum_counts(-2) + self.support - intersection)

    @property
    def mean_iou(self) -> float:
        """Over the classes that occur in the targets or in the predictions."""
        is_present = self._sum_counts(-2) + self.support > 0
        return float(self.iou.sum() / max(is_present.sum(), 1))

    def _get_counts(self) -> np.ndarray:
        return _require_classifier(self._counts)

    def _sum_counts(self, axis: int) -> np.ndarray:
        sums = self._get_counts().sum(axis)
        return sums if sums.ndim == 1 else sums[:, 1]

    def _count_true_positives(self) -> np.ndarray:
        counts = self._get_counts()
        return counts.diagonal() if counts.ndim == 2 else counts[:, 1, 1]

    def __repr__(self) -> str:
        iou = {"mean IoU": self.mean_iou} if self._is_segmentation else {}
        sections: list[object] = [f"{self.score}  {format_metrics(iou | self.metrics)}".rstrip()]
        if self._counts is not None:
            ratios = {"precision": self.precision, "recall": self.recall, "F1": self.f1}
            ratios |= {"IoU": self.iou} if self._is_segmentation else {}
            rows: list[list[object]] = [["class", *ratios, "pixels" if iou else "images"]]
            for name, count, *row in zip(self.classes, self.support, *ratios.values(), strict=True):
                rows.append([escape_unprintable(name), *(f"{ratio:.4f}" for ratio in row), count])
            sections.append(format_table(rows))
            if self._counts.ndim == 2 and len(self.classes) <= _MAX_DISPLAYED_CLASSES:
                sections.append(self.confusion)
        return "\n\n".join(map(str, sections))
