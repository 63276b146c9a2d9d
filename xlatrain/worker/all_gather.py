"""The host all-gather: pickled values among the cores, over sockets and not the device."""

import pickle
import secrets
import select
import socket
import time
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener
from typing import TypeVar, cast

from xlatrain.errors import RunError

T = TypeVar("T")
# A name in Linux's abstract namespace, or on a pod a host and a port.
Address = str | tuple[str, int]

# The launcher knows how a process died, so it gets this long to be the first to report it.
_GRACE_SECONDS = 3.0
# A host that is switched off closes no connection. It is given up after a minute's silence.
_TCP_OPTIONS = {
    (socket.IPPROTO_TCP, socket.TCP_NODELAY): 1,
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE): 1,
    (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE): 30,
    (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL): 10,
    (socket.IPPROTO_TCP, socket.TCP_KEEPCNT): 3,
}


class HostAllGather:
    """An all-gather on the host, through core 0. It is also a barrier.

    It needs no compiled program, never drains the device's queue, and can wait for hours.
    The caller's watchdog ends a wait that leads nowhere.
    """

    def __init__(self, address: Address, key: bytes, ordinal: int, cores: int) -> None:
        self._address, self._key, self._ordinal, self._cores = address, key, ordinal, cores
        self._hub = _connect(address, key, ordinal) if ordinal > 0 else None
        self._others = _accept(address, key, cores - 1) if ordinal == 0 and cores > 1 else []

    def __call__(self, value: T) -> list[T]:
        """Every core's value, by ordinal. Each core gets copies of its own."""
        return self._all_gather(value, to_all=True)

    def to_master(self, value: T) -> list[T]:
        """For large values. Core 0 gets them, its own uncopied. The others get an empty list."""
        if self._hub is not None:
            return self._all_gather(value, to_all=False)
        return [value, *self._all_gather(cast(T, None), to_all=False)[1:]]

    def deliver(self, parcels: dict[int, T]) -> dict[int, T]:
        """Send each value to the core of its key alone. Gives those for this core, by sender."""
        packed = {to: pickle.dumps(value) for to, value in parcels.items()}
        try:
            if self._hub is not None:
                self._hub.send(packed)
                mine = self._hub.recv()
            else:
                sent = [packed, *(other.recv() for other in self._others)]
                mine, *theirs = (
                    {sender: values[to] for sender, values in enumerate(sent) if to in values}
                    for to in range(self._cores)
                )
                for other, received in zip(self._others, theirs, strict=True):
                    other.send(received)
        except (EOFError, OSError):
            time.sleep(_GRACE_SECONDS)
            raise self._loss() from None
        return {sender: pickle.loads(value) for sender, value in mine.items()}

    def branch(self) -> "HostAllGather":
        """A second all-gather among these cores, for a thread with its own order of calls."""
        host = None if isinstance(self._address, str) else self._address[0]
        address = self(free_address(host) if self._hub is None else "")[0]
        return HostAllGather(address, self._key, self._ordinal, self._cores)

    def wait_for_a_loss(self) -> RunError:
        """Block until another core's process has ended, whatever this core is doing meanwhile."""
        lines = select.poll()
        for connection in [self._hub] if self._hub else self._others:
            lines.register(connection, select.POLLRDHUP)
        lines.poll()
        return self._loss()

    def _loss(self) -> RunError:
        elsewhere = "" if isinstance(self._address, str) else " Its host's output says why."
        return RunError(f"Another core's process ended before its work was done.{elsewhere}")

    def _all_gather(self, value: T, to_all: bool) -> list[T]:
        # Not `Connection.send`, which would put tensors in shared memory.
        mine = pickle.dumps(value)
        try:
            gathered = self._gather(mine, to_all)
        except (EOFError, OSError):
            time.sleep(_GRACE_SECONDS)
            raise self._loss() from None
        return [pickle.loads(payload) for payload in gathered]

    def _gather(self, mine: bytes, to_all: bool) -> list[bytes]:
        if self._hub is not None:
            self._hub.send_bytes(mine)
            return pickle.loads(self._hub.recv_bytes())
        # Most values are equal, and pickle writes one object once.
        distinct: dict[bytes, bytes] = {}
        payloads = (mine, *(other.recv_bytes() for other in self._others))
        gathered = [distinct.setdefault(payload, payload) for payload in payloads]
        reply = pickle.dumps(gathered if to_all else [])
        for other in self._others:
            other.send_bytes(reply)
        return gathered


def free_address(host: str | None = None) -> Address:
    if host is None:
        return f"\0xlatrain-{secrets.token_hex(8)}"
    with socket.create_server((host, 0)) as server:
        return server.getsockname()


def _accept(address: Address, key: bytes, count: int) -> list[Connection]:
    by_ordinal: dict[int, Connection] = {}
    with Listener(address, backlog=count, authkey=key) as listener:
        while len(by_ordinal) < count:
            with suppress(AuthenticationError, EOFError, ConnectionError):  # Not one of ours.
                connection = _tuned(listener.accept(), address)
                by_ordinal[connection.recv()] = connection
    return [by_ordinal[ordinal] for ordinal in sorted(by_ordinal)]


def _connect(address: Address, key: bytes, ordinal: int) -> Connection:
    while True:
        try:
            connection = Client(address, authkey=key)
        except ConnectionRefusedError:  # Worker 0 is not listening yet.
            time.sleep(0.01)
        else:
            connection.send(ordinal)
            return _tuned(connection, address)


def _tuned(connection: Connection, address: Address) -> Connection:
    if not isinstance(address, str):
        with socket.fromfd(connection.fileno(), socket.AF_INET, socket.SOCK_STREAM) as line:
            for option, value in _TCP_OPTIONS.items():
                line.setsockopt(*option, value)
    return connection
