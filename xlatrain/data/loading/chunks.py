"""Several steps' batches, stacked so that one upload and one execution serve them all."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from xlatrain.data.loading.batches import FlatBatch
from xlatrain.data.loading.buckets import Lengths
from xlatrain.trees import Tree


@dataclass(frozen=True)
class Chunk:
    """The batches of some consecutive steps, on the host. A step has `accumulate` of them."""

    # One tree whose tensors start with (capacity, accumulate). Or, for a single step whose
    # batches differ in shape, one tree for each, starting with (1, 1).
    parts: list[Tree]
    # Rows past this many are padding.
    steps: int
    batch_size: int
    ends_epoch: bool = False
    # Numbers that go with each step, such as its seeds.
    extras: Tree = None
    # For each step, the `added` of its first batch.
    added: Sequence[Lengths] = ()


def gather_chunks(
    steps: Iterable[list[FlatBatch]], capacity: int, batch_size: int, hurry: Callable[[], bool]
) -> Iterator[Chunk]:
    """A chunk ends when it is full, when the shapes change, or when `hurry` says so."""
    held: list[list[FlatBatch]] = []
    held_forms: list[str] = []
    for step in steps:
        forms = [batch.form for batch in step]
        # Waiting for the next step before giving these out tells which chunk is the last.
        if held and (len(held) == capacity or forms != held_forms or _ragged(forms) or hurry()):
            yield _stack(held, capacity, batch_size)
            held = []
        held.append(step)
        held_forms = forms
    if held:
        yield replace(_stack(held, capacity, batch_size), ends_epoch=True)


def _ragged(forms: list[str]) -> bool:
    return len(set(forms)) > 1


def _stack(steps: list[list[FlatBatch]], capacity: int, batch_size: int) -> Chunk:
    first = steps[0][0]
    if _ragged([batch.form for batch in steps[0]]):
        parts = [batch.skeleton.fill([t[None, None] for t in batch.tensors]) for batch in steps[0]]
        return Chunk(parts, 1, first.size)
    rows = capacity if first.size == batch_size else len(steps)
    columns = []
    for i, example in enumerate(first.tensors):
        column = torch.zeros(rows, len(steps[0]), *example.shape, dtype=example.dtype)
        flat = column.flatten(0, 1)[: len(steps) * len(steps[0])]
        torch.stack([batch.tensors[i] for step in steps for batch in step], out=flat)
        columns.append(column)
    added = [step[0].added for step in steps]
    return Chunk([first.skeleton.fill(columns)], len(steps), first.size, added=added)


def pad_rows(rows: torch.Tensor, capacity: int) -> torch.Tensor:
    if len(rows) == capacity:
        return rows
    return torch.cat([rows, rows.new_zeros(capacity - len(rows), *rows.shape[1:])])
