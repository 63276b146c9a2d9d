"""Metrics that follow from a few counts for each class. The device counts, so no output is kept.

Each gives what scikit-learn's function gives, or else a value for each class, to be averaged. A
class that the average leaves out has NaN.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from xlatrain.errors import InputError
from xlatrain.training.evaluation.scoring.rows import Convention, Rows
from xlatrain.trees import Named


def count(rows: Rows, convention: Convention) -> Named:
    """One batch's counts, which add up over batches and cores."""
    scores, targets = rows
    counted = targets != convention.ignored
    if not rows.are_classes:
        actual = counted & (targets > 0.5)
        # For logits and for probabilities: only the whole set can tell which these are.
        predicted = counted & torch.stack([scores > 0, scores > 0.5])
        return {
            "hits": (predicted & actual).sum(1),
            "predicted": predicted.sum(1),
            "actual": actual.sum(0),
            "total": counted.sum(0),
            "logits": ((scores < 0) | (scores > 1)).sum(),
            "invalid": (counted & ((targets < 0) | (targets > 1))).sum(),
        }
    classes, chosen = torch.arange(scores.shape[1], device=scores.device), scores.argmax(1)
    actual = counted[:, None] & (targets[:, None] == classes)
    predicted = counted[:, None] & (chosen[:, None] == classes)
    own = torch.where(actual, scores, 0).sum(1, keepdim=True)
    ahead = (scores > own) | ((scores == own) & (classes > targets[:, None]))
    return {
        "hits": (predicted & actual).sum(0),
        "predicted": predicted.sum(0),
        "actual": actual.sum(0),
        "in_top5": (counted & (ahead.sum(1) < 5)).sum(),
        "squared_distance": (counted * (chosen - targets) * (chosen - targets)).sum(),
        "invalid": (counted & ~actual.any(1)).sum(),
    }


@dataclass(frozen=True)
class Counts:
    """For each class: how often it was rightly predicted, predicted at all, and true."""

    hits: Any
    predicted: Any
    actual: Any
    # Where an example may have several classes: for each, the rows that were counted.
    total: Any = None
    in_top5: Any = None
    squared_distance: Any = None
    # The two classes stand for one output: no, and yes.
    is_one_output: bool = False

    @classmethod
    def of(cls, totals: Named, convention: Convention) -> "Counts":
        found: dict[str, Any] = {name: tensor.double().numpy() for name, tensor in totals.items()}
        if invalid := int(found.pop("invalid")):
            wanted = "0 or 1" if "total" in found else f"a class below {len(found['hits'])}"
            raise InputError(
                f"eval.metrics: {invalid:,} validation target(s) are not {wanted}, nor the ignored "
                f"{convention.ignored}. For numbers, use rmse, mae or r2."
            )
        if "total" not in found:
            return cls(**found)
        threshold = 0 if found.pop("logits") or convention.are_logits else 1
        flags = cls(**found | {name: found[name][threshold] for name in ("hits", "predicted")})
        return flags if len(flags.hits) > 1 else flags.each_as_two_classes()[0]

    def each_as_two_classes(self) -> list["Counts"]:
        def two(hits: float, predicted: float, actual: float, total: float) -> "Counts":
            wrong = predicted + actual - 2 * hits
            pairs = (
                (total - wrong - hits, hits),
                (total - predicted, predicted),
                (total - actual, actual),
            )
            right, said, true = map(np.array, pairs)
            return Counts(right, said, true, None, total, wrong, is_one_output=True)

        return list(map(two, self.hits, self.predicted, self.actual, self.total))

    def ratio(self, part: np.ndarray, whole: np.ndarray) -> np.ndarray:
        """`part / whole`, or 0 if `whole` is 0. An exclusive class that never came up gets NaN."""
        is_seen = (self.predicted + self.actual > 0) | (self.total is not None)
        return np.where(is_seen, part / np.maximum(whole, 1), np.nan)


def _f1(counts: Counts) -> np.ndarray:
    return counts.ratio(2 * counts.hits, counts.predicted + counts.actual)


def _overlap(counts: Counts, values: np.ndarray) -> np.ndarray:
    """A mask of one channel is scored on its foreground."""
    return np.array([np.nan, values[1]]) if counts.is_one_output else values


def _iou(counts: Counts) -> np.ndarray:
    return _overlap(
        counts, counts.ratio(counts.hits, counts.predicted + counts.actual - counts.hits)
    )


def _kappa(counts: Counts, is_quadratic: bool = False) -> float:
    total, classes = counts.actual.sum(), np.arange(len(counts.actual))
    if not is_quadratic:
        return 1 - (total - counts.hits.sum()) / (total - counts.actual @ counts.predicted / total)
    squares = (counts.actual + counts.predicted) @ classes**2
    by_chance = squares - 2 * (counts.actual @ classes) * (counts.predicted @ classes) / total
    return 1 - counts.squared_distance / by_chance


def _of_one_class(metric: Callable[[Counts], Any]) -> Callable[[Counts], Any]:
    """Where an example may have several classes, each is scored as a yes or no of its own."""
    return lambda c: (
        metric(c) if c.total is None else np.array([*map(metric, c.each_as_two_classes())])
    )


def _top5(counts: Counts) -> float:
    if counts.total is not None:
        raise InputError("eval.metrics: top5 needs one class for each example.")
    return counts.in_top5 / counts.actual.sum()


METRICS: dict[str, Callable[[Counts], Any]] = {
    "accuracy": _of_one_class(lambda c: c.hits.sum() / c.actual.sum()),
    "balanced_accuracy": _of_one_class(lambda c: np.nanmean(c.hits / c.actual)),
    "top5": _top5,
    "precision": lambda c: c.ratio(c.hits, c.predicted),
    "recall": lambda c: c.ratio(c.hits, c.actual),
    "f1": _f1,
    "kappa": _of_one_class(_kappa),
    "qwk": _of_one_class(lambda c: _kappa(c, is_quadratic=True)),
    "dice": lambda c: _overlap(c, _f1(c)),
    "iou": _iou,
}
