"""Sets part of the training data aside for validation: a share of it, or one of its folds."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, Subset

from xlatrain.data.splits import Arrays, Splits
from xlatrain.data.targets import strata, targets_of
from xlatrain.errors import InputError
from xlatrain.recipe.schema import WHOLE, Data


def hold_out(splits: Splits, section: Data, seed: int) -> Splits:
    """Split as `data.val_fraction` or `data.folds` says, if either is set.

    What is held out takes the place of a test split.
    """
    if section.val_split:
        splits = replace(splits, test_split=None)
    if section.val_fraction == WHOLE:
        return replace(splits, val=splits.train) if splits.val is None else splits
    if section.folds:
        count = _count(splits, "data.folds")
        return _without(splits, _fold(splits.train, count, section.folds, section.fold or 0, seed))
    if section.val_fraction:
        return _without(
            splits, _share(_count(splits, "data.val_fraction"), section.val_fraction, seed)
        )
    return splits


def _count(splits: Splits, key: str) -> int:
    if splits.val is not None and not splits.test_split:
        raise InputError(f"{key}: this data has its own validation split. Remove it.")
    if isinstance(splits.train, IterableDataset) or not hasattr(splits.train, "__len__"):
        raise InputError(f"{key} cannot split an iterable data set. Give a (train, val) pair.")
    return len(splits.train)


def _share(count: int, fraction: float, seed: int) -> np.ndarray:
    held = round(count * fraction)
    if not 0 < held < count:
        raise InputError(
            f"data.val_fraction: {fraction} of {count} examples leaves {held} for validation "
            f"and {count - held} for training. Each needs at least one."
        )
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))[:held].numpy()


def _fold(data: Any, count: int, folds: int, fold: int, seed: int) -> np.ndarray:
    from sklearn.model_selection import KFold, StratifiedKFold  # Slow to import.

    if count < folds:
        raise InputError(f"data.folds is {folds}, but the data has only {count} examples.")
    targets = targets_of(data)
    groups = np.zeros(count, int) if targets is None else strata(targets, folds)
    can_stratify = np.unique(groups, return_counts=True)[1].max() >= folds
    splitter = (StratifiedKFold if can_stratify else KFold)(folds, shuffle=True, random_state=seed)
    with warnings.catch_warnings(action="ignore"):  # That a rare class is not in every fold.
        return list(splitter.split(groups, groups))[fold][1]


def _without(splits: Splits, held: np.ndarray) -> Splits:
    data: Any = splits.train
    is_held = np.zeros(len(data), bool)
    is_held[held] = True
    rows = np.flatnonzero(~is_held), np.flatnonzero(is_held)
    train, val = (
        Arrays(data[torch.from_numpy(r)]) if isinstance(data, Arrays) else Subset(data, r.tolist())
        for r in rows
    )
    return replace(
        splits, train=train, val=val, test_split=None, is_held_out=is_held, val_ids=rows[1]
    )
