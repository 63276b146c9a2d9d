"""Running different batches on cores that gather each other's weights, and so share programs."""

import pickle
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeVar

from xlatrain import pickling
from xlatrain.worker.identity import Worker

T = TypeVar("T")


def take_turns(
    worker: Worker,
    batches: Iterable[T],
    program_of: Callable[[T], Hashable],
    lend: Callable[[T], Any] = lambda batch: batch,
    borrow: Callable[[Any], T] = lambda lent: lent,
) -> Iterator[tuple[T, bool]]:
    """Yield what to run next, and whether it is one of this core's own `batches`.

    Each turn runs the program that most cores wait for. A core that waits for another, or has no
    batch left, borrows one, and must drop the result. Without lockstep, all are its own.
    """
    pending = iter(batches)
    mine = next(pending, None)
    while True:
        programs = worker.in_lockstep(None if mine is None else program_of(mine))
        if not (waiting := Counter(program for program in programs if program is not None)):
            return
        ((chosen, count),), lent = waiting.most_common(1), b""
        if count < len(programs):
            is_lender = mine is not None and programs.index(chosen) == worker.ordinal
            lent = max(worker.in_lockstep(pickling.dumps(lend(mine)) if is_lender else b""))  # type: ignore[arg-type]
        if mine is not None and program_of(mine) == chosen:
            yield mine, True
            mine = next(pending, None)
        else:
            yield borrow(pickle.loads(lent)), False
