"""A data set kept on the device, so that a step is sent only its indices."""

from dataclasses import dataclass

import torch

from xlatrain.data.splits import Arrays
from xlatrain.errors import InputError
from xlatrain.trees import Skeleton, Tree, flatten

# A sixteenth of the smallest current chip's memory.
_MOST_BYTES = 2**30


@dataclass(frozen=True)
class _RowFormat:
    """How the flat rows of a table become examples again."""

    skeleton: Skeleton
    example_shapes: tuple[torch.Size, ...]


def belongs_on_device(dataset: object, wanted: bool | str) -> bool:
    """Whether to keep the data set on the device. `wanted` is the recipe's `data.on_device`."""
    if not isinstance(dataset, Arrays):
        if wanted is True:
            raise InputError(
                "data.on_device needs data in memory: tensors, arrays, a built-in data set, or an "
                "image folder with data.cache: true."
            )
        return False
    size = sum(column.nbytes for column in flatten(dataset.columns)[1])
    return size <= _MOST_BYTES if wanted == "auto" else bool(wanted)


def as_table(data: Arrays) -> Tree:
    """The columns with one flat row an example: a TPU would pad a 32 x 32 image fourfold."""
    skeleton, columns = flatten(data.columns)
    row_format = _RowFormat(skeleton, tuple(column.shape[1:] for column in columns))
    return row_format, [column.flatten(1) if column.ndim > 2 else column for column in columns]


def take(table: Tree, indices: torch.Tensor) -> Tree:
    row_format, columns = table
    pairs = zip(columns, row_format.example_shapes, strict=True)
    rows = [column.index_select(0, indices).view(len(indices), *shape) for column, shape in pairs]
    return row_format.skeleton.fill(rows)
