"""`Source` and `Stream`: what loading needs of a stream to shard it by file."""

import copy
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils.data import IterableDataset

from xlatrain.data.io.files import digest
from xlatrain.errors import InputError


@dataclass(frozen=True)
class Shard:
    """One reader's part of one epoch: number `index` of `count`."""

    index: int = 0
    count: int = 1
    # None keeps the stream's own order: in validation, and in a run that began in format 1.
    epoch: int | None = None
    # The same for all of an epoch's readers.
    seed: int = 0

    def of(self, total: int) -> int:
        """This reader's part of `total` things."""
        return len(range(self.index, total, self.count))


class Source(ABC):
    """A kind of stream, and how to open a part of it."""

    # The most parts that it has; None if that is not known.
    files: int | None = None
    # Why it has only one, if that is not for lack of files.
    why_whole: str | None = None
    # Those of the libraries on which its `names` depend.
    versions = ""
    # Which of its files' examples it picks, as far as it tells, for the run's fingerprint.
    selection = ""
    # Seeding costs as much as reading a small example. Only a stream with no state may read ahead.
    items_a_seed = 1

    @abstractmethod
    def open(self, shard: Shard) -> Iterable[Any]:
        """An iterable that no other reader shares. It may have `state_dict`."""

    def names(self) -> list[str]:
        """The paths or URLs that it reads, as far as it tells them, for the run's fingerprint."""
        return []

    def code(self) -> Any:
        """The functions that pick and make its examples, for the run's fingerprint."""
        return None

    def shuffles(self) -> list[Any]:
        """The states of its own generators, which the run's seed does not replace."""
        return []

    def order(self) -> str:
        """A digest that is equal for streams whose parts hold the same examples, place by place."""
        described = repr([list(map(file_name, self.names())), self.shuffles()])
        return digest(described, 12)

    def decode(self, item: Any) -> Any:
        """The example for an item of the iterable. Items that are skipped never get here."""
        return item


@dataclass(eq=False)
class Stream(IterableDataset[Any]):
    """A `Source` as a data set. Unless it `is_sharded`, every core reads all of it."""

    source: Source
    is_sharded: bool

    def __deepcopy__(self, _: object) -> "Stream":
        return self  # It keeps no position, and what it wraps may not survive a copy.

    def __iter__(self) -> Iterator[Any]:
        return (self.source.decode(item) for item in self.source.open(Shard()))


@dataclass(eq=False)
class SizedStream(Stream):
    """One that tells how many examples it has."""

    length: int

    def __len__(self) -> int:
        return self.length


class ShardGroups:
    """Chains groups of shards, each shuffled by itself, since no state holds a shuffle buffer.

    The state is the group being read. A resumed reader opens that again, and skips `past_state`.
    """

    def __init__(self, groups: Sequence[Callable[[], Iterable[Any]]]) -> None:
        self._groups, self._group, self.past_state = groups, 0, 0

    def __iter__(self) -> Iterator[Any]:
        for group in self._groups[self._group :]:
            for item in group():
                self.past_state += 1
                yield item
            self._group, self.past_state = self._group + 1, 0

    def state_dict(self) -> dict[str, int]:
        return {"piece": self._group}  # Checkpoints hold this key.

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._group = state["piece"]


def file_name(location: str) -> str:
    """What stays of a path or a URL when the file is moved, or signed anew."""
    return location.partition("?")[0].rpartition("/")[2]


def own_copy(dataset: Any) -> Any:
    """A core's own copy of an iterable data set, which may keep its position in itself."""
    # One of Hugging Face's within it holds their cache of file systems, which copying adds to.
    hub = sys.modules.get("huggingface_hub.hf_file_system")
    shared = {id(hub.HfFileSystem._cache): hub.HfFileSystem._cache} if hub else {}
    try:
        return copy.deepcopy(dataset, shared)
    except TypeError as error:
        raise InputError(
            f"Each core needs its own copy of an iterable data set, but: {error}. Open files and "
            "start generators inside __iter__."
        ) from None
