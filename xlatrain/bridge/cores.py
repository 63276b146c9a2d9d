"""The script's side of a driven job: starting the cores, and sending them requests."""

import queue
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.connection import Client, Connection
from typing import Any, NoReturn

from xlatrain import jobs
from xlatrain.errors import RunError
from xlatrain.recipe.schema import Recipe
from xlatrain.worker.events import Listening
from xlatrain.worker.requests import Beginning, receive, send

# After a connection breaks, the supervisor has this long to say why.
_SECONDS_TO_EXPLAIN = 90
_ENDED = "The connection to the cores broke."


class Cores:
    """A running job, which a thread supervises. With no `beginning` it cannot train."""

    def __init__(self, recipe: Recipe, workers: int, beginning: Beginning | None) -> None:
        self._signals: list[int] = []
        self._error: BaseException | None = None
        self._connections: list[Connection] = []
        # False once the job has ended.
        self.is_running = True
        listening: queue.SimpleQueue[Listening | None] = queue.SimpleQueue()

        def supervise() -> None:
            try:
                jobs.drive(recipe, beginning, listening.put, self._signals)
            except BaseException as error:
                self._error = error
            listening.put(None)

        self._thread = threading.Thread(target=supervise, name="xlatrain", daemon=True)
        self._thread.start()
        with self._ending_on_failure():
            found = [listening.get() or self._fail() for _ in range(workers)]
            for worker in sorted(found, key=lambda worker: worker.ordinal):
                self._connections.append(Client(worker.address, authkey=worker.key))

    def send(self, requests: Sequence[Any]) -> None:
        """Send each worker its own request."""
        with self._ending_on_failure():
            for connection, request in zip(self._connections, requests, strict=True):
                send(connection, request)

    def receive(self) -> list[Any]:
        """Each worker's reply to the oldest request that is unanswered."""
        with self._ending_on_failure():
            return list(map(receive, self._connections))

    def close(self) -> None:
        """Let the job finish, and wait until its processes are gone."""
        if self.is_running:
            self.send([None] * len(self._connections))
            with self._ending_on_failure():
                self._thread.join()
            self._end()
            if self._error:
                raise self._error

    @contextmanager
    def _ending_on_failure(self) -> Iterator[None]:
        """A message that is cut short, even by Ctrl-C, leaves the connections useless."""
        try:
            yield
        except (EOFError, OSError):
            self._thread.join(_SECONDS_TO_EXPLAIN)
            error = self._error
            self._end()
            raise error or RunError(_ENDED) from None
        except BaseException:
            self._end()
            raise

    def _end(self) -> None:
        self.is_running = False
        self._signals += [signal.SIGINT] * 2  # As Ctrl-C twice: at once.
        self._thread.join()
        for connection in self._connections:
            connection.close()

    def _fail(self) -> NoReturn:
        raise self._error or RunError(_ENDED)
