"""The one way in which cores agree on anything, be they threads or processes."""

import pickle
import time
from multiprocessing.connection import Client, Connection, Listener
from typing import TypeVar

T = TypeVar("T")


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
        if self._hub is not None:
            self._hub.send_bytes(mine)
            gathered = pickle.loads(self._hub.recv_bytes())
        else:
            gathered = [mine, *(other.recv_bytes() for other in self._others)]
            reply = pickle.dumps(gathered)
            for other in self._others:
                other.send_bytes(reply)
        return [pickle.loads(payload) for payload in gathered]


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
