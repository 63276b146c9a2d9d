"""Turns NumPy's and torch's arrays into `Arrays`, the data set in memory."""

import warnings
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from xlatrain.data.splits import Arrays
from xlatrain.errors import InputError

# Types that XLA or torch's own operations handle badly, and those that replace them.
_REPLACED_DTYPES = {
    torch.float64: torch.float32,
    torch.uint16: torch.int32,
    torch.uint32: torch.int64,
    torch.uint64: torch.int64,
}


def is_array(value: Any) -> bool:
    return hasattr(value, "__array__")


def as_tensor(array: Any) -> torch.Tensor:
    """A CPU tensor with the array's values, sharing its memory where torch can."""
    if not isinstance(array, torch.Tensor):
        array = np.asarray(array)
        if array.dtype.kind not in "biufc":
            raise InputError(f"data: an array holds {array.dtype} values. Turn them into numbers.")
        if not array.dtype.isnative or any(s < 0 or s % array.itemsize for s in array.strides):
            array = array.astype(array.dtype.newbyteorder("="), order="C")
        # torch warns about read-only arrays, but training never writes to its data.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            array = torch.from_numpy(array)
    return array.detach().to("cpu", _REPLACED_DTYPES.get(array.dtype, array.dtype))


def from_columns(columns: Any) -> Arrays:
    """An array, or a tuple or dict of arrays with one row an example."""
    columns = tree_map(as_tensor, columns)
    shapes = [tuple(column.shape) for column in tree_leaves(columns)]
    if () in shapes or len({shape[0] for shape in shapes}) != 1:
        raise InputError(
            f"data: arrays of one data set need the same first dimension, but their shapes are "
            f"{', '.join(map(str, shapes))}. For two splits, write ((X, y), (X_val, y_val))."
        )
    if type(columns) is tuple and len(columns) == 2 and are_labels(columns[1]):
        columns = (columns[0], columns[1].long())  # The only type that torch's losses all take.
    return Arrays(columns)


def from_examples(examples: list[Any]) -> Arrays | None:
    """The examples stacked, or None if they hold more than numbers."""
    rows, structures = zip(*map(tree_flatten, examples), strict=True)
    if not all(is_array(value) or isinstance(value, Number) for row in rows for value in row):
        return None
    rows = tuple([as_tensor(value) for value in row] for row in rows)
    shapes = [[tuple(value.shape) for value in row] for row in rows]
    for index, structure in enumerate(structures):
        if shapes[index] != shapes[0]:
            raise InputError(
                f"data: example 0 has shapes {shapes[0]} but example {index} has {shapes[index]}. "
                "Pad them to one shape, or set data.collate_fn."
            )
        if structure != structures[0]:
            return None
    columns = [torch.stack(column) for column in zip(*rows, strict=True)]
    return from_columns(tree_unflatten(columns, structures[0]))


def are_labels(column: Any) -> bool:
    integers = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
    return isinstance(column, torch.Tensor) and column.ndim == 1 and column.dtype in integers


def labelled(images: np.ndarray, labels: np.ndarray, num_classes: int, origin: object) -> Arrays:
    """The arrays in a built-in data set's files, once they are checked."""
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
