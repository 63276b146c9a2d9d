"""Finding which lengths differ among a `collate_fn`'s batches, and how it may pad them.

All of it is read off a sample of batches. Nothing here shows that more padding is harmless: the
trial in `training/padding/` does that.
"""

import itertools
import math
import random
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from statistics import mode
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import IterableDataset

from xlatrain.data.loading.batches import Fetcher, FlatBatch, groups
from xlatrain.data.loading.buckets import LANES, choose_buckets
from xlatrain.data.loading.padding import Padding, Place, RaggedAxis
from xlatrain.data.sources.streams.stream import own_copy
from xlatrain.data.sources.text.tokens import IGNORED
from xlatrain.seeding import seeded
from xlatrain.trees import Tensors, Tree, flatten, signature_of, tensors_in

# So many examples are read, or if all are of one shape, only the first few.
_MOST_EXAMPLES, _FEW_EXAMPLES = 512, 64
# They are drawn into batches of the run's size, twice over on average.
_FEWEST_BATCHES, _MOST_BATCHES = 8, 256
_MOST_BYTES = 2**26
_STEPS_SIMULATED = 256


class Sample(NamedTuple):
    """Collated batches: some of the run's size, and for a cheaper trial some of two examples."""

    batches: list[Tree]
    pairs: list[Tree]


def sample_of(fetcher: Fetcher, epoch: int, batch_size: int) -> Sample:
    """Batches of examples from all over a data set, or a stream's start. Empty if all are alike."""
    examples: list[tuple[int, Any]] = []

    def collated(chosen: list[tuple[int, Any]]) -> FlatBatch:
        return fetcher.batch(epoch, [index for index, _ in chosen], [row for _, row in chosen])

    def smallest() -> Iterator[FlatBatch]:
        size, forms = min(batch_size, 2), set[str]()
        for chosen in groups(itertools.islice(_examples(fetcher.dataset), _MOST_EXAMPLES), size):
            if len(chosen) < size or (len(examples) >= _FEW_EXAMPLES and len(forms) == 1):
                return
            examples.extend(chosen)
            yield (batch := collated(chosen))
            forms.add(batch.form)

    with seeded(fetcher.seed):
        small = _while_small(smallest())
    if len(set(map(signature_of, small))) < 2:
        return Sample([], [])
    if batch_size == 1:
        with suppress(Exception):  # Only a pair shows its filler, but it need not take one.
            return Sample(small, _while_small(map(collated, groups(examples[:_FEW_EXAMPLES], 2))))
        return Sample(small, [])
    count = min(max(2 * _MOST_EXAMPLES // batch_size, _FEWEST_BATCHES), _MOST_BATCHES)
    draws = random.Random(fetcher.seed)
    batches = (collated(draws.choices(examples, k=batch_size)) for _ in range(count))
    return Sample(small if batch_size == 2 else _while_small(batches), small)


def _examples(dataset: Any) -> Iterator[tuple[int, Any]]:
    if isinstance(dataset, IterableDataset):
        return enumerate(own_copy(dataset))
    indices = random.sample(range(len(dataset)), min(_MOST_EXAMPLES, len(dataset)))
    return ((index, dataset[index]) for index in indices)


def _while_small(batches: Iterator[FlatBatch]) -> list[Tree]:
    kept, size = [], 0
    for batch in batches:
        kept.append(batch.tree)
        size += sum(tensor.nbytes for tensor in batch.tensors)
        if size > _MOST_BYTES and len(kept) >= _FEWEST_BATCHES:
            break
    return kept


def paddings_of(sample: Sample) -> list[Padding]:
    """The ways to pad the batches that are worth a trial, best first. Empty if they are alike.

    They have no buckets yet, and each axis's limit is the longest length that was seen.
    """

    def kind(batch: Tree) -> tuple[Any, ...]:
        skeleton, tensors = flatten(batch)
        return len(batch["indices"]), skeleton.text, *(tensor.ndim for tensor in tensors)

    def columns(batches: list[Tree]) -> list[Tensors]:
        return [list(column) for column in zip(*map(tensors_in, batches), strict=True)]

    if not sample.batches:
        return []
    usual = mode(map(kind, sample.batches))
    batches = [batch for batch in sample.batches if kind(batch) == usual]
    pairs = [pair for pair in sample.pairs if kind(pair)[1:] == usual[1:]]
    plain = _ragged_axes(columns(batches))
    seen = [_as_collated(ragged, columns(batches + pairs)) for ragged in plain]
    # At the end comes first, as padding there moves no position.
    at_end = [replace(ragged, at_start=False) for ragged in seen]
    labels = _labels(batches[0])
    ways = (at_end, seen, *([_ignoring(a, labels) for a in axes] for axes in (at_end, plain)))
    return [Padding(usual[1], axes) for axes in dict.fromkeys(map(tuple, ways)) if axes]


def _ragged_axes(columns: list[Tensors]) -> list[RaggedAxis]:
    """Places whose sizes rise and fall together share an axis. All are filled with 0."""
    by_changes: dict[tuple[int, ...], list[tuple[int, int, np.ndarray]]] = defaultdict(list)
    for number, column in enumerate(columns):
        for axis in range(-column[0].ndim, 0):
            sizes = np.array([tensor.shape[axis] for tensor in column])
            if np.ptp(sizes):
                by_changes[tuple(sizes - sizes[0])].append((number, axis, sizes))
    axes = []
    for members in by_changes.values():
        lengths = np.max([sizes for *_, sizes in members], 0)
        places = tuple(Place(n, axis, int(lengths[0] - sizes[0])) for n, axis, sizes in members)
        axes.append(RaggedAxis(places, int(lengths.max()), math.gcd(*lengths.tolist())))
    return axes


def _as_collated(ragged: RaggedAxis, columns: list[Tensors]) -> RaggedAxis:
    """With the side and the fillers that the batches show, if any of their rows is padded.

    A row counts as padded if it ends in a repeated value, in the place whose values vary most:
    a mask or the labels may end so in a full row too.
    """

    def ends(place: Place, at_start: bool) -> Tensors:
        """For each batch, the outer two values of each row, shaped (rows, features, 2)."""
        rows = (tensor.movedim(place.axis, -1) for tensor in columns[place.tensor])
        outer = (r[..., :2].flip(-1) if at_start else r[..., -2:] for r in rows)
        return [torch.atleast_2d(part)[:, None].flatten(1, -2) for part in outer]

    def padded_rows(at_start: bool) -> Tensors:
        return [(e[..., :1] == e[..., 1:]).any(2).all(1) for e in ends(varied, at_start)]

    def filled(place: Place) -> Place:
        pairs = zip(ends(place, at_start), padded, strict=True)
        found = (
            e[rows, :1, -1].flatten() for e, rows in pairs if len(e) == len(rows) and rows.any()
        )
        return place._replace(filler=mode([v for values in found for v in values.tolist()] or [0]))

    varied = max(ragged.places, key=lambda place: len(columns[place.tensor][0].real.unique()))
    at_start = max((False, True), key=lambda side: int(torch.cat(padded_rows(side)).sum()))
    padded = padded_rows(at_start)
    return replace(ragged, places=tuple(map(filled, ragged.places)), at_start=at_start)


def _labels(batch: Tree) -> set[int]:
    """Which of the tensors may be a cross entropy's labels: by their key, or as a tuple's last."""
    tensors = signature_of(batch).tensors
    last = len(tensors) - 1 if isinstance(batch["examples"], tuple) else None
    return {
        number
        for number, (path, _, dtype) in enumerate(tensors)
        if dtype == torch.int64 and ("label" in path or number == last)
    }


def _ignoring(ragged: RaggedAxis, labels: set[int]) -> RaggedAxis:
    places = (p._replace(filler=IGNORED) if p.tensor in labels else p for p in ragged.places)
    return replace(ragged, places=tuple(places))


def with_buckets(padding: Padding, batches: list[Tree], batches_in_step: int) -> Padding:
    """With the buckets that suit steps of so many batches like these, which all share one."""
    rounded = np.array(
        [
            [ragged.rounded(n, LANES) for ragged, n in zip(padding.axes, lengths, strict=True)]
            for lengths in filter(None, map(padding.lengths, batches))
        ]
    )
    steps = np.random.default_rng(0).choice(rounded, (_STEPS_SIMULATED, batches_in_step)).max(1)
    return replace(padding, buckets=choose_buckets(np.vstack([steps, rounded.max(0)])))
