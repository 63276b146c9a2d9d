"""The batch source for streams, and the position after each step that checkpoints store."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from xlatrain.data.loading.base import BatchSource, LoadingOptions, Share
from xlatrain.data.loading.batches import EVALUATION_EPOCH, Fetcher, FlatBatch
from xlatrain.data.loading.chunks import Chunk
from xlatrain.data.loading.collating import random_collate_note
from xlatrain.data.loading.iterator_state import IteratorState, has_state
from xlatrain.data.loading.readers import Portion, Reader, Readers
from xlatrain.data.loading.rebalancing import Peers, Rebalancer
from xlatrain.data.sources.streams.stream import Stream

_AUTOMATIC_STEPS = 8
# More chunks than can lie between the one being read and the one being run.
_CHUNKS_AHEAD = 16
# What a checkpoint calls the iterator states.
_STATES_KEY = "bookmarks"


@dataclass(frozen=True)
class StreamPosition:
    """Where a stream stands after a step. `states` are by reader."""

    epoch: int = 0
    states: dict[int, IteratorState] = field(default_factory=dict)
    # How a sharded stream is read, and whose portion comes next. No readers: all cores read it all.
    readers: int = 0
    cores: int = 0
    turn: int = 0
    # False in a run begun in format 1, which never shuffled its stream anew, nor shared it out.
    sets_epoch: bool = True
    # The source's `order`, in which the iterator states count.
    order: str = ""

    @classmethod
    def from_plain(cls, plain: dict[str, Any] | None) -> "StreamPosition":
        if plain is None:
            return cls(sets_epoch=False)
        fields = dict(plain)
        states = {int(i): IteratorState(*state) for i, state in fields.pop(_STATES_KEY).items()}
        return cls(**fields, states=states)

    def to_plain(self) -> dict[str, Any]:
        fields = dict(vars(self))
        states = {str(i): list(state) for i, state in fields.pop("states").items()}
        return fields | {_STATES_KEY: states}


class StreamBatches(BatchSource):
    """An iterable data set. A core reads its own shards if it is sharded, or else all of it.

    Every core must make its source at the same point, since they agree on the count of readers.
    """

    def __init__(self, fetcher: Fetcher, share: Share, options: LoadingOptions) -> None:
        super().__init__(fetcher, share, options)
        self._tick, self._notice, all_gather = options.tick, options.notice, options.all_gather
        self._workers = self._count_workers()
        self._open: tuple[int, Readers] | None = None
        self._first = StreamPosition()
        stream = self._dataset
        if isinstance(stream, Stream) and stream.is_sharded:
            if all_gather:  # Hosts may differ in CPUs, but must agree on the count of readers.
                self._workers = min(all_gather(self._workers))
            self._peers = Peers(
                all_gather.branch() if all_gather and share.cores > 1 else None, share.ordinal
            )
            wanted = share.cores * max(self._workers, 1)
            readers = min(wanted, stream.source.files or wanted)
            self._first = StreamPosition(readers=readers, cores=share.cores)
        if isinstance(stream, Stream):
            self._first = replace(self._first, order=stream.source.order())
        # How the next epoch is to be read.
        self._plan = self._first
        # By epoch and step in it, for the steps that have been read and may not yet have run.
        self._positions: dict[tuple[int, int], StreamPosition] = {}

    def epoch(self, epoch: int, skip: int, most: int | None) -> Iterator[Chunk]:
        # One step more tells whether the epoch ends here; the loop never runs it.
        left = None if most is None else most + 1
        for steps, is_last in self._rounds(epoch, skip):
            may_hurry = not isinstance(steps, list)
            for chunk in self._gather(itertools.islice(steps, left), may_hurry):
                yield replace(chunk, ends_epoch=chunk.ends_epoch and is_last)
                left = left and left - chunk.steps
            if left == 0:
                return

    def in_order(self, most_examples: int | None) -> Iterator[Chunk]:
        def steps() -> Iterator[list[FlatBatch]]:
            for number, batch in enumerate(self._in_order(most_examples)):
                if batch.is_random and number == 0:
                    self._notice(random_collate_note("validation and prediction"))
                yield [batch]

        return self._gather(steps())

    def state_dict(self, epoch: int, step_in_epoch: int) -> dict[str, Any]:
        """The fields of a `StreamPosition`, with the iterator states of all cores' readers."""
        positions = dict(self._positions)  # The loading thread adds to it.
        passed = [key for key in positions if key <= (epoch, step_in_epoch)]
        mine = positions[max(passed)] if passed else self._first
        everyones = self._options.all_gather(mine) if self._options.all_gather else [mine]
        states = {i: state for at in everyones for i, state in at.states.items()}
        return replace(everyones[0], states=states).to_plain()

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """Continues as the stored run did. On other cores, later epochs are sharded anew."""
        saved = StreamPosition.from_plain(state)
        if saved.order not in ("", self._plan.order):
            self._notice(
                "The stream is in another order than when the run was saved, so the rest of the "
                "epoch may skip some examples and repeat others. Give its shuffle a seed, and sort "
                "its list of files."
            )
        self._first = saved = replace(saved, order=self._plan.order)
        if saved.cores == self.share.cores or not saved.readers:
            if saved.readers and saved.readers != self._plan.readers and self._workers_are_required:
                self._notice(
                    f"The run keeps the {saved.readers} reader(s) that it began with, as its "
                    "order depends on them. Another num_workers does not change their number."
                )
            self._plan = replace(saved, states={}, turn=0)

    def _automatic_capacity(self) -> int:
        # Looking at an example could use it up. A collate_fn may change the shape at every step.
        return 1 if self._fetcher.collate else _AUTOMATIC_STEPS

    def _rounds(self, epoch: int, skip: int) -> Iterator[tuple[Iterable[list[FlatBatch]], bool]]:
        """The steps from `skip` on, in runs that no chunk may span; each says if it is the last."""
        at = self._first if skip else replace(self._plan, epoch=epoch)
        if not at.readers:
            yield self._unsharded(at, epoch, skip), True
            return
        self._tell_of_idle_readers(at.readers)
        readers = self._readers(at.readers)
        at = replace(
            at, states={i: at.states.get(i, IteratorState()) for i in self._mine(at.readers)}
        )
        rebalancer = Rebalancer(
            self._peers,
            readers.portions(epoch, at.states),
            lambda: readers.left_over,
            partial(self._reader().collate, epoch),
            self.share.examples_per_step,
            at.turn % self.share.cores,
        )
        step = skip
        for steps, dropped in rebalancer.rounds(self.capacity, self._start_waiting):
            for balanced in steps:
                step += 1
                at = replace(at, states=at.states | balanced.states, turn=balanced.turn)
                self._record_position(at, step)
            if readers.has_empty_shard:
                self._notice(
                    f"Some of the stream's {at.readers} shards are empty, so readers are idle "
                    f"and it loads more slowly. Split it into {at.readers} files or more."
                )
            if dropped and step:
                self._notice(
                    f"An epoch of the stream drops its last {dropped:,} example(s), which are too "
                    f"few for a step of {self.share.global_batch_size:,}."
                )
            self._tick()
            yield [balanced.batches for balanced in steps], dropped is not None

    def _in_order(self, most_examples: int | None) -> Iterator[FlatBatch]:
        # With a limit all read the stream's start, so that the examples are the same on any cores.
        if not self._plan.readers or most_examples is not None:
            yield from self._whole.batches_in_turn(most_examples)
            return
        readers = self._readers(self._plan.readers)
        for portion in filter(None, readers.portions(EVALUATION_EPOCH, {})):
            self._tick()
            yield from portion.batches
        yield from self._reader().collate(EVALUATION_EPOCH, readers.left_over)

    def _unsharded(self, at: StreamPosition, epoch: int, skip: int) -> Iterator[list[FlatBatch]]:
        """Every core reads the same stream under the same seeds, and keeps its own part."""
        reader, stream = self._whole, self._dataset
        if self._workers and self._workers_are_required:
            self._notice(
                "num_workers has no effect on this stream, which every core reads whole. To share "
                "it out, give the data function `shard` and `shards` parameters."
            )
        earlier = self._first.states.get(0, IteratorState())
        if not skip and not self._positions and earlier.saved and has_state(stream):
            # It was saved as an epoch ended, and its state may go on into the next.
            deque(reader.portions(self._first.epoch, earlier), maxlen=0)
        state = at.states.get(0, IteratorState(skip * self.share.global_batch_size))
        portions = (item for item in reader.portions(epoch, state) if isinstance(item, Portion))
        for step, portion in enumerate(portions, skip + 1):
            if portion.states[0].saved is None and has_state(stream):
                self._notice(
                    "A checkpoint cannot hold this stream's state_dict, so a resumed run reads the "
                    "epoch again. Keep it to numbers, text, arrays, and lists and dicts of those."
                )
            self._record_position(replace(at, epoch=epoch, states=portion.states), step)
            yield portion.batches

    def _record_position(self, at: StreamPosition, step: int) -> None:
        self._positions[at.epoch, step] = at
        if len(self._positions) > _CHUNKS_AHEAD * (self.capacity + 1):
            del self._positions[next(iter(self._positions))]

    def _tell_of_idle_readers(self, readers: int) -> None:
        cores, source = self.share.cores, self._dataset.source
        wanted = cores * max(self._workers * self._workers_are_required, 1)
        if readers == source.files < wanted:
            why = source.why_whole or f"it has {readers} file(s)"
            sent = ", and cores without one are sent their batches" * (readers < cores)
            self._notice(
                f"The stream has {readers} reader(s) and not {wanted}, since {why}. So it loads up "
                f"to {wanted / readers:.2g} times slower{sent}."
                + f" Split it into {wanted} files or more."
                * (not source.why_whole)
            )

    def _reader(self, **more: Any) -> Reader:
        return Reader(self._fetcher, self.share.batch_size, self.share.examples_per_step, **more)

    @cached_property
    def _whole(self) -> Reader:
        share, sets_epoch = self.share, self._plan.sets_epoch
        return self._reader(
            ordinal=share.ordinal, cores=share.cores, sets_epoch=sets_epoch, tick=self._tick
        )

    def _mine(self, count: int) -> range:
        return range(self.share.ordinal, count, self.share.cores)

    def _readers(self, count: int) -> Readers:
        """This core's, out of `count`. Their processes last from epoch to epoch."""
        if self._open is None or self._open[0] != count:
            mine = [self._reader(index=index, count=count) for index in self._mine(count)]
            self._open = count, Readers(mine, self._workers, self._workers_are_required, self._tick)
        return self._open[1]
