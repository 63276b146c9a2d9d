"""Metrics of generated answers against their references, each through its usual library."""

import copy
from collections.abc import Callable, Mapping
from importlib import import_module
from statistics import fmean
from typing import Any

from xlatrain.errors import InputError, first_line
from xlatrain.recipe.lookup import is_builtin, resolve
from xlatrain.training.evaluation.scoring.scorer import own_scores

# Each score by what follows the metric's name in the log.
Scores = dict[str, float]


def _exact_match(predictions: list[str], references: list[str]) -> Scores:
    return {"": fmean(p.strip() == r.strip() for p, r in zip(predictions, references, strict=True))}


def _rouge(predictions: list[str], references: list[str]) -> Scores:
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer(["rouge1", "rouge2", "rougeL"])
    rows = list(map(scorer.score, references, predictions))
    means = {kind: fmean(row[f"rouge{kind}"].fmeasure for row in rows) for kind in "12L"}
    return {"": means["L"], **means}


def _bleu(predictions: list[str], references: list[str]) -> Scores:
    from sacrebleu import corpus_bleu

    return {"": corpus_bleu(predictions, [references]).score}


def _wer(predictions: list[str], references: list[str]) -> Scores:
    from jiwer import wer

    return {"": float(wer(references, predictions))}


_METRICS = {"exact_match": _exact_match, "rouge": _rouge, "bleu": _bleu, "wer": _wer}
_LIBRARIES = {"rouge": "rouge_score.rouge_scorer", "bleu": "sacrebleu", "wer": "jiwer"}


class TextScorer:
    """Computes a recipe's metrics of answers. Raises InputError at once for a missing library."""

    def __init__(self, metrics: Mapping[str, Any], notice: Callable[[str], None]) -> None:
        self._metrics = {n: m if is_builtin(m) else resolve(m) for n, m in metrics.items()}
        self._notice = notice
        for metric in self._metrics.values():
            if isinstance(metric, str) and metric in _LIBRARIES:
                _require_library(metric)

    def score(self, predictions: Any, references: Any) -> dict[str, float]:
        """The `val_` metrics."""
        scores: Scores = {}
        for name, metric in self._metrics.items():
            if isinstance(metric, str):
                found = _METRICS[metric](predictions, references)
                scores |= {name + suffix: value for suffix, value in found.items()}
            else:  # It gets its own copies, which it may change.
                scores |= own_scores(name, metric(*copy.deepcopy((predictions, references))))
        if "rouge" in self._metrics.values() and _is_mostly_not_ascii(references):
            self._notice(
                "rouge-score reads only the letters a to z and digits, and most of the references' "
                "letters are others. Give a metric of your own, with a tokenizer for this language."
            )
        return {f"val_{name}": value for name, value in scores.items()}


def _require_library(metric: str) -> None:
    try:
        import_module(_LIBRARIES[metric])
    except ImportError as error:
        raise InputError(
            f"eval.metrics: {metric} needs a library that cannot be imported ({first_line(error)})."
            " Run: pip install 'xlatrain[text-metrics]'"
        ) from None


def _is_mostly_not_ascii(texts: list[str]) -> bool:
    letters = [letter.isascii() for text in texts for letter in text if letter.isalpha()]
    return 2 * sum(letters) < len(letters)
