"""Metrics that need every output, through scikit-learn. Each gives a value for each output."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from xlatrain.errors import InputError
from xlatrain.training.evaluation.scoring.rows import Rows


def _ranking(function: str, rows: Rows, ignored: int) -> np.ndarray:
    """Each class against the rest. Of two classes, only the second is scored."""
    from sklearn import metrics  # Slow to import.

    scores, targets = rows.scores.double(), rows.targets
    if rows.are_classes:
        if not (scores >= 0).all() or not scores.sum(1).allclose(
            torch.ones(()).double(), atol=1e-2
        ):
            scores = scores.log_softmax(1) if scores.shape[1] > 2 else scores - scores.flip(1)
        flags = (targets[:, None] == torch.arange(scores.shape[1])).float()
        targets = torch.where(targets[:, None] == ignored, ignored, flags)
    elif ((targets != ignored) & ((targets < 0) | (targets > 1))).any():
        raise InputError("eval.metrics: auc and average_precision need targets of 0 or 1.")

    def of_class(score: torch.Tensor, target: torch.Tensor) -> float:
        score, is_true = score[target != ignored], target[target != ignored] > 0.5
        if is_true.all() or not is_true.any() or not score.isfinite().all():
            return np.nan
        return getattr(metrics, function)(is_true.numpy(), score.numpy())

    values = list(map(of_class, scores.T, targets.T))
    return np.array([np.nan, values[-1]] if len(values) == 1 + rows.are_classes else values)


def _regression(function: str, rows: Rows, _: int) -> np.ndarray:
    from sklearn import metrics

    if rows.are_classes:
        raise InputError("eval.metrics: rmse, mae and r2 need outputs and targets of one shape.")
    scores, targets = (part.double().numpy() for part in rows)
    if not (np.isfinite(scores).all() and np.isfinite(targets).all()):
        return np.full(scores.shape[1], np.nan)
    return getattr(metrics, function)(targets, scores, multioutput="raw_values")


RANKING = ("auc", "average_precision")
METRICS: dict[str, Callable[[Rows, int], np.ndarray]] = {
    "auc": partial(_ranking, "roc_auc_score"),
    "average_precision": partial(_ranking, "average_precision_score"),
    "rmse": lambda rows, ignored: np.sqrt(_regression("mean_squared_error", rows, ignored)),
    "mae": partial(_regression, "mean_absolute_error"),
    "r2": partial(_regression, "r2_score"),
}
