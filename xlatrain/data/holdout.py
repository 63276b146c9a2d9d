"""Sets part of the training data aside for validation."""

from dataclasses import replace

import torch
from torch.utils.data import IterableDataset, Subset

from xlatrain.data.splits import Arrays, Splits
from xlatrain.errors import InputError
from xlatrain.recipe.schema import WHOLE


def hold_out(splits: Splits, fraction: float | None, seed: int) -> Splits:
    if not fraction:
        return splits
    data = splits.train
    if fraction == WHOLE:
        return replace(splits, val=data) if splits.val is None else splits
    if splits.val is not None:
        raise InputError("data.val_fraction: this data has its own validation split. Remove it.")
    if isinstance(data, IterableDataset) or not hasattr(data, "__len__"):
        raise InputError(
            "data.val_fraction cannot split an iterable data set. Give a (train, val) pair."
        )
    count = len(data)
    held = round(count * fraction)
    if not 0 < held < count:
        raise InputError(
            f"data.val_fraction: {fraction} of {count} examples leaves {held} for validation "
            f"and {count - held} for training. Each needs at least one."
        )
    order = torch.randperm(count, generator=torch.Generator().manual_seed(seed))
    train, val = (
        Arrays(data[rows]) if isinstance(data, Arrays) else Subset(data, rows.tolist())
        for rows in (order[held:].sort().values, order[:held].sort().values)
    )
    return replace(splits, train=train, val=val)
