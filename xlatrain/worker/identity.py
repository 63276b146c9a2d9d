"""One core's view of the run: its place, the other cores, and the caller."""

import io
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

from xlatrain.backends.xla import collectives
from xlatrain.worker.clock import Clock
from xlatrain.worker.exchange import Exchange
from xlatrain.worker.job import Hardware
from xlatrain.worker.link import STOP, Link
from xlatrain.worker.seats import Seat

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


class Worker:
    """Under SPMD one stands for all of a host's cores, and the hosts together run one replica."""

    def __init__(self, seat: Seat, hardware: Hardware, link: Link, exchange: Exchange) -> None:
        self.seat, self.hardware, self.link, self.exchange = seat, hardware, link, exchange
        self.ordinal, self.is_master, self.leads_host = (
            seat.ordinal,
            seat.is_master,
            seat.leads_host,
        )
        self.replica, self.replicas = (0, 1) if hardware.is_spmd else (seat.ordinal, hardware.cores)
        self.clock = Clock()
        self._log = _Log(link)

    def from_replicas(self, value: T) -> list[T]:
        return self.exchange(value)[: self.replicas]

    def within_replica(self, value: T) -> list[T]:
        """From those that must run every program together with this one."""
        return self.exchange(value) if self.hardware.is_spmd else [value]

    def print(self, text: str) -> None:
        if self.is_master:
            collectives.master_print(text, self._log)

    def tell(self, kind: str, **fields: Any) -> None:
        """Send each host's caller an event that all cores would word alike."""
        if self.leads_host:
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
        self.link.send("phase", core=self.seat.host_ordinal, name=name)
        yield
        self.link.send("phase", core=self.seat.host_ordinal, name=None)

    def waiting_for_hosts(self) -> AbstractContextManager[None]:
        """Another host may be in a long phase, of which this one's watchdog hears nothing."""
        return (
            self.patiently("waiting for other hosts") if self.hardware.hosts > 1 else nullcontext()
        )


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
