"""Shard rebalancing: makes whole steps although the cores' shards are of unequal length.

A portion is one core's batches for one step. The cores' portions are taken round robin, passing
over a core that has run out, and each `cores` of them make a step. A core that has run out is sent
one of another's. So no core waits for data that will not come, and an epoch drops less than one
step's examples.

The cores settle a round of steps at a time, in their loading threads. How long a round is depends
on timing, but what its steps hold does not.
"""

import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from xlatrain.data.loading.batches import FlatBatch, groups
from xlatrain.data.loading.iterator_state import IteratorState
from xlatrain.data.loading.readers import Numbered, Portion, Remainder
from xlatrain.worker.all_gather import HostAllGather


class Buffer(NamedTuple):
    """What a core has read and not yet put into a step."""

    portions: int
    has_ended: bool
    # Once it has ended: the examples that fill no portion.
    left_over: int


class RebalancedStep(NamedTuple):
    """One step, as one core sees it."""

    batches: list[FlatBatch]
    # Where those of this core's readers stand that read for the step, even for another core.
    states: dict[int, IteratorState]
    # Whose portion comes next.
    turn: int


class Round(NamedTuple):
    steps: list[RebalancedStep]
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

    def deliver(self, payloads: dict[int, Any]) -> dict[int, Any]:
        """Sends a payload to each of the cores named, and gives those sent here, by sender."""
        assert self._all_gather is not None
        addressed = {
            to: payloads[core] for to, core in enumerate(self._ordinals) if core in payloads
        }
        received = self._all_gather.deliver(addressed)
        return {self._ordinals[sender]: payload for sender, payload in received.items()}


@dataclass
class Rebalancer:
    """One core's part in rebalancing an epoch. All must read `rounds` to the same point."""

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
            buffers = self.peers.gather(Buffer(len(self._held), self._has_ended, left_over), min)
            reading = sum(not buffer.has_ended for buffer in buffers)
            senders, is_last = round_robin(buffers, self.turn, (steps + 1) * cores)
            if not is_last:
                settled = max(len(senders) // cores - 1, 0) * cores
                yield Round(self._distribute(senders[:settled]), None)
                continue
            spare, lacking = sum(buffer.left_over for buffer in buffers), -len(senders) % cores
            if lacking and spare >= lacking * self.size:
                self._pool(lacking)
                senders, spare = senders + [0] * lacking, spare - lacking * self.size
            unused = len(senders) % cores
            dropped = spare + unused * self.size
            yield Round(self._distribute(senders[: len(senders) - unused]), dropped)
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
        mine = Remainder(self.left_over(), IteratorState())
        payloads = self.peers.deliver({0: mine})
        examples = [
            example for _, payload in sorted(payloads.items()) for example in payload.examples
        ]
        for group in itertools.islice(groups(examples, self.size), portions):
            self._held.append(Portion(self.collate(group), {}))

    def _distribute(self, senders: list[int]) -> list[RebalancedStep]:
        cores, me = self.peers.count, self.peers.ordinal
        steps = list(groups(senders, cores))
        outgoing: dict[int, dict[int, list[FlatBatch]]] = defaultdict(dict)
        states: list[dict[int, IteratorState]] = [{} for _ in steps]
        for number, step in enumerate(steps):
            for sender, receiver in zip(step, receivers(step), strict=True):
                if sender == me:
                    portion = self._held.popleft()
                    outgoing[receiver][number] = portion.batches
                    states[number] |= portion.states
        batches = outgoing.pop(me, {})
        if any(len(set(step)) < cores for step in steps):
            for payload in self.peers.deliver(outgoing).values():
                batches |= payload
        self.turn = (senders[-1] + 1) % cores if senders else self.turn
        return [
            RebalancedStep(batches[n], states[n], (step[-1] + 1) % cores)
            for n, step in enumerate(steps)
        ]


def round_robin(buffers: list[Buffer], turn: int, most: int) -> tuple[list[int], bool]:
    """Whose portions come next, as far as that is known, and whether they are the epoch's last."""
    left = [buffer.portions for buffer in buffers]
    senders: list[int] = []
    while any(left) or not all(buffer.has_ended for buffer in buffers):
        if len(senders) == most or not (left[turn] or buffers[turn].has_ended):
            return senders, False
        if left[turn]:
            left[turn] -= 1
            senders.append(turn)
        turn = (turn + 1) % len(buffers)
    return senders, True


def receivers(senders: list[int]) -> list[int]:
    """Who trains on each portion of a step: its own core, unless that has one already."""
    without = (core for core in range(len(senders)) if core not in senders)
    return [
        next(without) if sender in senders[:at] else sender for at, sender in enumerate(senders)
    ]
