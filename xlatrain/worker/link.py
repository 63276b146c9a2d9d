"""A worker process's connection to the caller."""

import os
import queue
import signal
import threading
import time
from multiprocessing.connection import Client
from typing import Any

from xlatrain.worker.events import Event, Heartbeat
from xlatrain.worker.job import Launch

_BEAT_SECONDS = 0.2
# Set by the caller's request or by a signal. A core only proposes to stop; all then agree.
STOP = threading.Event()
# A preempted machine signals every process, not just the caller.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Link:
    """Sends events to the caller, and receives its answers and its request to stop."""

    def __init__(self, launch: Launch) -> None:
        try:
            self._connection = Client(launch.address, authkey=launch.key)
        except (EOFError, OSError):
            _outlived_the_caller()
        os.register_at_fork(after_in_child=_die_of_sigterm)
        self._sending = threading.Lock()
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._last_beat = 0.0
        threading.Thread(target=self._listen, name="link", daemon=True).start()

    def send(self, event: Event) -> None:
        self._send(event, wants_answer=False)

    def ask(self, event: Event) -> Any:
        """Send `event`, and wait for what the caller's handler returns."""
        self._send(event, wants_answer=True)
        return self._answers.get()

    def beat(self) -> None:
        """Tell the watchdog that work goes on. Cheap enough to call for every batch."""
        if time.monotonic() - self._last_beat > _BEAT_SECONDS:
            self._last_beat = time.monotonic()
            self.send(Heartbeat())

    def _send(self, event: Event, wants_answer: bool) -> None:
        with self._sending:
            self._connection.send((event, wants_answer))

    def _listen(self) -> None:
        try:
            while True:
                kind, value = self._connection.recv()
                if kind == "stop":
                    STOP.set()
                else:
                    self._answers.put(value)
        except (EOFError, OSError):
            _outlived_the_caller()


def _outlived_the_caller() -> None:
    time.sleep(1)  # The launcher, if it lives, says why first.
    end_all_processes()


def _die_of_sigterm() -> None:
    """For what users' code forks: a `multiprocessing.Pool` ends its workers with that signal."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def end_all_processes() -> None:
    """The launcher leads a process group that holds the run's processes and no others."""
    os.killpg(0, signal.SIGKILL)
