"""A worker's view of the run: its rank, its device, the other workers, and the caller."""

import io
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import TypeVar

from xlatrain.backends.protocols import Backend
from xlatrain.worker.all_gather import HostAllGather
from xlatrain.worker.clock import Clock
from xlatrain.worker.events import Event, Line, Loading, Notice, Phase
from xlatrain.worker.job import Hardware
from xlatrain.worker.link import STOP, Link
from xlatrain.worker.sharing import Once

T = TypeVar("T")


@dataclass(frozen=True)
class Rank:
    """A worker's number in the run, and among the workers of its host.

    XLA's ordinals follow the chips' wiring: a host's need not be in a row, and 0 is anywhere.
    """

    ordinal: int
    host_ordinal: int
    count_on_host: int

    @classmethod
    def among(cls, hosts: Sequence[str], ordinal: int) -> "Rank":
        """`hosts` names the host of each ordinal."""
        mine = hosts[ordinal]
        return cls(ordinal, hosts[:ordinal].count(mine), hosts.count(mine))

    @property
    def is_master(self) -> bool:
        """It writes the run's files, and so does its caller."""
        return self.ordinal == 0

    @property
    def leads_host(self) -> bool:
        """It downloads for its host, and speaks to that host's caller."""
        return self.host_ordinal == 0


class Worker:
    """What runs `map_fn`: one for each core, or under SPMD one for each host.

    Under SPMD the workers together run one replica of the model.
    """

    def __init__(
        self,
        rank: Rank,
        hardware: Hardware,
        link: Link,
        all_gather: HostAllGather,
        backend: Backend,
        once: Once,
    ) -> None:
        self.backend, self.once = backend, once
        self.rank, self.hardware, self.link, self.all_gather = rank, hardware, link, all_gather
        self.ordinal, self.is_master, self.leads_host = (
            rank.ordinal,
            rank.is_master,
            rank.leads_host,
        )
        self.replica, self.replicas = rank.ordinal % hardware.replicas, hardware.replicas
        self.shares_replica = hardware.replicas < hardware.cores
        self.clock = Clock()
        self._log = _Log(link)
        self._phases: list[str] = []

    def from_replicas(self, value: T) -> list[T]:
        """All-gather on the host, and keep one value for each replica."""
        return self.all_gather(value)[: self.replicas]

    def within_replica(self, value: T) -> list[T]:
        """All-gather among the workers that trace and run every step together with this one."""
        return self.all_gather(value) if self.shares_replica else [value]

    @property
    def downloads_state(self) -> bool:
        """Whether a save needs this worker: the master, or any that may hold shards."""
        return self.is_master or self.hardware.has_mesh

    def in_lockstep(self, value: T) -> list[T]:
        """All-gather among the workers that must be there whenever this one runs the model."""
        return (
            self.all_gather(value) if self.hardware.gathers_weights else self.within_replica(value)
        )

    def print(self, text: str) -> None:
        if self.is_master:
            self.backend.master_print(text, self._log)

    def tell(self, event: Event) -> None:
        """Send an event once for each host: only the worker that leads the host does so."""
        if self.leads_host:
            self.link.send(event)

    def notice(self, text: str) -> None:
        """Tell the user something. The caller shows each text once."""
        self.link.send(Notice(text))

    def progress(self, text: str) -> None:
        """Show what is being loaded."""
        self.link.send(Loading(text))

    def tick(self) -> bool:
        """Report progress to the watchdog, and learn whether a stop has been asked for."""
        self.link.beat()
        return STOP.is_set()

    @contextmanager
    def long_phase(self, name: str) -> Iterator[None]:
        """Mark work that may be silent for minutes, and is no part of training's speed."""
        with self.patiently(name), self.clock.during(name):
            yield

    @contextmanager
    def patiently(self, name: str) -> Iterator[None]:
        """Mark a phase in which the watchdog allows a longer silence. Phases may be nested."""
        self.link.send(Phase(self.rank.host_ordinal, name))
        self._phases.append(name)
        try:
            yield
        finally:
            self._phases.remove(name)
        for phase in (None, *self._phases[-1:]):
            self.link.send(Phase(self.rank.host_ordinal, phase))

    @contextmanager
    def retracing(self) -> Iterator[None]:
        """Mark a step that is traced anew. Only what it compiles counts as compiling."""
        _, before = self.backend.compiles()
        with self.patiently("tracing"):
            yield
        self.clock.credit("compiling", self.backend.compiles()[1] - before)

    def waiting_for_hosts(self) -> AbstractContextManager[None]:
        """Ask for more time, as this host's watchdog hears nothing of another's long phase."""
        return (
            self.patiently("waiting for other hosts") if self.hardware.hosts > 1 else nullcontext()
        )


class _Log(io.StringIO):
    """A stream whose lines go to the caller, which prints them above its progress bar."""

    def __init__(self, link: Link) -> None:
        super().__init__()
        self._link = link

    def flush(self) -> None:
        if text := self.getvalue().rstrip("\n"):
            self._link.send(Line(text))
        self.seek(0)
        self.truncate()
