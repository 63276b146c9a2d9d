"""The one way in which cores agree on anything, be they threads or processes."""

import pickle
import time
from multiprocessing.connection import Client, Connection, Listener
from typing import TypeVar

from xlatrain.errors import RunError

T = TypeVar("T")

# The launcher knows how a process died, so it gets this long to be the first to report it.
_GRACE_SECONDS = 3.0


class Exchange:
    """An all-gather on the host, through core 0. It is also a barrier.

    It needs no compiled program, never drains the device's queue, and can wait for hours.
    The caller's watchdog ends a wait that leads nowhere.
    """

    def __init__(self, address: str, key: bytes, ordinal: int, cores: int) -> None:
        self._hub = _connect(address, key, ordinal) if ordinal > 0 else None
        self._others = _accept(address, key, cores - 1) if ordinal == 0 and cores > 1 else []

    def __call__(self, value: T) -> list[T]:
        """Every core's value, by ordinal. Each core gets copies of its own."""
        # Not `Connection.send`, which would put tensors in shared memory.
        mine = pickle.dumps(value)
        try:
            gathered = self._gather(mine)
        except (EOFError, OSError):
            time.sleep(_GRACE_SECONDS)
            raise RunError("Another core's process ended before its work was done.") from None
        return [pickle.loads(payload) for payload in gathered]

    def _gather(self, mine: bytes) -> list[bytes]:
        if self._hub is not None:
            self._hub.send_bytes(mine)
            return pickle.loads(self._hub.recv_bytes())
        gathered = [mine, *(other.recv_bytes() for other in self._others)]
        reply = pickle.dumps(gathered)
        for other in self._others:
            other.send_bytes(reply)
        return gathered


def _accept(address: str, key: bytes, count: int) -> list[Connection]:
    by_ordinal = {}
    with Listener(address, backlog=count, authkey=key) as listener:
        for _ in range(count):
            connection = listener.accept()
            by_ordinal[connection.recv()] = connection
    return [by_ordinal[ordinal] for ordinal in sorted(by_ordinal)]


def _connect(address: str, key: bytes, ordinal: int) -> Connection:
    while True:
        try:
            connection = Client(address, authkey=key)
        except ConnectionRefusedError:  # Core 0 is not listening yet.
            time.sleep(0.01)
        else:
            connection.send(ordinal)
            return connection
