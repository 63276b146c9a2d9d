"""The batch sources for data sets that are read by index, and the choice among all sources."""

import itertools
from abc import abstractmethod
from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any

import torch
from torch.utils.data import IterableDataset

from xlatrain.data.loading.base import BatchSource, LoadingOptions, Share
from xlatrain.data.loading.batches import EVALUATION_EPOCH, Fetcher, FlatBatch, groups
from xlatrain.data.loading.chunks import Chunk, pad_rows
from xlatrain.data.loading.loader import Loader
from xlatrain.data.loading.sampling import evaluation_indices, grouped_by_bucket, training_indices
from xlatrain.data.loading.streaming import StreamBatches
from xlatrain.data.loading.table import Table
from xlatrain.data.splits import Arrays, Bucketed
from xlatrain.trees import Tensors, flatten

# About five chunks are under way at once: being stacked, queued, uploaded and used.
_CHUNK_BYTES = 16 * 2**20
_INDEX_STEPS = 128


def batch_source(
    fetcher: Fetcher,
    share: Share,
    options: LoadingOptions,
    table: Table | None = None,
    weights: torch.Tensor | None = None,
) -> BatchSource:
    """The source for the fetcher's kind of data set.

    `table` is the copy of `Arrays` on the device. With `weights`, training draws examples with
    replacement, in proportion to them.
    """
    if isinstance(fetcher.dataset, IterableDataset):
        return StreamBatches(fetcher, share, options)
    if isinstance(fetcher.dataset, Arrays):
        return ArrayBatches(fetcher, share, options, weights, table)
    kind = BucketedBatches if isinstance(fetcher.dataset, Bucketed) else IndexedBatches
    return kind(fetcher, share, options, weights)


class _SampledBatches(BatchSource):
    """A source whose order comes from a sampler, so that it has no position to save."""

    examples: int
    _MOST_STEPS = 64

    def __init__(
        self, fetcher: Fetcher, share: Share, options: LoadingOptions, weights: torch.Tensor | None
    ) -> None:
        super().__init__(fetcher, share, options)
        self._weights = weights

    def epoch(self, epoch: int, skip: int, most: int | None) -> Iterator[Chunk]:
        # One step more tells whether the epoch ends here; the loop never runs it.
        steps = slice(skip, None if most is None else skip + most + 1)
        return self._training_chunks(epoch, steps)

    def in_order(self, most_examples: int | None) -> Iterator[Chunk]:
        share, indices = self.share, partial(evaluation_indices, self.examples, most_examples)
        mine = indices(share.ordinal, share.cores, share.batch_size)
        if not self._options.in_lockstep:
            return self._evaluation_chunks(mine, mine)
        # So that the cores' chunks are alike, but for those of a last round that is not full.
        rounds = indices(0, 1, share.global_batch_size)
        full = sum(len(round_) == share.global_batch_size for round_ in rounds)
        parts = (mine[:full], mine[full:]), (rounds[:full], rounds[full:])
        return itertools.chain.from_iterable(map(self._evaluation_chunks, *parts))

    @abstractmethod
    def _training_chunks(self, epoch: int, steps: slice) -> Iterator[Chunk]: ...

    @abstractmethod
    def _evaluation_chunks(self, batches: Tensors, among: Tensors) -> Iterator[Chunk]:
        """Text is padded for all of the examples that its batch is `among`."""

    def _order(self, epoch: int, share: Share) -> torch.Tensor:
        """The indices of an epoch, shaped (steps, accumulate, batch size)."""
        part = share.ordinal, share.cores, share.accumulate, share.batch_size
        return training_indices(self.examples, epoch, self._fetcher.seed, *part, self._weights)

    def _automatic_capacity(self) -> int:
        if self._fetcher.collate is not None:
            return 1  # Its batches may change shape at every step.
        first = self._fetcher[0, [0]]
        if isinstance(first, Exception):
            raise first
        return self._steps_that_fit(sum(tensor.nbytes for tensor in first.tensors))

    def _steps_that_fit(self, example_bytes: int) -> int:
        return min(self._MOST_STEPS, _CHUNK_BYTES // (self.share.examples_per_step * example_bytes))


class ArrayBatches(_SampledBatches):
    """Tensors in memory. A chunk is one indexing of them, or only indices if there is a table."""

    _MOST_STEPS = 512

    def __init__(
        self,
        fetcher: Fetcher,
        share: Share,
        options: LoadingOptions,
        weights: torch.Tensor | None,
        table: Table | None,
    ) -> None:
        self.table = table
        super().__init__(fetcher, share, options, weights)
        self._rows = self.capacity

    def send_indices_ahead(self) -> None:
        if self.table is not None:
            self._rows = self.capacity * max(_INDEX_STEPS // self.capacity, 1)

    def _training_chunks(self, epoch: int, steps: slice) -> Iterator[Chunk]:
        return self._slices(self._order(epoch, self.share)[steps])

    def _evaluation_chunks(self, batches: Tensors, among: Tensors) -> Iterator[Chunk]:
        blocks = (torch.stack(list(same))[:, None] for _, same in itertools.groupby(batches, len))
        return itertools.chain.from_iterable(map(self._slices, blocks))

    def _slices(self, block: torch.Tensor) -> Iterator[Chunk]:
        """`block` holds indices, and is shaped (steps, accumulate, batch size)."""
        size = block.shape[-1]
        capacity = self._rows if size == self.share.batch_size else 1
        for start in range(0, len(block), capacity):
            rows = block[start : start + capacity]
            indices = pad_rows(rows, capacity)
            examples = self._dataset[indices] if self.table is None else None
            tree = {"indices": indices, "examples": examples}
            yield Chunk([tree], len(rows), size, ends_epoch=start + capacity >= len(block))

    def _automatic_capacity(self) -> int:
        if self.table is None:
            return super()._automatic_capacity()
        return self._steps_that_fit(torch.int64.itemsize)


class BucketedBatches(_SampledBatches):
    """Tokenised text. Each batch is padded to the smallest of a few lengths that holds it."""

    def __init__(
        self, fetcher: Fetcher, share: Share, options: LoadingOptions, weights: torch.Tensor | None
    ) -> None:
        super().__init__(fetcher, share, options, weights)
        self._is_grouped = options.groups_by_length and self._dataset.bucket_numbers is not None

    def state_dict(self, epoch: int, step_in_epoch: int) -> dict[str, Any] | None:
        return {"grouped_by_length": True} if self._is_grouped else None

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """A run that an earlier release began was not grouped, and keeps its order."""
        self._is_grouped &= state is not None

    def _training_chunks(self, epoch: int, steps: slice) -> Iterator[Chunk]:
        share = self.share
        whole = self._order(epoch, Share(0, 1, share.global_batch_size)).flatten(1)
        if self._is_grouped:
            whole = grouped_by_bucket(
                whole, self._dataset.bucket_numbers, epoch, self._fetcher.seed
            )

        def batches(step: torch.Tensor) -> list[FlatBatch]:
            # Every core pads for the whole step's examples, so none has to pad again.
            mine = step[share.ordinal :: share.cores].contiguous()
            return [self._padded(rows, step) for rows in mine.split(share.batch_size)]

        return self._gather(map(batches, whole[steps]))

    def _evaluation_chunks(self, batches: Tensors, among: Tensors) -> Iterator[Chunk]:
        return self._gather([batch] for batch in map(self._padded, batches, among))

    def _padded(self, indices: torch.Tensor, among: torch.Tensor) -> FlatBatch:
        tree = {"indices": indices, "examples": self._dataset.padded(indices, among)}
        return FlatBatch(*flatten(tree), size=len(indices))


class IndexedBatches(_SampledBatches):
    """Any map-style data set. A DataLoader reads its examples one by one, and collates them."""

    def _training_chunks(self, epoch: int, steps: slice) -> Iterator[Chunk]:
        return self._load(epoch, self._order(epoch, self.share)[steps].flatten(0, 1))

    def _evaluation_chunks(self, batches: Tensors, among: Tensors) -> Iterator[Chunk]:
        return self._load(EVALUATION_EPOCH, batches)

    def _load(self, epoch: int, batches: torch.Tensor | list[torch.Tensor]) -> Iterator[Chunk]:
        loaded = self._loader.read((epoch, indices.tolist()) for indices in batches)
        return self._gather(groups(loaded, self.share.accumulate))

    @cached_property
    def _loader(self) -> Loader:
        return Loader(self._fetcher, self._count_workers(), self._workers_are_required)
