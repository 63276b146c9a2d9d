"""A lock for folders that have none: each run writes a lease, and yields if it sees another.

Of two runs that start together, at least one sees the other's lease. So this needs only listings
that show every finished write, as those of S3 and GCS do.
"""

import math
import os
import random
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

from xlatrain.errors import InputError, RunError
from xlatrain.runs.folder import RunFolder

LEASES = ".xlatrain-leases"
RENEW_SECONDS = 10.0
EXPIRY_SECONDS = 60.0
_ATTEMPTS = 5


@dataclass(frozen=True)
class Holder:
    """The process that holds a folder, and when it last said so."""

    host: str
    pid: int
    pid_space: str
    started: float
    renewed: float

    @classmethod
    def this_process(cls) -> "Holder":
        # Whole seconds: a lease then keeps its length, and parses even while it is written over.
        started, now = _start_time(psutil.Process()), int(time.time())
        return cls(socket.gethostname(), os.getpid(), _pid_space(), started, now)

    def refusal(self, folder: RunFolder) -> InputError | None:
        """Why no other run may start, or None if this holder is gone."""
        who = f"host {self.host}, pid {self.pid}"
        if (self.host, self.pid_space) == (socket.gethostname(), _pid_space()):
            return in_use(folder, who) if self._is_running() else None
        left = math.ceil(self.renewed + EXPIRY_SECONDS - time.time())
        if left <= 0:
            return None
        return in_use(folder, who, f" If it has died, its lock expires in {left} s: retry then.")

    def _is_running(self) -> bool:
        try:
            process = psutil.Process(self.pid)
            same_process = abs(_start_time(process) - self.started) < 0.005
            return same_process and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False


class Lease:
    """This process's claim on a folder, which a thread renews."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._name = f"{LEASES}/{secrets.token_hex(8)}.json"
        self._lost = False

    @contextmanager
    def held(self) -> Iterator[None]:
        try:
            self._acquire()
            with repeating(self._renew_unless_lost, RENEW_SECONDS):
                yield
        finally:
            with suppress(RunError):  # It expires by itself.
                self._folder.remove(self._name)

    def check(self) -> None:
        if self._lost:
            raise RunError(
                f"Another run took over {self._folder.location} while this one could not renew "
                "its lock."
            )

    def _acquire(self) -> None:
        for attempt in range(1, _ATTEMPTS + 1):
            self._renew()
            refusal = self._contest()
            if refusal is None:
                return
            self._folder.remove(self._name)
            if attempt == _ATTEMPTS:
                raise refusal
            # Two runs that start together both yield; then the quicker one wins.
            time.sleep(random.SystemRandom().uniform(0, 0.1 * attempt))

    def _contest(self) -> InputError | None:
        """Clear away dead runs' leases, and return the refusal of a live one."""
        for child in self._folder.children(LEASES):
            name = f"{LEASES}/{child}"
            if name == self._name or not name.endswith(".json"):
                continue
            try:
                refusal = Holder(**self._folder.read_json(name)).refusal(self._folder)
            except FileNotFoundError:
                continue
            except (ValueError, TypeError):
                refusal = None  # A live run's lease is always whole.
            if refusal:
                return refusal
            self._folder.remove(name)
        return None

    def _renew(self) -> None:
        self._folder.renew_json(self._name, asdict(Holder.this_process()))

    def _renew_unless_lost(self) -> None:
        with suppress(RunError):  # A lease outlasts several missed renewals.
            self._lost = self._lost or not self._folder.exists(self._name)
            if not self._lost:
                self._renew()


@contextmanager
def repeating(action: Callable[[], None], seconds: float) -> Iterator[None]:
    """Call `action` on a thread at this interval, until the block ends."""
    ended = threading.Event()

    def repeat() -> None:
        while not ended.wait(seconds):
            action()

    thread = threading.Thread(target=repeat, name=action.__name__, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def in_use(folder: RunFolder, holder: str, advice: str = "") -> InputError:
    return InputError(
        f"Another run ({holder}) is using {folder.location}. "
        f"Stop it or choose another output_dir.{advice}"
    )


def _start_time(process: psutil.Process) -> float:
    """When the process started, counted from boot so that setting the clock changes nothing."""
    return process.create_time() - psutil.boot_time()


def _pid_space() -> str:
    """Tells apart machines and containers that share a host name, but not their pids."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        return ""
