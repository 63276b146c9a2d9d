"""Making steps from the portions of cores whose shards are of unequal length.

The cores' portions are taken in turn, passing over a core that has run out, and each `cores` of
them make a step. A core that has run out is sent one of another's. So no core waits for data that
will not come, and an epoch drops less than one step's examples.

The cores settle a round of steps at a time, in their feeds' threads. How long a round is depends
on timing, but what its steps hold does not.
"""

import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from xlatrain.data.loading.batches import FlatBatch, groups
from xlatrain.data.loading.iterator_state import Bookmark
from xlatrain.data.loading.readers import Numbered, Portion, Remainder
from xlatrain.worker.all_gather import HostAllGather


class Stock(NamedTuple):
    """What a core has read and not yet given."""

    portions: int
    has_ended: bool
    # Once it has ended: the examples that fill no portion.
    left_over: int


class Dealt(NamedTuple):
    """One step, as one core sees it."""

    batches: list[FlatBatch]
    # Where those of this core's readers stand that gave to the step, be it for another core.
    bookmarks: dict[int, Bookmark]
    # Whose portion comes next.
    turn: int


class Round(NamedTuple):
    steps: list[Dealt]
    # None unless the epoch ends with this round; then the examples that it leaves out.
    dropped: int | None


class Peers:
    """The cores that share a stream. Under SPMD several hosts may read one core's part alike."""

    def __init__(self, all_gather: HostAllGather | None, ordinal: int) -> None:
        self._all_gather, self.ordinal = all_gather, ordinal
        self._ordinals = all_gather(ordinal) if all_gather else [ordinal]
        self.count = len(set(self._ordinals))

    def gather(
        self, value: Any, pick: Callable[[list[Any]], Any] = lambda alike: alike[0]
    ) -> list[Any]:
        """Every core's value, by ordinal. `pick` chooses among those of hosts that read alike."""
        pairs = list(
            zip(
                self._ordinals,
                self._all_gather(value) if self._all_gather else [value],
                strict=True,
            )
        )
        return [pick([value for o, value in pairs if o == core]) for core in range(self.count)]

    def deliver(self, parcels: dict[int, Any]) -> dict[int, Any]:
        """Sends a parcel to each of the cores named, and gives those sent here, by sender."""
        assert self._all_gather is not None
        addressed = {to: parcels[core] for to, core in enumerate(self._ordinals) if core in parcels}
        received = self._all_gather.deliver(addressed)
        return {self._ordinals[sender]: parcel for sender, parcel in received.items()}


@dataclass
class Dealer:
    """One core's part in dealing an epoch. Every core must read its `rounds` to the same point."""

    peers: Peers
    portions: Iterator[Portion | None]
    # Gives the examples that filled no portion, once `portions` has ended.
    left_over: Callable[[], Numbered]
    collate: Callable[[Numbered], list[FlatBatch]]
    # The examples of a portion.
    size: int
    turn: int = 0

    def __post_init__(self) -> None:
        self._held: deque[Portion] = deque()
        self._has_ended = False

    def rounds(
        self, steps: int, start_waiting: Callable[[], Callable[[], bool]]
    ) -> Iterator[Round]:
        """Rounds of up to `steps` steps, or fewer if reading them is slow, or even none.

        `start_waiting` is called as a round begins, and gives a function that says when to hurry.
        """
        cores = reading = self.peers.count
        while True:
            # One step more than is given out tells whether the epoch goes on.
            each = -(-cores // max(reading, 1))
            self._read(2 * each, (steps + 1) * each, start_waiting())
            left_over = len(self.left_over()) if self._has_ended else 0
            stocks = self.peers.gather(Stock(len(self._held), self._has_ended, left_over), min)
            reading = sum(not stock.has_ended for stock in stocks)
            givers, is_last = take_turns(stocks, self.turn, (steps + 1) * cores)
            if not is_last:
                yield Round(self._deal(givers[: max(len(givers) // cores - 1, 0) * cores]), None)
                continue
            spare, lacking = sum(stock.left_over for stock in stocks), -len(givers) % cores
            if lacking and spare >= lacking * self.size:
                self._pool(lacking)
                givers, spare = givers + [0] * lacking, spare - lacking * self.size
            unused = len(givers) % cores
            yield Round(self._deal(givers[: len(givers) - unused]), spare + unused * self.size)
            return

    def _read(self, fewest: int, most: int, hurry: Callable[[], bool]) -> None:
        while not self._has_ended and len(self._held) < most:
            if hurry() and len(self._held) >= fewest:
                return
            try:
                portion = next(self.portions)
            except StopIteration:
                self._has_ended = True
            else:
                if portion is None:  # The others must hear that this core is still at work.
                    return
                self._held.append(portion)

    def _pool(self, portions: int) -> None:
        """Core 0 fills the epoch's last step from what all have left over."""
        mine = Remainder(self.left_over(), Bookmark())
        parcels = self.peers.deliver({0: mine})
        examples = [example for _, parcel in sorted(parcels.items()) for example in parcel.examples]
        for group in itertools.islice(groups(examples, self.size), portions):
            self._held.append(Portion(self.collate(group), {}))

    def _deal(self, givers: list[int]) -> list[Dealt]:
        cores, me = self.peers.count, self.peers.ordinal
        steps = list(groups(givers, cores))
        outgoing: dict[int, dict[int, list[FlatBatch]]] = defaultdict(dict)
        bookmarks: list[dict[int, Bookmark]] = [{} for _ in steps]
        for number, step in enumerate(steps):
            for giver, taker in zip(step, takers(step), strict=True):
                if giver == me:
                    portion = self._held.popleft()
                    outgoing[taker][number] = portion.batches
                    bookmarks[number] |= portion.bookmarks
        batches = outgoing.pop(me, {})
        if any(len(set(step)) < cores for step in steps):
            for parcel in self.peers.deliver(outgoing).values():
                batches |= parcel
        self.turn = (givers[-1] + 1) % cores if givers else self.turn
        return [
            Dealt(batches[n], bookmarks[n], (step[-1] + 1) % cores) for n, step in enumerate(steps)
        ]


def take_turns(stocks: list[Stock], turn: int, most: int) -> tuple[list[int], bool]:
    """Whose portions come next, as far as that is known, and whether they are the epoch's last."""
    left = [stock.portions for stock in stocks]
    givers: list[int] = []
    while any(left) or not all(stock.has_ended for stock in stocks):
        if len(givers) == most or not (left[turn] or stocks[turn].has_ended):
            return givers, False
        if left[turn]:
            left[turn] -= 1
            givers.append(turn)
        turn = (turn + 1) % len(stocks)
    return givers, True


def takers(givers: list[int]) -> list[int]:
    """Who trains on each portion of a step: its own core, unless that has one already."""
    without = (core for core in range(len(givers)) if core not in givers)
    return [next(without) if giver in givers[:at] else giver for at, giver in enumerate(givers)]
