"""One core's supply of chunks from a data set: in memory, by index, or as a stream."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import IterableDataset

from xlatrain.data.feed.batches import Batch, Fetcher
from xlatrain.data.feed.chunks import Chunk, Step, gather_chunks, pad_rows
from xlatrain.data.feed.loader import Loader, automatic_workers
from xlatrain.data.feed.sampling import evaluation_indices, training_indices
from xlatrain.data.splits import Arrays, Bucketed
from xlatrain.seeding import seeded
from xlatrain.trees import Tree, flatten

# Validation examples are seeded as an epoch that training never reaches.
_EVALUATION_EPOCH = -1
# About five chunks are under way at once: being stacked, queued, uploaded and used.
_CHUNK_BYTES = 16 * 2**20
_MOST_STEPS_IN_MEMORY, _MOST_STEPS_LOADED, _STREAM_STEPS = 512, 64, 8
_INDEX_STEPS = 128
_FILLING_SECONDS = 1.0


@dataclass(frozen=True)
class Share:
    """This core's part of each step."""

    ordinal: int
    cores: int
    batch_size: int
    accumulate: int = 1
    cores_on_host: int = 1

    @property
    def global_batch_size(self) -> int:
        return self.cores * self.accumulate * self.batch_size


class Feed:
    """`table` is the data set's copy on the device, if it has one; chunks then hold only indices.

    `tick` is called for each batch that is loaded, and says whether the run is stopping. Feeds
    `in_lockstep` with other hosts' never end a chunk early, so that all cut theirs alike.
    """

    def __init__(
        self,
        fetcher: Fetcher,
        share: Share,
        steps_per_execution: int | None,
        workers: int | str,
        table: Tree,
        tick: Callable[[], bool],
        in_lockstep: bool = False,
    ) -> None:
        self.share, self.table, self._in_lockstep = share, table, in_lockstep
        self._fetcher, self._workers, self._tick = fetcher, workers, tick
        self._dataset = fetcher.dataset
        self._loader: Loader | None = None
        self.is_stream = isinstance(self._dataset, IterableDataset)
        self.examples = len(self._dataset) if isinstance(self._dataset, Sized) else None
        self._chooses_size = steps_per_execution is None
        wanted = self._automatic_capacity() if steps_per_execution is None else steps_per_execution
        if self.examples is not None:
            wanted = min(wanted, -(-self.examples // share.global_batch_size))
        self.capacity = self._rows = max(wanted, 1)

    def send_indices_ahead(self) -> None:
        """Let a chunk of mere indices serve many executions: an upload costs as much as one."""
        if self.table is not None:
            self._rows = self.capacity * max(_INDEX_STEPS // self.capacity, 1)

    def epoch(self, epoch: int, skip: int, most: int | None) -> Iterator[Chunk]:
        """Shuffled training steps, from step `skip` of the epoch on, and `most` at the most."""
        share = self.share
        if self.is_stream:
            # One step more tells whether the epoch ends here; the loop never runs it.
            stop = None if most is None else skip + most + 1
            return self._gather(itertools.islice(self._stream_steps(epoch), skip, stop))
        assert self.examples is not None
        order = training_indices(
            self.examples,
            epoch,
            self._fetcher.seed,
            share.ordinal,
            share.cores,
            share.accumulate,
            share.batch_size,
        )[skip:]
        order = order if most is None else order[: most + 1]
        if isinstance(self._dataset, Bucketed):
            # Every core pads for the whole step's examples, so that all run the same program.
            whole = training_indices(
                self.examples, epoch, self._fetcher.seed, 0, 1, 1, share.global_batch_size
            )
            steps = zip(order, whole[skip:], strict=False)
            return self._gather([self._padded(rows, step) for rows in mine] for mine, step in steps)
        return self._by_index(epoch, [order])

    def in_order(self, most_examples: int | None) -> Iterator[Chunk]:
        """Each example once, over all cores."""
        if self.is_stream:
            return self._gather([batch] for batch in self._stream_batches(most_examples))
        assert self.examples is not None
        share = self.share
        batches = evaluation_indices(
            self.examples, most_examples, share.ordinal, share.cores, share.batch_size
        )
        if isinstance(self._dataset, Bucketed):
            return self._gather([self._padded(rows, rows)] for rows in batches)
        by_size = (list(group) for _, group in itertools.groupby(batches, len))
        return self._by_index(_EVALUATION_EPOCH, [torch.stack(g)[:, None] for g in by_size])

    def _by_index(self, epoch: int, blocks: list[torch.Tensor]) -> Iterator[Chunk]:
        """Each block is shaped (steps, accumulate, batch size)."""
        if isinstance(self._dataset, Arrays):
            return (chunk for block in blocks for chunk in self._slices(block))
        if self._loader is None:
            required = isinstance(self._workers, int)
            automatic = automatic_workers(self.examples or 0, self.share.cores_on_host)
            self._loader = Loader(
                self._fetcher, int(self._workers) if required else automatic, required
            )
        requests = ((epoch, row.tolist()) for block in blocks for row in block.flatten(0, 1))
        return self._gather(_groups(self._loader.read(requests), self.share.accumulate))

    def _slices(self, block: torch.Tensor) -> Iterator[Chunk]:
        size = block.shape[-1]
        capacity = self._rows if size == self.share.batch_size else 1
        for start in range(0, len(block), capacity):
            rows = block[start : start + capacity]
            indices = pad_rows(rows, capacity)
            examples = self._dataset[indices] if self.table is None else None
            tree = {"indices": indices, "examples": examples}
            yield Chunk([tree], len(rows), size, ends_epoch=start + capacity >= len(block))

    def _padded(self, indices: torch.Tensor, among: torch.Tensor) -> Batch:
        tree = {"indices": indices, "examples": self._dataset.padded(indices, among)}
        return Batch(*flatten(tree), size=len(indices))

    def _gather(self, steps: Iterable[Step]) -> Iterator[Chunk]:
        def hurry() -> bool:
            is_slow = self._chooses_size and time.monotonic() - started > _FILLING_SECONDS
            return (self._tick() or is_slow) and not self._in_lockstep

        started = time.monotonic()
        for chunk in gather_chunks(steps, self.capacity, self.share.batch_size, hurry):
            yield chunk
            started = time.monotonic()

    def _stream(self, epoch: int) -> Iterator[tuple[int, Any]]:
        """Every core reads the same stream under the same seeds, and keeps its own part."""
        with seeded(self._fetcher.example_seed(epoch, -1)):
            examples = iter(self._dataset)
        for index in itertools.count():
            try:
                with seeded(self._fetcher.example_seed(epoch, index)):
                    example = next(examples)
            except StopIteration:
                return
            self._tick()
            yield index, example

    def _stream_steps(self, epoch: int) -> Iterator[Step]:
        share = self.share
        for group in _groups(self._stream(epoch), share.global_batch_size):
            if len(group) == share.global_batch_size:
                mine = _groups(group[share.ordinal :: share.cores], share.batch_size)
                yield [self._collate(epoch, numbered) for numbered in mine]

    def _stream_batches(self, most_examples: int | None) -> Iterator[Batch]:
        share = self.share
        stream = itertools.islice(self._stream(_EVALUATION_EPOCH), most_examples)
        batches = _groups(stream, share.batch_size)
        for numbered in itertools.islice(batches, share.ordinal, None, share.cores):
            yield self._collate(_EVALUATION_EPOCH, numbered)

    def _collate(self, epoch: int, numbered: list[tuple[int, Any]]) -> Batch:
        indices, examples = zip(*numbered, strict=True)
        return self._fetcher.batch(epoch, list(indices), list(examples))

    def _automatic_capacity(self) -> int:
        """From the first example, which is the same on every core."""
        per_step = self.share.accumulate * self.share.batch_size
        if self.table is not None:
            return min(_MOST_STEPS_IN_MEMORY, _CHUNK_BYTES // (8 * per_step))
        if self._fetcher.collate is not None:
            return 1  # Its batches may change shape at every step.
        if self.is_stream:
            return _STREAM_STEPS  # Looking at an example could use it up.
        first = self._fetcher[0, [0]]
        if isinstance(first, Exception):
            raise first
        most = _MOST_STEPS_IN_MEMORY if isinstance(self._dataset, Arrays) else _MOST_STEPS_LOADED
        return min(most, _CHUNK_BYTES // (per_step * sum(t.nbytes for t in first.tensors)))


def _groups(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    remaining = iter(items)
    while group := list(itertools.islice(remaining, size)):
        yield group
