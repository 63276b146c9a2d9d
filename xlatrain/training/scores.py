"""A batch's loss and metrics, in a form that adds up over batches and cores."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from xlatrain.errors import InputError

# "loss", other metrics and an optional "weight", as an objective returns them.
Scores = dict[str, Any]
# For each metric, its weighted sum and its weight.
Sums = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Mean:
    """A metric that has a weight of its own."""

    value: torch.Tensor
    weight: torch.Tensor


@dataclass(frozen=True)
class Guesses:
    """Each example's label and predicted class, shaped (2, batch), for a confusion matrix."""

    pairs: torch.Tensor
    classes: int


def as_scores(result: Any) -> Scores:
    scores = dict(result) if isinstance(result, Mapping) else {"loss": result}
    if not isinstance(scores.get("loss"), torch.Tensor):
        raise InputError("An objective must return its loss as a tensor, or a dict with `loss`.")
    for name, value in scores.items():
        is_number = isinstance(value, int | float | Mean)
        if not is_number and not (isinstance(value, torch.Tensor) and value.numel() == 1):
            found = list(value.shape) if isinstance(value, torch.Tensor) else type(value).__name__
            raise InputError(f"`{name}` must be one number, the batch's mean, but it is {found}.")
    return scores


def weigh(scores: Scores, batch_size: int) -> tuple[torch.Tensor, Sums]:
    """The loss, to differentiate, and the sums."""
    device = scores["loss"].device

    def number(value: Any) -> torch.Tensor:
        return torch.as_tensor(value).to(device, torch.float32).reshape(())

    weight = number(scores.get("weight", batch_size)).detach()
    sums = {}
    for name, score in scores.items():
        if name != "weight" and not isinstance(score, Guesses):
            # A count of tokens is averaged over batches, to give the speed.
            own_weight = number(1) if name == "tokens" else weight
            mean = score if isinstance(score, Mean) else Mean(number(score), own_weight)
            # A mean over nothing, such as a batch of padding, is NaN.
            total = torch.where(mean.weight > 0, mean.value.detach() * mean.weight, 0)
            sums[name] = torch.stack([total, mean.weight])
    return number(scores["loss"]), sums


def add_up(rows: Iterable[Mapping[str, list[float]]]) -> dict[str, list[float]]:
    totals: dict[str, list[float]] = {}
    for row in rows:
        for name, (total, weight) in row.items():
            so_far = totals.setdefault(name, [0.0, 0.0])
            so_far[0] += total
            so_far[1] += weight
    return totals


def means(rows: Iterable[Mapping[str, list[float]]], prefix: str) -> dict[str, float]:
    totals = add_up(rows)
    return {prefix + name: total / weight for name, (total, weight) in totals.items() if weight}


def refuse_bad_indices(bad_indices: Mapping[tuple[str, int], torch.Tensor]) -> None:
    for (kind, count), found in bad_indices.items():
        if not found.any():
            continue
        index = int(found[found != 0][0])
        if kind == "label":
            raise InputError(
                f"The data has the label {index}, but the model has {count} classes, numbered 0 to "
                f"{count - 1}. Number the labels from 0, or raise model.num_classes."
            )
        raise InputError(
            f"The index {index} is outside an embedding of {count} rows, numbered 0 to "
            f"{count - 1}. Check the tokenizer or the ids, or make the embedding larger."
        )
