"""Checks the arrays that a built-in data set's files hold."""

import numpy as np
import torch

from xlatrain.data.splits import Arrays
from xlatrain.errors import InputError


def labelled(images: np.ndarray, labels: np.ndarray, num_classes: int, origin: object) -> Arrays:
    if len(images) != len(labels) or len(images) == 0:
        raise InputError(
            f"{origin} has {len(images)} images and {len(labels)} labels. Get the files again."
        )
    if labels.min() < 0 or labels.max() >= num_classes:
        raise InputError(
            f"{origin} has labels from {labels.min()} to {labels.max()}, but this data set has "
            f"{num_classes} classes. Check data.name and data.root."
        )
    return Arrays((torch.from_numpy(images), torch.from_numpy(labels.astype(np.int64))))
