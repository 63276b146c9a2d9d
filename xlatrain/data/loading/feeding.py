"""One core's supply of chunks from a data set: in memory, by index, or as a stream."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass, replace

import torch
from torch.utils.data import IterableDataset

from xlatrain.data.io.files import Report
from xlatrain.data.loading.batches import EVALUATION_EPOCH, Fetcher, FlatBatch
from xlatrain.data.loading.chunks import Chunk, gather_chunks, pad_rows
from xlatrain.data.loading.loader import Loader, automatic_workers
from xlatrain.data.loading.readers import groups
from xlatrain.data.loading.sampling import evaluation_indices, training_indices
from xlatrain.data.loading.streaming import StreamReading
from xlatrain.data.loading.table import Table
from xlatrain.data.splits import Arrays, Bucketed
from xlatrain.trees import flatten
from xlatrain.worker.all_gather import HostAllGather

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
    """Makes one core's chunks from a data set.

    `table` is the data set's copy on the device, if it has one; chunks then hold only indices.
    `tick` is called for each batch that is loaded, and says whether the run is stopping. Feeds
    `in_lockstep` with other hosts' never end a chunk early, so that all cut theirs alike.
    `all_gather` joins the cores that share a stream.
    """

    def __init__(
        self,
        fetcher: Fetcher,
        share: Share,
        steps_per_execution: int | None,
        workers: int | str,
        table: Table | None,
        tick: Callable[[], bool],
        in_lockstep: bool = False,
        all_gather: HostAllGather | None = None,
        notice: Report = lambda text: None,
        weights: torch.Tensor | None = None,
    ) -> None:
        self._weights = weights
        self.share, self.table, self._in_lockstep = share, table, in_lockstep
        self._fetcher, self._tick = fetcher, tick
        self._dataset = fetcher.dataset
        self._loader: Loader | None = None
        self.examples = len(self._dataset) if isinstance(self._dataset, Sized) else None
        # How many loader processes to start, and whether the user has asked for them.
        self._workers = (
            (workers, True)
            if isinstance(workers, int)
            else (automatic_workers(self.examples, share.cores_on_host), False)
        )
        self.stream: StreamReading | None = None
        if isinstance(self._dataset, IterableDataset):
            self.stream = StreamReading(fetcher, share, self._workers, all_gather, tick, notice)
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
        if self.stream:
            return self._stream_chunks(self.stream, epoch, skip, most)
        assert self.examples is not None
        order = training_indices(
            self.examples,
            epoch,
            self._fetcher.seed,
            share.ordinal,
            share.cores,
            share.accumulate,
            share.batch_size,
            self._weights,
        )[skip:]
        order = order if most is None else order[: most + 1]
        if isinstance(self._dataset, Bucketed):
            # Every core pads for the whole step's examples, so that all run the same program.
            whole = training_indices(
                self.examples,
                epoch,
                self._fetcher.seed,
                0,
                1,
                1,
                share.global_batch_size,
                self._weights,
            )
            steps = zip(order, whole[skip:], strict=False)
            return self._gather([self._padded(rows, step) for rows in mine] for mine, step in steps)
        return self._by_index(epoch, [order])

    def in_order(self, most_examples: int | None) -> Iterator[Chunk]:
        """Each example once, over all cores."""
        if self.stream:
            return self._gather([batch] for batch in self.stream.batches(most_examples))
        assert self.examples is not None
        share = self.share
        batches = evaluation_indices(
            self.examples, most_examples, share.ordinal, share.cores, share.batch_size
        )
        if isinstance(self._dataset, Bucketed):
            return self._gather([self._padded(rows, rows)] for rows in batches)
        by_size = (list(group) for _, group in itertools.groupby(batches, len))
        return self._by_index(EVALUATION_EPOCH, [torch.stack(g)[:, None] for g in by_size])

    def _by_index(self, epoch: int, blocks: list[torch.Tensor]) -> Iterator[Chunk]:
        """Each block is shaped (steps, accumulate, batch size)."""
        if isinstance(self._dataset, Arrays):
            return (chunk for block in blocks for chunk in self._slices(block))
        if self._loader is None:
            self._loader = Loader(self._fetcher, *self._workers)
        requests = ((epoch, row.tolist()) for block in blocks for row in block.flatten(0, 1))
        return self._gather(groups(self._loader.read(requests), self.share.accumulate))

    def _slices(self, block: torch.Tensor) -> Iterator[Chunk]:
        size = block.shape[-1]
        capacity = self._rows if size == self.share.batch_size else 1
        for start in range(0, len(block), capacity):
            rows = block[start : start + capacity]
            indices = pad_rows(rows, capacity)
            examples = self._dataset[indices] if self.table is None else None
            tree = {"indices": indices, "examples": examples}
            yield Chunk([tree], len(rows), size, ends_epoch=start + capacity >= len(block))

    def _padded(self, indices: torch.Tensor, among: torch.Tensor) -> FlatBatch:
        tree = {"indices": indices, "examples": self._dataset.padded(indices, among)}
        return FlatBatch(*flatten(tree), size=len(indices))

    def _gather(self, steps: Iterable[list[FlatBatch]], may_hurry: bool = True) -> Iterator[Chunk]:
        def hurry() -> bool:
            return has_waited() and may_hurry

        has_waited = self._start_waiting()
        for chunk in gather_chunks(steps, self.capacity, self.share.batch_size, hurry):
            yield chunk
            has_waited = self._start_waiting()

    def _start_waiting(self) -> Callable[[], bool]:
        """Gives a function that says when a chunk has been filling for long enough."""
        started = time.monotonic()

        def hurry() -> bool:
            is_slow = self._chooses_size and time.monotonic() - started > _FILLING_SECONDS
            return (self._tick() or is_slow) and not self._in_lockstep

        return hurry

    def _stream_chunks(
        self, stream: StreamReading, epoch: int, skip: int, most: int | None
    ) -> Iterator[Chunk]:
        # One step more tells whether the epoch ends here; the loop never runs it.
        left = None if most is None else most + 1
        for steps, is_last in stream.rounds(epoch, skip, self.capacity, self._start_waiting):
            for chunk in self._gather(
                itertools.islice(steps, left), may_hurry=not isinstance(steps, list)
            ):
                yield replace(chunk, ends_epoch=chunk.ends_epoch and is_last)
                left = left and left - chunk.steps
            if left == 0:
                return

    def _automatic_capacity(self) -> int:
        """From the first example, which is the same on every core."""
        per_step = self.share.accumulate * self.share.batch_size
        if self.table is not None:
            return min(_MOST_STEPS_IN_MEMORY, _CHUNK_BYTES // (8 * per_step))
        if self._fetcher.collate is not None:
            return 1  # Its batches may change shape at every step.
        if self.stream:
            return _STREAM_STEPS  # Looking at an example could use it up.
        first = self._fetcher[0, [0]]
        if isinstance(first, Exception):
            raise first
        most = _MOST_STEPS_IN_MEMORY if isinstance(self._dataset, Arrays) else _MOST_STEPS_LOADED
        return min(most, _CHUNK_BYTES // (per_step * sum(t.nbytes for t in first.tensors)))
