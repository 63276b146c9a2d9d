"""How often each training example is drawn, from `data.sample_weights` or a user's sampler."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler

from xlatrain.data.io.files import Report
from xlatrain.data.splits import Splits
from xlatrain.data.targets import are_classes, are_flags, rarest_classes, targets_of
from xlatrain.errors import InputError
from xlatrain.recipe.lookup import resolve
from xlatrain.recipe.schema import WHOLE, Data


def weights_of_sampler(loader: Any, notice: Report) -> torch.Tensor | None:
    """The weights of a DataLoader that has a WeightedRandomSampler."""
    if not isinstance(loader, DataLoader) or type(loader.sampler) is not WeightedRandomSampler:
        return None
    sampler = loader.sampler
    if not sampler.replacement:
        raise InputError(
            "data: this WeightedRandomSampler draws without replacement, and xlatrain draws with "
            "it. Set replacement=True, or pass a Subset of the data set."
        )
    if sampler.num_samples != len(sampler.weights):
        notice(
            f"An epoch draws {len(sampler.weights):,} examples, as many as the data has, and not "
            f"the sampler's {sampler.num_samples:,}."
        )
    return sampler.weights


def with_sample_weights(splits: Splits, section: Data) -> Splits:
    """Give the training split its weights. Those listed may cover held-out examples too."""
    given = splits.sample_weights if section.sample_weights is None else section.sample_weights
    if given is None or section.val_fraction == WHOLE:
        return replace(splits, sample_weights=None)
    if isinstance(splits.train, IterableDataset):
        raise InputError("data.sample_weights cannot draw from an iterable data set. Remove it.")
    is_balanced = isinstance(given, str) and given == "balanced"
    weights = _balanced(splits.train) if is_balanced else _listed(resolve(given), splits)
    return replace(splits, sample_weights=torch.tensor(weights))


def _balanced(data: Any) -> np.ndarray:
    targets = targets_of(data)
    if targets is not None and are_flags(targets):
        targets = rarest_classes(targets)
    if targets is None or not are_classes(targets):
        raise InputError(
            "data.sample_weights: balanced needs examples that end with a class, or have it as "
            "`labels`. Give a weight for each example."
        )
    _, classes, counts = np.unique(targets, return_inverse=True, return_counts=True)
    return 1 / counts[classes]


def _listed(given: Any, splits: Splits) -> np.ndarray:
    try:
        weights = np.asarray(given() if callable(given) else given, np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"data.sample_weights must be numbers: {error}.") from None
    is_held = splits.is_held_out
    count = len(splits.train if is_held is None else is_held)  # type: ignore[arg-type]
    if weights.shape != (count,):
        raise InputError(
            f"data.sample_weights has the shape {list(weights.shape)}, but the data has {count:,} "
            "examples. Give a weight for each example, not for each class."
        )
    for row in np.flatnonzero(~(np.isfinite(weights) & (weights >= 0))):
        raise InputError(f"data.sample_weights: example {row} has {weights[row]}. Give 0 or more.")
    weights = weights if is_held is None else weights[~is_held]
    if not weights.any():
        raise InputError("data.sample_weights: every training example has the weight 0.")
    return weights
