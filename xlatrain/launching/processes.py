"""The run's processes, seen from the caller: starting them, reading their events, ending them."""

import os
import queue
import secrets
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener
from typing import Any

import psutil

from xlatrain.launching.starting import start_launcher
from xlatrain.worker.all_gather import free_address
from xlatrain.worker.events import Event, Output
from xlatrain.worker.job import Hardware

# Answers the worker that sent an event. None if it waits for no answer.
Reply = Callable[[Any], None] | None


class Processes:
    """Starts the launcher, and turns all that it and its workers send or print into events."""

    def __init__(self, job: bytes, hardware: Hardware, environment: dict[str, str]) -> None:
        self._events: queue.SimpleQueue[tuple[Event, Reply]] = queue.SimpleQueue()
        self._connections: list[Connection] = []
        self._ended = False
        self._address, self._key = str(free_address()), secrets.token_bytes(32)
        self._listener = Listener(self._address, backlog=64, authkey=self._key)
        self._launcher = start_launcher(job, hardware, environment, self._address, self._key)
        threading.Thread(target=self._accept, daemon=True).start()
        self._printer = threading.Thread(target=self._read_output, daemon=True)
        self._printer.start()

    @property
    def launcher_pid(self) -> int:
        return self._launcher.pid

    def next_events(self, wait: float) -> Iterator[tuple[Event, Reply]]:
        """Those that have arrived, or else the first to arrive within `wait` seconds."""
        with suppress(queue.Empty):
            for _ in range(max(1, self._events.qsize())):
                yield self._events.get(timeout=wait)

    def exit_code(self) -> int | None:
        """The launcher's exit code, or None. It stays a zombie, to keep its pid until `end`."""
        state = os.waitid(os.P_PID, self._launcher.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if state is None:
            return None
        return state.si_status if state.si_code == os.CLD_EXITED else -state.si_status

    def ask_to_stop(self) -> None:
        for connection in list(self._connections):
            _send(connection, "stop", None)

    def end(self) -> None:
        """Kill every process of the run, and wait until they have let go of the chips."""
        if self._ended:
            return
        self._ended = True
        members = self.members()
        # Left alone, multiprocessing's tracker removes the loaders' semaphores, and exits.
        for process in members:
            with suppress(psutil.Error):
                if "resource_tracker" not in " ".join(process.cmdline()):
                    process.kill()
        self._printer.join(timeout=1)
        with suppress(ProcessLookupError):
            os.killpg(self._launcher.pid, signal.SIGKILL)
        self._launcher.wait()
        _wait_until_dead(members)
        with suppress(OSError, EOFError):
            Client(self._address).close()  # Wakes the thread that is accepting.

    def members(self) -> list[psutil.Process]:
        """Every process in the launcher's process group."""
        members = []
        for process in psutil.process_iter():
            with suppress(ProcessLookupError):
                if os.getpgid(process.pid) == self._launcher.pid:
                    members.append(process)
        return members

    def _accept(self) -> None:
        with self._listener:
            while not self._ended:
                with suppress(AuthenticationError, OSError, EOFError):
                    connection = self._listener.accept()
                    self._connections.append(connection)
                    threading.Thread(target=self._receive, args=(connection,), daemon=True).start()

    def _receive(self, connection: Connection) -> None:
        with suppress(EOFError, OSError), connection:
            while True:
                event, wants_answer = connection.recv()
                reply = partial(_send, connection, "answer") if wants_answer else None
                self._events.put((event, reply))

    def _read_output(self) -> None:
        assert self._launcher.stdout
        with self._launcher.stdout as output:
            for line in output:
                self._events.put((Output(line.decode(errors="replace")), None))


def _send(connection: Connection, kind: str, value: Any) -> None:
    with suppress(OSError):  # The launcher reports a worker that has died.
        connection.send((kind, value))


def _wait_until_dead(processes: list[psutil.Process]) -> None:
    """Wait up to a minute. `psutil.wait_procs` would hang on orphans that nothing reaps."""
    deadline = time.monotonic() + 60
    for process in processes:
        with suppress(psutil.Error):
            # A process shows as a zombie while its other threads still hold its files.
            while process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                if time.monotonic() > deadline:
                    return
                time.sleep(0.01)
