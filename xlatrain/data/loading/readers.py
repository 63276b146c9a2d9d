"""Readers of a stream: each reads one shard, a core's batches for one step at a time."""

import itertools
import pickle
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.data import Dataset

from xlatrain import pickling
from xlatrain.data.loading.batches import EVALUATION_EPOCH, Fetcher, FlatBatch, groups
from xlatrain.data.loading.iterator_state import IteratorState, iterator_state_at, plain_to_state
from xlatrain.data.loading.loader import Loader
from xlatrain.data.sources.streams.stream import Shard, Stream, own_copy
from xlatrain.errors import InputError
from xlatrain.seeding import Purpose, derive, seeded
from xlatrain.trees import map_tensors

# Examples, each with an index that no other has in its epoch.
Numbered = list[tuple[int, Any]]

_SECONDS_BETWEEN_HEARTBEATS = 2.0


class Portion(NamedTuple):
    """One core's batches for one step, and where their readers stand after them, by reader."""

    batches: list[FlatBatch]
    states: dict[int, IteratorState]


@dataclass
class Remainder:
    """The last examples of a shard, which are too few for a portion, and what they follow."""

    examples: Numbered
    after: IteratorState

    def __reduce__(self) -> tuple[Any, ...]:
        # A loader process would send each tensor, and all that it is a view of, as an open file.
        examples = pickling.dumps(map_tensors(torch.clone, self.examples))
        return _remainder, (examples, self.after)


def _remainder(examples: bytes, after: IteratorState) -> Remainder:
    return Remainder(pickle.loads(examples), after)


@dataclass(eq=False)
class Reader(Dataset[Any]):
    """Reads shard `index` of `count`. An example depends on its epoch and its place alone.

    As a data set it can live in a loader process: it is indexed with an epoch and an iterator
    state to start, and then with None for each next item of `portions`.
    """

    fetcher: Fetcher
    batch_size: int
    # The examples of a portion. Of each `size` x `cores`, it keeps those of core `ordinal`.
    size: int
    ordinal: int = 0
    cores: int = 1
    index: int = 0
    count: int = 1
    sets_epoch: bool = True
    # Called for each example.
    tick: Callable[[], object] = bool

    def __post_init__(self) -> None:
        self._own: Any = None
        self._reading: Iterator[Portion | Remainder | None] = iter(())

    def __getitem__(self, request: tuple[int, IteratorState] | None) -> Any:
        try:
            if request is not None:
                self._reading = self.portions(*request)
            return next(self._reading, None)
        except InputError as error:
            return error  # Raised in a loader process, it would come back inside a traceback.

    def portions(self, epoch: int, state: IteratorState) -> Iterator[Portion | Remainder | None]:
        """The shard from `state` on, ending with its remainder. None is a heartbeat."""
        iterable = self._open(epoch)
        if state.saved is not None:
            iterable.load_state_dict(plain_to_state(state.saved))
        start, last_beat = state.read, time.monotonic()

        def is_kept(place: int) -> bool:
            return place >= start and place % self.cores == self.ordinal

        held: Numbered = []
        for place, example in self._examples(iterable, epoch, state.saved_at, is_kept):
            if is_kept(place):
                held.append((place * self.count + self.index, example))
            if place + 1 - state.read == self.size * self.cores:
                state = iterator_state_at(place + 1, iterable)
                yield Portion(self.collate(epoch, held), {self.index: state})
                held = []
            elif place < start and time.monotonic() - last_beat > _SECONDS_BETWEEN_HEARTBEATS:
                last_beat = time.monotonic()
                yield None
        yield Remainder(held, state)

    def batches_in_turn(self, most: int | None) -> Iterator[FlatBatch]:
        """For validation: of the first `most` examples, the cores take whole batches in turn."""

        def is_kept(place: int) -> bool:
            return place // self.batch_size % self.cores == self.ordinal

        examples = self._examples(self._open(EVALUATION_EPOCH), EVALUATION_EPOCH, 0, is_kept)
        mine = (pair for pair in itertools.islice(examples, most) if is_kept(pair[0]))
        for group in groups(mine, self.batch_size):
            yield from self.collate(EVALUATION_EPOCH, group)

    def collate(self, epoch: int, examples: Numbered) -> list[FlatBatch]:
        parts = (zip(*group, strict=True) for group in groups(examples, self.batch_size))
        return [self.fetcher.batch(epoch, list(indices), list(rows)) for indices, rows in parts]

    def _open(self, epoch: int) -> Any:
        dataset, seed = self.fetcher.dataset, self.fetcher.seed
        told = epoch if self.sets_epoch and epoch != EVALUATION_EPOCH else None
        order = derive(seed, Purpose.ORDER, told or 0)
        # As when the data was loaded, so that a function draws the same splits for every reader.
        with seeded(seed):
            if isinstance(dataset, Stream):
                return dataset.source.open(Shard(self.index, self.count, told, order))
            if self._own is None:
                self._own = own_copy(dataset)
            if told is not None and hasattr(self._own, "set_epoch"):
                self._own.set_epoch(told)
            return self._own

    def _examples(
        self, iterable: Any, epoch: int, first: int, is_kept: Callable[[int], bool]
    ) -> Iterator[tuple[int, Any]]:
        """Each item with its place in the shard. Only those that are kept are decoded."""
        dataset = self.fetcher.dataset
        with seeded(self.fetcher.example_seed(epoch, -1)):
            items = iter(iterable)
        is_stream = isinstance(dataset, Stream)
        count = dataset.source.items_a_seed if is_stream and self.sets_epoch else 1
        for place in itertools.count(first, count):
            index = place * self.count + self.index
            # A generator's first lines run with its first item, and may shuffle the files.
            is_alike_for_all = place == 0 and count == 1
            with seeded(self.fetcher.example_seed(epoch, 0 if is_alike_for_all else index)):
                read = []
                for at, item in enumerate(itertools.islice(items, count), place):
                    is_decoded = is_stream and is_kept(at)
                    read.append((at, dataset.source.decode(item) if is_decoded else item))
            self.tick()
            yield from read
            if len(read) < count:
                return


class Readers:
    """One core's readers, which take turns. The first `workers` of them get a process each."""

    def __init__(
        self, readers: list[Reader], workers: int, required: bool, tick: Callable[[], object]
    ) -> None:
        self._readers = {reader.index: reader for reader in readers}
        self._loaders = {
            reader.index: Loader(reader, int(place < workers), required)
            for place, reader in enumerate(readers)
        }
        for reader in readers:  # A process has been sent its copy already.
            reader.tick = tick
        # What the last epoch that was read to its end left over: less than a portion.
        self.left_over: Numbered = []
        self.has_empty_shard = False

    def portions(self, epoch: int, states: dict[int, IteratorState]) -> Iterator[Portion | None]:
        """A portion from each reader in turn, then from the remainders. None is a heartbeat."""
        self.left_over = []
        starts = {index: states.get(index, IteratorState()) for index in self._readers}
        items = {
            index: self._loaders[index].read(
                itertools.chain([(epoch, start)], itertools.repeat(None))
            )
            for index, start in starts.items()
        }
        # All find their places at once, which takes long if they must read up to them.
        ready: dict[int, Any] = dict.fromkeys(items)
        while waiting := [index for index, item in ready.items() if item is None]:
            ready |= {index: next(items[index]) for index in waiting}
            if any(item is None for item in ready.values()):
                yield None
        remainders: dict[int, Remainder] = {}
        turns = deque(sorted(starts, key=lambda index: starts[index].read))
        while turns:
            index = turns.popleft()
            item = ready.pop(index, None) or next(items[index])
            if isinstance(item, Remainder):
                remainders[index] = item
                self.has_empty_shard |= not (item.examples or item.after.read)
            else:
                turns.append(index)
                yield item
        yield from self._pooled(epoch, remainders)

    def _pooled(self, epoch: int, remainders: dict[int, Remainder]) -> Iterator[Portion]:
        states: dict[int, IteratorState] = {}
        for index, remainder in sorted(remainders.items()):
            reader, after = self._readers[index], remainder.after
            for count, example in enumerate(remainder.examples, 1):
                self.left_over.append(example)
                states[index] = after._replace(read=after.read + count)
                if len(self.left_over) == reader.size:
                    examples, self.left_over = self.left_over, []
                    yield Portion(reader.collate(epoch, examples), dict(states))
