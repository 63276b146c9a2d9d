"""A data set kept on the device, so that a step is sent only its indices."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from xlatrain.data.splits import Arrays
from xlatrain.errors import InputError
from xlatrain.trees import Skeleton, Tensors, flatten

# A sixteenth of the smallest current chip's memory.
_MOST_BYTES = 2**30
# For the copies after the first, where they all take the host's memory.
_MOST_SPARE_BYTES = 2**28
_LANES = 128


@dataclass(frozen=True)
class _RowFormat:
    """How the flat rows of a table become examples again."""

    skeleton: Skeleton
    example_shapes: tuple[torch.Size, ...]


class Table(NamedTuple):
    """A data set's columns, with one flat row an example."""

    row_format: _RowFormat
    columns: Tensors


def belongs_on_device(dataset: object, wanted: bool | str, host_copies: int = 0) -> bool:
    """Whether to keep the data set on the device. `wanted` is the recipe's `data.on_device`.

    `host_copies` is how many cores would keep theirs in the host's memory, as CPU devices do.
    """
    if not isinstance(dataset, Arrays):
        if wanted is True:
            raise InputError(
                "data.on_device needs data in memory: tensors, arrays, a built-in data set, or an "
                "image folder with data.cache: true."
            )
        return False
    size = sum(column.nbytes for column in flatten(dataset.columns)[1])
    fits = size <= _MOST_BYTES and size * (host_copies - 1) <= _MOST_SPARE_BYTES
    return fits if wanted == "auto" else bool(wanted)


def as_table(data: Arrays, for_tpu: bool = False) -> Table:
    """Flatten each example, as a TPU would pad a 32 x 32 image fourfold."""
    skeleton, columns = flatten(data.columns)
    row_format = _RowFormat(skeleton, tuple(column.shape[1:] for column in columns))
    flat = [column.flatten(1) if column.ndim > 2 else column for column in columns]
    return Table(row_format, list(map(_in_whole_lanes, flat)) if for_tpu else flat)


def _in_whole_lanes(column: torch.Tensor) -> torch.Tensor:
    """Pad wide rows, or the TPU compiler has the table copied whole at every execution."""
    is_ragged = column.ndim == 2 and column.shape[1] > _LANES // 2 and column.shape[1] % _LANES
    return F.pad(column, (0, -column.shape[1] % _LANES)) if is_ragged else column


def take(table: Table, indices: torch.Tensor) -> Any:
    row_format, columns = table
    examples = []
    for column, shape in zip(columns, row_format.example_shapes, strict=True):
        # The sampler's indices are in range, and this form gets no device-side assert.
        rows = torch.ops.aten.index_select(column, 0, indices)
        if rows.shape[1:].numel() > shape.numel():
            rows = rows[:, : shape.numel()].contiguous()
        examples.append(rows.view(len(indices), *shape))
    return row_format.skeleton.fill(examples)
