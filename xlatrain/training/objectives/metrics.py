"""A batch's loss and metrics, in a form that adds up over batches and cores."""

import re
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from xlatrain.compiled.asserts import Asserts
from xlatrain.errors import InputError

# For each metric, a pair: its value times its normalizer, and its normalizer.
Sums = dict[str, torch.Tensor]
# The same on the host.
HostSums = dict[str, list[float]]

_LOWER_IS_BETTER = re.compile(
    r"(log)?loss|err(or)?|r?ms(l)?e|s?map?e|l1|l2|nll|b?ce|entropy|perplexity|ppl|[wc]er|eer|ece"
    r"|fid|lpips|kld?|bp[bcd]|brier|distance|hausdorff"
)
_HIGHER_IS_BETTER = re.compile(
    r"acc\d*|f\d|f\d?score|fbeta|dice|m?iou|jaccard|auc|auroc|aupr?c?|m?ap\d*|precision|recall"
    r"|sensitivity|specificity|kappa|qwk|mcc|r2|psnr|ssim|bleu\d*|rouge\w*|meteor|em|match"
    r"|pearson|spearman|corr(elation)?|ndcg|mrr|top\d+|hits?\d*|reward|elbo|likelihood"
)


@dataclass(frozen=True)
class Mean:
    """A mean with a normalizer of its own: what it is a mean over."""

    value: torch.Tensor
    normalizer: torch.Tensor


@dataclass(frozen=True)
class Sum:
    """A loss that is added up over the examples."""

    value: torch.Tensor


@dataclass(frozen=True)
class Denominator:
    """What one mean is divided by, where that depends on the data."""

    count: torch.Tensor
    # The label that is left out, if it is the count of a cross entropy's other labels.
    ignore_index: int | None


@dataclass(frozen=True)
class Denominators:
    """The denominators of the means in a value. Means with one key share a denominator."""

    by_key: dict[Hashable, Denominator]
    # The value is nothing but means with one denominator, scaled or added.
    is_alone: bool

    @property
    def last(self) -> Denominator:
        return next(reversed(self.by_key.values()))


class Predictions(NamedTuple):
    """Each example's label (-1 if ignored) and predicted class, for a confusion matrix."""

    labels: torch.Tensor
    predicted: torch.Tensor
    classes: int


@dataclass
class Scores:
    """What an objective finds for one batch."""

    loss: torch.Tensor | Mean | Sum
    metrics: dict[str, Any] = field(default_factory=dict)
    # For every value that has none of its own; None is the number of examples.
    normalizer: Any = None
    predictions: Predictions | None = None
    asserts: Asserts = field(default_factory=dict)
    # The outputs and targets for `eval.metrics`, if the objective names them.
    compared: tuple[Any, Any] | None = None
    denominators: Denominators | None = None
    # The output and the target that a user's `loss` was given.
    scored: tuple[Any, Any] | None = None

    @classmethod
    def of(cls, result: Any, source: str = "An objective") -> "Scores":
        """Read what users' code returns: a loss, or a dict with it, metrics and `weight`."""
        values = dict(result) if isinstance(result, Mapping) else {"loss": result}
        if not isinstance(values.get("loss"), torch.Tensor):
            raise InputError(f"{source} must return its loss as a tensor, or a dict with `loss`.")
        compared = None
        if values.keys() >= {"outputs", "targets"}:
            compared = values.pop("outputs"), values.pop("targets")
        for name, value in values.items():
            is_tensor = isinstance(value, torch.Tensor)
            if not (value.numel() == 1 if is_tensor else isinstance(value, int | float | Mean)):
                found = list(value.shape) if is_tensor else type(value).__name__
                raise InputError(
                    f"`{name}` must be one number, the batch's mean, but it is {found}."
                )
        loss, normalizer = values.pop("loss"), values.pop("weight", None)
        return cls(loss, values, normalizer, compared=compared)


def weigh(scores: Scores, batch_size: int, batches: int = 1) -> tuple[torch.Tensor, Sums]:
    """Give the loss to differentiate, and the sums. `batches` like this one make a step."""
    loss = scores.loss if isinstance(scores.loss, torch.Tensor) else scores.loss.value

    def number(value: Any) -> torch.Tensor:
        return torch.as_tensor(value).to(loss.device, torch.float32).reshape(())

    shared = number(batch_size if scores.normalizer is None else scores.normalizer)
    means = {}
    for name, score in {"loss": scores.loss, **scores.metrics}.items():
        if isinstance(score, Sum):  # The mean of these over a step is their sum.
            means[name] = Mean(number(score.value) * batches, number(1))
        elif isinstance(score, Mean):
            means[name] = Mean(number(score.value), number(score.normalizer))
        else:  # A count of tokens is averaged over batches, to give the speed.
            means[name] = Mean(number(score), number(1) if name == "tokens" else shared)
    sums = {}
    for name, mean in means.items():
        normalizer = mean.normalizer.detach()
        # A mean over nothing, such as a batch of padding, is NaN.
        total = torch.where(normalizer > 0, mean.value.detach() * normalizer, 0)
        sums[name] = torch.stack([total, normalizer])
    return means["loss"].value, sums


def add_up(rows: Iterable[Mapping[str, list[float]]]) -> HostSums:
    totals: HostSums = {}
    for row in rows:
        for name, (total, normalizer) in row.items():
            so_far = totals.setdefault(name, [0.0, 0.0])
            so_far[0] += total
            so_far[1] += normalizer
    return totals


def means(rows: Iterable[Mapping[str, list[float]]], prefix: str) -> dict[str, float]:
    totals = add_up(rows).items()
    return {prefix + name: total / normalizer for name, (total, normalizer) in totals if normalizer}


def is_higher_better(metric: str) -> bool | None:
    """Which way a metric improves, going by its name; None if that does not tell."""
    if "reward/" in metric:  # One of GRPO's, whatever its function is called.
        return True
    words = re.split(r"[^a-z0-9]+", metric.lower())
    if {"neg", "negative", "minus"} & set(words):
        return None
    if any(map(_LOWER_IS_BETTER.fullmatch, words)):  # First, for names such as dice_loss.
        return False
    return "accuracy" in metric.lower() or any(map(_HIGHER_IS_BETTER.fullmatch, words)) or None
