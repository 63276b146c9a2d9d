"""A data set's targets, by which it is stratified and balanced."""

from collections.abc import Mapping
from numbers import Number
from typing import Any

import numpy as np
from torch.utils.data import Subset

from xlatrain.data.sources.arrays import is_array
from xlatrain.data.splits import Arrays
from xlatrain.seeding import GENERATORS, keeping_generators

# Numbers to predict are stratified by this many quantiles, and more distinct ones are no classes.
_QUANTILES = 10


def target_in(example: Any) -> Any:
    """The target of an example or of a batch: its last part, or its `labels`. Else None."""
    if isinstance(example, Mapping):
        return example.get("labels", example.get("label"))
    return example[-1] if isinstance(example, tuple | list) and len(example) > 1 else None


def targets_of(data: Any) -> np.ndarray | None:
    """Each example's class, number or row of them; None for other targets, such as masks.

    A data set that lists them in `targets`, as torchvision's do, is not read.
    """
    if isinstance(data, Subset):
        whole = targets_of(data.dataset)
        return None if whole is None else whole[np.asarray(data.indices)]
    found: Any = (
        target_in(data.columns) if isinstance(data, Arrays) else getattr(data, "targets", None)
    )
    if not isinstance(data, Arrays) and not (hasattr(found, "__len__") and len(found) == len(data)):
        with GENERATORS, keeping_generators():
            first = target_in(data[0])
            if not (isinstance(first, Number | str) or (is_array(first) and np.ndim(first) < 2)):
                return None
            found = [np.asarray(target_in(data[row])) for row in range(len(data))]
    try:
        targets = np.asarray(found)
    except ValueError:  # They differ in length.
        return None
    if targets.ndim == 2 and targets.shape[1] == 1:
        return targets[:, 0]
    return targets if targets.ndim in (1, 2) else None


def are_classes(targets: np.ndarray) -> bool:
    """Whether each is one class."""
    is_float = targets.dtype.kind == "f"
    return targets.ndim == 1 and not (is_float and (targets != targets.round()).any())


def are_flags(targets: np.ndarray) -> bool:
    """Whether each is a row of 0s and 1s, one for each class."""
    return targets.ndim == 2 and bool(np.isin(targets, (0, 1)).all())


def rarest_classes(flags: np.ndarray) -> np.ndarray:
    """The rarest of each example's classes, or -1 if it has none."""
    by_rarity = flags.sum(0).argsort(kind="stable")
    return np.where(flags.any(1), by_rarity[flags[:, by_rarity].argmax(1)], -1)


def strata(targets: np.ndarray, folds: int) -> np.ndarray:
    """For each example, the number of a group that every fold should have its share of."""
    if are_flags(targets):
        return rarest_classes(targets)
    if targets.ndim == 2:
        return np.zeros(len(targets), int)
    distinct, numbers = np.unique(targets, return_inverse=True)
    if targets.dtype.kind != "f" or len(distinct) <= _QUANTILES:
        return numbers
    bins = min(_QUANTILES, len(targets) // folds)
    return targets.argsort(kind="stable").argsort() * bins // len(targets)
