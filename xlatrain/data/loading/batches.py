"""Fetching examples and collating them into batches of plain tensors."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, default_collate

from xlatrain.data.loading.buckets import Lengths
from xlatrain.data.splits import Collate
from xlatrain.errors import InputError
from xlatrain.seeding import Purpose, derive, generator_states, seeded
from xlatrain.trees import Skeleton, Tensors, Tree, Unusable, flatten, shapes

# Examples for validation and prediction are read as an epoch that training never reaches.
EVALUATION_EPOCH = -1
_MOST_BYTES_COPIED = 2**16
_COPIED_TYPES = (torch.int64, torch.int32, torch.float32, torch.uint8, torch.bool)


@dataclass(frozen=True)
class FlatBatch:
    """A batch on the host: `{"indices": ..., "examples": ...}`, as its tensors and the rest."""

    skeleton: Skeleton
    tensors: Tensors
    size: int
    # Whether the user's collate_fn drew random numbers for it, outside training.
    is_random: bool = False
    # What `Padding` has added to each of its ragged axes, once it has left any loader process.
    added: Lengths = ()

    def __reduce__(self) -> tuple[Any, ...]:
        # From a loader process, each tensor comes in shared memory, at the cost of a connection.
        tensors = [
            t.numpy()
            if t.nbytes < _MOST_BYTES_COPIED
            and t.dtype in _COPIED_TYPES
            and t.layout == torch.strided
            else t
            for t in self.tensors
        ]
        return _unpickled, (self.skeleton, tensors, self.size, self.is_random)

    @property
    def tree(self) -> Tree:
        return self.skeleton.fill(self.tensors)

    @property
    def form(self) -> str:
        """Batches of one form can share a program."""
        return f"{self.skeleton.text}{shapes(self.tensors)}"


def _unpickled(skeleton: Skeleton, tensors: list[Any], size: int, is_random: bool) -> FlatBatch:
    return FlatBatch(skeleton, list(map(torch.as_tensor, tensors)), size, is_random)


@dataclass(frozen=True)
class Fetcher(Dataset[FlatBatch | InputError]):
    """Maps `(epoch, indices)` to a batch. An example depends on its epoch and index alone."""

    dataset: Any
    collate: Collate | None
    seed: int

    def __getitem__(self, request: tuple[int, list[int]]) -> FlatBatch | InputError:
        epoch, indices = request
        try:
            examples = []
            for index in indices:
                with seeded(self.example_seed(epoch, index)):
                    examples.append(self.dataset[index])
            return self.batch(epoch, indices, examples)
        except StopIteration as error:  # A DataLoader would take it for the end of the data.
            raise RuntimeError("The data set raised StopIteration.") from error
        except InputError as error:
            return error  # Raised in a loader process, it would come back inside a traceback.

    def example_seed(self, epoch: int, index: int) -> int:
        return derive(self.seed, Purpose.EXAMPLE, epoch, index)

    def batch(self, epoch: int, indices: list[int], examples: list[Any]) -> FlatBatch:
        training, is_random = epoch != EVALUATION_EPOCH, False
        if self.collate is None or (self.collate.train if training else self.collate.val) is None:
            collated = _collate(indices, examples)
        else:
            with seeded(derive(self.seed, Purpose.COLLATE, epoch, indices[0])):
                before = None if training else generator_states()
                collated = self.collate(examples, training)
                is_random = not training and generator_states() != before
        tree = {"indices": torch.tensor(indices), "examples": _plain(collated, "batch")}
        return FlatBatch(*flatten(tree), size=len(indices), is_random=is_random)


def _collate(indices: list[int], examples: list[Any]) -> Tree:
    try:
        return default_collate(examples)
    except (RuntimeError, TypeError, KeyError) as error:
        outlines = [_outline(example) for example in examples]
        for index, outline in zip(indices, outlines, strict=True):
            if outline != outlines[0]:
                raise InputError(
                    f"Examples differ in shape: example {indices[0]} is {outlines[0]} and example "
                    f"{index} is {outline}. Resize or pad them to one shape, in the data set or in "
                    "data.collate_fn."
                ) from None
        raise InputError(
            f"Examples like {outlines[0]} cannot be stacked into a batch ({error}). Return "
            "tensors, arrays or numbers, or set data.collate_fn."
        ) from None


def _outline(example: Any) -> Any:
    if isinstance(example, torch.Tensor | np.ndarray):
        return list(example.shape)
    if isinstance(example, Mapping):
        return {key: _outline(value) for key, value in example.items()}
    if isinstance(example, list | tuple):
        if example and all(isinstance(item, int | float) for item in example):
            return f"{len(example)} numbers"
        return tuple(_outline(item) for item in example)
    return type(example).__name__


def _plain(value: Any, path: str) -> Tree:
    """Only tensors reach the device. Anything else would be frozen at its first value."""
    if isinstance(value, int | float | np.generic | np.ndarray) and not _is_text(value):
        value = torch.as_tensor(np.array(value))
    if isinstance(value, torch.Tensor):
        # A TPU has no float64, and Python's floats collate to it.
        value = value.detach().as_subclass(torch.Tensor)
        return value.float() if value.dtype == torch.float64 else value
    if isinstance(value, Mapping):
        return {key: _plain(item, f"{path}[{key!r}]") for key, item in value.items()}
    if isinstance(value, list | tuple) and not _is_text(value):
        items = [_plain(item, f"{path}[{i}]") for i, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if value is None:
        return None
    return Unusable(
        f"{path} is a {type(value).__name__}, and only tensors reach the step. Turn it into "
        "tensors in the data set or in data.collate_fn."
    )


def _is_text(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "OSU"
    return isinstance(value, Sequence) and len(value) > 0 and isinstance(value[0], str | bytes)


def groups(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    """Lists of `size` items, of which the last may be shorter."""
    remaining = iter(items)
    while group := list(itertools.islice(remaining, size)):
        yield group
