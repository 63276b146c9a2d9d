"""`BatchSource`: what training, evaluation and prediction ask of any kind of data."""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass, replace
from typing import Any

from xlatrain.data.io.files import Report
from xlatrain.data.loading.batches import EVALUATION_EPOCH, Fetcher, FlatBatch
from xlatrain.data.loading.chunks import Chunk, gather_chunks
from xlatrain.data.loading.padding import Padding
from xlatrain.data.loading.ragged import Sample, sample_of
from xlatrain.data.loading.table import Table
from xlatrain.data.splits import Arrays, Bucketed
from xlatrain.trees import flatten
from xlatrain.worker.all_gather import HostAllGather

_FILLING_SECONDS = 1.0
# For fewer, starting loader processes takes longer than they save.
_FEWEST_EXAMPLES_FOR_WORKERS = 2000
_MOST_WORKERS = 16


@dataclass(frozen=True)
class Share:
    """This core's part of each step: `accumulate` batches of `batch_size` examples."""

    ordinal: int
    cores: int
    batch_size: int
    accumulate: int = 1

    @property
    def examples_per_step(self) -> int:
        return self.accumulate * self.batch_size

    @property
    def global_batch_size(self) -> int:
        return self.cores * self.examples_per_step


@dataclass(frozen=True, kw_only=True)
class LoadingOptions:
    """How a core loads batches. These are the same for all the data sets of a run."""

    # The steps in a chunk. None chooses them from the size of an example.
    steps_per_execution: int | None = None
    num_workers: int | str = 0
    cores_on_host: int = 1
    # Whether training puts examples of one bucket into the same steps.
    groups_by_length: bool = False
    # Workers that share every program must cut their chunks alike, so none ends a chunk early.
    in_lockstep: bool = False
    # Joins the cores that share a stream.
    all_gather: HostAllGather | None = None
    # The heartbeat, which is called for each batch. Returns whether the run is stopping.
    tick: Callable[[], bool] = bool
    notice: Report = lambda text: None


class BatchSource(ABC):
    """Gives one core its batches of one data set, stacked into chunks of several steps."""

    # The data set's copy on the device, if it has one. Chunks then hold only indices.
    table: Table | None = None
    # How its ragged batches are padded to a few lengths, once a trial has shown that they can be.
    padding: Padding | None = None

    def __init__(self, fetcher: Fetcher, share: Share, options: LoadingOptions) -> None:
        self.share, self._fetcher, self._options = share, fetcher, options
        self._dataset = fetcher.dataset
        self.examples = len(self._dataset) if isinstance(self._dataset, Sized) else None
        wanted = options.steps_per_execution or self._automatic_capacity()
        if self.examples is not None:
            wanted = min(wanted, -(-self.examples // share.global_batch_size))
        # The most steps that one execution runs.
        self.capacity = max(wanted, 1)

    @abstractmethod
    def epoch(self, epoch: int, skip: int, most: int | None) -> Iterator[Chunk]:
        """Shuffled training steps, from step `skip` of the epoch on, and `most` at the most."""

    @abstractmethod
    def in_order(self, most_examples: int | None) -> Iterator[Chunk]:
        """For evaluation and prediction: each example once, over all cores."""

    @property
    def may_be_ragged(self) -> bool:
        """Without a collate_fn, only batches of one example can differ in shape."""
        is_shaped = isinstance(self._dataset, Arrays | Bucketed)
        return not is_shaped and (self._fetcher.collate is not None or self.share.batch_size == 1)

    def sample(self, training: bool) -> Sample:
        """Some batches like its own, if they differ in shape and there is more than one."""
        if not training and self.examples is not None and self.examples <= self.share.batch_size:
            return Sample([], [])
        return sample_of(self._fetcher, 0 if training else EVALUATION_EPOCH, self.share.batch_size)

    def state_dict(self, epoch: int, step_in_epoch: int) -> dict[str, Any] | None:
        """What a checkpoint needs to resume after that step, as JSON. All cores call it together.

        It takes the step because loading runs ahead of training. It is None where the seed, the
        epoch and the step already decide what comes next, as they do for most data.
        """
        return None

    def load_state_dict(self, state: dict[str, Any] | None) -> None:  # noqa: B027 - optional
        """Makes the next `epoch` continue from what `state_dict` returned."""

    def send_indices_ahead(self) -> None:  # noqa: B027 - optional
        """If chunks hold only indices, makes each serve many executions, to save uploads."""

    @abstractmethod
    def _automatic_capacity(self) -> int:
        """The steps in a chunk if the recipe does not say. It must be the same on every core."""

    @property
    def _workers_are_required(self) -> bool:
        return isinstance(self._options.num_workers, int)

    def _count_workers(self) -> int:
        """`num_workers`, or this core's share of the host's CPUs, less one for itself."""
        if isinstance(self._options.num_workers, int):
            return self._options.num_workers
        if self.examples is not None and self.examples < _FEWEST_EXAMPLES_FOR_WORKERS:
            return 0
        cpus = len(os.sched_getaffinity(0)) // self._options.cores_on_host
        return max(0, min(cpus - 1, _MOST_WORKERS))

    def _gather(self, steps: Iterable[list[FlatBatch]], may_hurry: bool = True) -> Iterator[Chunk]:
        """Stacks steps into chunks. If it `may_hurry`, a chunk that fills slowly ends early."""

        def hurry() -> bool:
            return has_waited() and may_hurry

        has_waited, capacity = self._start_waiting(), self.capacity
        if self.padding:
            steps = map(self._in_one_bucket, steps)
            if self._options.in_lockstep:  # Each host's chunk would end where its bucket changes.
                capacity = 1
        for chunk in gather_chunks(steps, capacity, self.share.batch_size, hurry):
            yield chunk
            has_waited = self._start_waiting()

    def _in_one_bucket(self, step: list[FlatBatch]) -> list[FlatBatch]:
        padding, trees = self.padding, [batch.tree for batch in step]
        if padding is None or (lengths := padding.bucket(trees)) is None:
            return step
        return [
            replace(
                batch,
                tensors=flatten(padding.padded(tree, lengths))[1],
                added=padding.added(tree, lengths),
            )
            for batch, tree in zip(step, trees, strict=True)
        ]

    def _start_waiting(self) -> Callable[[], bool]:
        """Starts a timer, and returns a function that says when a chunk should end early."""
        options, started = self._options, time.monotonic()

        def hurry() -> bool:
            is_slow = time.monotonic() - started > _FILLING_SECONDS
            is_due = options.tick() or (is_slow and options.steps_per_execution is None)
            return is_due and not options.in_lockstep

        return hurry
