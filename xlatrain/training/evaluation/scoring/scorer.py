"""`eval.metrics`: what each core gathers from its batches, and the scores that the master makes."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from torch.utils._pytree import tree_map

from xlatrain.errors import InputError
from xlatrain.recipe.lookup import is_builtin, resolve
from xlatrain.recipe.schema import Eval
from xlatrain.training.evaluation.scoring import from_counts, from_outputs, mistakes
from xlatrain.training.evaluation.scoring.rows import Convention, Rows
from xlatrain.trees import Named, Tree, flatten, map_tensors

_MOST_CLASSES_SHOWN = 1000


@dataclass
class Gathered:
    """What is kept of the batches so far."""

    counts: Named = field(default_factory=dict)
    # Each batch's indices, outputs and targets, by its place among all cores' batches.
    batches: dict[int, Tree] = field(default_factory=dict)
    worst: list[mistakes.Mistake] = field(default_factory=list)

    def add(self, place: int, observed: dict[str, Any]) -> None:
        """Take what `Scorer.observe` gave for a batch."""
        self._add_counts(observed.get("counts", {}))
        if "candidates" in observed:
            self.worst = mistakes.worst(self.worst + mistakes.mistakes_in(observed["candidates"]))
        if "batch" in observed:  # Copied, as it is a view of a whole execution's.
            self.batches[place] = map_tensors(torch.clone, observed["batch"])

    def merge(self, other: Self) -> Self:
        self._add_counts(other.counts)
        self.batches |= other.batches
        self.worst = mistakes.worst(self.worst + other.worst)
        return self

    def in_order(self) -> list[Tree]:
        return [self.batches[place] for place in sorted(self.batches)]

    def joined(self) -> tuple[torch.Tensor, Tree, Tree]:
        """The whole set's indices, outputs and targets."""
        try:
            return tree_map(lambda *p: None if p[0] is None else torch.cat(p), *self.in_order())
        except RuntimeError as error:
            raise InputError(
                "A metric of your own and eval.keep_outputs need outputs with a row for each "
                f"example, of one shape in all batches. Pad them to one length. ({error})"
            ) from None

    def _add_counts(self, counts: Named) -> None:
        self.counts |= {name: c.long() + self.counts.get(name, 0) for name, c in counts.items()}


class Scorer:
    """Computes a recipe's metrics. With `shows_pictures`, it also finds the worst mistakes."""

    def __init__(self, section: Eval, convention: Convention, shows_pictures: bool) -> None:
        self._convention = convention
        self._metrics = {n: m if is_builtin(m) else resolve(m) for n, m in section.metrics.items()}
        builtin = [metric for metric in self._metrics.values() if isinstance(metric, str)]
        counted = [name for name in builtin if name in from_counts.METRICS]
        self._counts = any(name in (*counted, *from_outputs.RANKING) for name in builtin)
        self._keeps_outputs = section.keep_outputs or len(counted) < len(self._metrics)
        self._shows_pictures = shows_pictures

    def observe(self, outputs: Tree, targets: Tree, indices: torch.Tensor) -> dict[str, Any]:
        """On the device: no more of a batch than the metrics need."""
        observed: dict[str, Any] = {}
        if self._keeps_outputs:
            observed["batch"] = indices, outputs, targets
        if self._counts:
            rows = self._convention.rows(outputs, targets)
            observed["counts"] = from_counts.count(rows, self._convention)
            if self._shows_pictures and rows.targets.shape == indices.shape:
                observed["candidates"] = mistakes.candidates(rows, indices)
        return observed

    def score(self, gathered: Gathered) -> tuple[dict[str, float], dict[str, list[float | None]]]:
        """The `val_` metrics, and the report's columns with a value for each class."""
        counts = from_counts.Counts.of(gathered.counts, self._convention) if self._counts else None
        values: dict[str, Any] = {}
        for name, metric in self._metrics.items():
            if isinstance(metric, str):
                values[name] = self._built_in(metric, counts, gathered)
            else:  # It gets its own copy, which it may change.
                values |= own_scores(name, metric(*gathered.joined()[1:]))
        columns = values
        if counts is not None:
            usual = {
                name: from_counts.METRICS[name](counts) for name in ("precision", "recall", "f1")
            }
            columns = {"count": counts.actual, **usual, **values}
        lists = {name: column.tolist() for name, column in columns.items() if np.ndim(column)}
        length = len(next(iter(lists.values()), ()))
        by_class = {
            name: [value if math.isfinite(value) else None for value in column]
            for name, column in lists.items()
            if 1 < len(column) == length <= _MOST_CLASSES_SHOWN
        }
        with warnings.catch_warnings(action="ignore"):  # A mean of no class is NaN.
            return {f"val_{name}": float(np.nanmean(v)) for name, v in values.items()}, by_class

    def _built_in(self, metric: str, counts: Any, gathered: Gathered) -> Any:
        with warnings.catch_warnings(action="ignore"):
            if metric in from_counts.METRICS:
                return from_counts.METRICS[metric](counts)
            parts = (self._convention.rows(*batch[1:]) for batch in gathered.in_order())
            rows = Rows(*map(torch.cat, zip(*parts, strict=True)))
            return from_outputs.METRICS[metric](rows, self._convention.ignored)


def own_scores(name: str, result: Any) -> dict[str, float]:
    """What a user's metric gave: one number, or a dict of several by name."""
    source = f"eval.metrics.{name}"
    if not isinstance(result, Mapping):
        return {name: _as_number(result, source)}
    if taken := sorted({"loss", "examples"} & set(result)):
        raise InputError(f"{source}: val_{taken[0]} is taken. Give that score another name.")
    return {key: _as_number(value, f"{source}, for {key!r},") for key, value in result.items()}


def _as_number(value: Any, source: str) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(
            f"{source} must give one number, not this {type(value).__name__}."
        ) from None


def as_arrays(gathered: Gathered, ids: np.ndarray | None) -> dict[str, np.ndarray]:
    """`ids`, `outputs` and `targets`. Several tensors are numbered, as in `outputs_0`."""
    indices, *trees = gathered.joined()
    arrays = {"ids": indices.numpy() if ids is None else ids[indices.numpy()]}
    for name, tree in zip(("outputs", "targets"), trees, strict=True):
        tensors = flatten(tree)[1]
        arrays |= {name + f"_{i}" * (len(tensors) > 1): t.numpy() for i, t in enumerate(tensors)}
    return arrays
