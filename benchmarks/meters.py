"""Readings that Linux keeps, taken the same way for every peer."""

import ctypes
import os
import re
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from multiprocessing.connection import Client, Listener
from pathlib import Path
from typing import Any, NamedTuple

import psutil

# Ends a lap, waits for the peer's next turn, and says whether to run another.
Lap = Callable[[], bool]


def host_seconds() -> float:
    """This process's CPU time in Python's threads and autograd's. Waiting costs none."""
    return _host_seconds(os.getpid(), _python_threads())


class WorkerClock:
    """`host_seconds` of xlatrain's worker. Only the worker can tell which threads are Python's."""

    def __init__(self) -> None:
        self._address, self._key = f"\0bench-{secrets.token_hex(8)}", secrets.token_bytes(32)

    def __call__(self) -> float:
        with Client(self._address, authkey=self._key) as connection:
            return _host_seconds(*connection.recv())

    def start_and_load(self, data: Callable[[], Any]) -> Any:
        """Stands in for a data function, which the worker calls once."""
        listener = Listener(self._address, authkey=self._key)

        def answer() -> None:
            while True:
                with listener.accept() as connection:
                    connection.send((os.getpid(), _python_threads() - {threading.get_native_id()}))

        threading.Thread(target=answer, daemon=True).start()
        return data()


def peak_bytes_of_children() -> int:
    """The highest resident size that any one living descendant of this process has had."""
    peaks = [0]
    for child in psutil.Process().children(recursive=True):
        with suppress(OSError):
            peaks.append(_peak_bytes(child.pid))
    return max(peaks)


def added_peak_bytes(run: Callable[[], object]) -> int:
    """How far this process's resident size rises while `run` runs."""
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = _peak_bytes(os.getpid())
    run()
    return _peak_bytes(os.getpid()) - before


def _peak_bytes(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return sum(1024 * int(size) for size in re.findall(r"VmHWM:\s*(\d+) kB", status))


class Cost(NamedTuple):
    """The CPU time of all of a run's processes, and the peak resident size of the largest."""

    seconds: float
    mebibytes: float


def cost_of_children(run: Callable[[], object]) -> Cost:
    """Watched from outside, as a callback would change how the run is cut into executions."""
    peak, seconds = 0, {}
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(run)
        while not wait([running], timeout=0.05).done:
            peak = max(peak, peak_bytes_of_children())
            for child in psutil.Process().children(recursive=True):
                with suppress(OSError):
                    seconds[child.pid] = _cpu_seconds(child.pid)
        running.result()
    return Cost(sum(seconds.values()), peak / 2**20)


def cpu_seconds_with_children() -> float:
    """The CPU time so far of this process and its living descendants."""
    children = psutil.Process().children(recursive=True)
    return time.process_time() + sum(_cpu_seconds(child.pid) for child in children)


def _python_threads() -> set[int | None]:
    # After a fork, the main thread's `native_id` is still its parent's.
    return {os.getpid(), *(thread.native_id for thread in threading.enumerate())}


def _host_seconds(pid: int, python_threads: set[int | None]) -> float:
    """The whole less XLA's threads, so that loader threads that have ended still count."""
    xla_nanoseconds = 0
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with suppress(OSError):  # It has just ended.
            is_autograd = (thread / "comm").read_text().startswith("pt_autograd")
            if not is_autograd and int(thread.name) not in python_threads:
                xla_nanoseconds += int((thread / "schedstat").read_text().split()[0])
    return _cpu_seconds(pid) - xla_nanoseconds / 1e9


def _cpu_seconds(pid: int) -> float:
    """To the nanosecond: psutil counts in ticks of 10 ms."""
    clock = ctypes.c_int()
    if ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise ProcessLookupError(pid)
    return time.clock_gettime(clock.value)
