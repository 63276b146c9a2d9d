"""One core's view of the run: its place, the other cores, and the caller."""

import io
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from xlatrain.launching.exchange import Exchange
from xlatrain.launching.link import STOP, Link
from xlatrain.training.clock import Clock
from xlatrain.xla import collectives
from xlatrain.xla.runtime import Place

T = TypeVar("T")

_shared: dict[str, Any] = {}
_alone: set[int] = set()
_sharing = threading.RLock()


def once_per_process(name: str, make: Callable[[], T]) -> T:
    """For what cores only read, so that cores on threads need not each hold a copy."""
    with _sharing:
        if name not in _shared:
            _alone.add(threading.get_ident())
            try:
                _shared[name] = make()
            finally:
                _alone.discard(threading.get_ident())
        return _shared[name]


def is_working_alone() -> bool:
    """Whether this thread is inside `once_per_process`, where other cores cannot be met."""
    return threading.get_ident() in _alone


class Core:
    def __init__(self, place: Place, link: Link, exchange: Exchange) -> None:
        self.place, self.link, self.exchange = place, link, exchange
        self.ordinal, self.count = place.ordinal, place.cores
        self.is_master = place.ordinal == 0
        self.clock = Clock()
        self._log = _Log(link)

    def print(self, text: str) -> None:
        collectives.master_print(text, self._log)

    def tell(self, kind: str, **fields: Any) -> None:
        """Send the caller an event that all cores would word alike."""
        if self.is_master:
            self.link.send(kind, **fields)

    def notice(self, text: str) -> None:
        """Something that a user should know. The caller shows each text once."""
        self.link.send("notice", text=text)

    def tick(self) -> bool:
        """Report progress to the watchdog, and learn whether a stop has been asked for."""
        self.link.beat()
        return STOP.is_set()

    @contextmanager
    def long_phase(self, name: str) -> Iterator[None]:
        """Work that may be silent for minutes, and is no part of training's speed."""
        with self.patiently(name), self.clock.during(name):
            yield

    @contextmanager
    def patiently(self, name: str) -> Iterator[None]:
        """Ask the watchdog for more time."""
        self.link.send("phase", core=self.ordinal, name=name)
        yield
        self.link.send("phase", core=self.ordinal, name=None)


class _Log(io.StringIO):
    """Lines go to the caller, which prints them above its progress bar."""

    def __init__(self, link: Link) -> None:
        super().__init__()
        self._link = link

    def flush(self) -> None:
        if text := self.getvalue().rstrip("\n"):
            self._link.send("line", text=text)
        self.seek(0)
        self.truncate()
