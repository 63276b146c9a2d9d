"""A fresh process that calls `xmp.spawn`, so that the caller's never opens a device.

Its standard input is a lifeline: when the caller dies it closes, and the run's processes end.
"""

import faulthandler
import multiprocessing
import os
import pickle
import select
import signal
import sys
import threading
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Client
from multiprocessing.process import BaseProcess

from xlatrain.launching.explanations import CALLER_DIED, describe_exception
from xlatrain.launching.job import Launch
from xlatrain.launching.link import STOP, end_all_processes


def main() -> None:
    terminal = int(sys.argv[1])
    launch: Launch = pickle.load(sys.stdin.buffer)
    sys.path[:] = launch.import_path
    # Workers inherit these. A preempted machine signals every process, not just the caller.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: STOP.set())
    faulthandler.register(signal.SIGUSR1, all_threads=True)
    threading.Thread(target=_watch, args=(launch, terminal), name="watch", daemon=True).start()
    try:
        from xlatrain.training.entry import run_core
        from xlatrain.xla import runtime

        runtime.spawn(partial(run_core, launch=launch), launch.hardware.one_of_many)
    except BaseException as error:
        _report(launch, describe_exception(error, before_any_core=True))
        threading.Event().wait()


def _watch(launch: Launch, terminal: int) -> None:
    """`xmp.spawn` would wait for ever on the cores that outlive a dead one."""
    workers: set[BaseProcess] = set()
    while not select.select([sys.stdin], [], [], 0.1)[0]:
        with suppress(RuntimeError):  # A worker was added while they were being listed.
            workers.update(multiprocessing.active_children())
        for worker in [worker for worker in workers if worker.exitcode]:
            _report(launch, {"kind": "died", "code": worker.exitcode})
            workers.remove(worker)
    with suppress(OSError):
        os.write(terminal, CALLER_DIED.encode())
    end_all_processes()


def _report(launch: Launch, event: dict[str, object]) -> None:
    with suppress(OSError, EOFError), Client(launch.address, authkey=launch.key) as connection:
        connection.send(event)
