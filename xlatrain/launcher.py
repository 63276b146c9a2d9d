"""A fresh process that calls `xmp.spawn`, so that the caller's never opens a device.

It reports a worker's death to the caller, and ends the run's processes when the caller dies.
"""

import faulthandler
import gc
import multiprocessing
import os
import pickle
import resource
import select
import signal
import sys
import tempfile
import threading
import time
from concurrent.futures import BrokenExecutor
from contextlib import suppress
from functools import partial
from importlib import import_module, invalidate_caches
from importlib.machinery import PathFinder
from importlib.util import find_spec
from multiprocessing.connection import Client
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import ModuleType

from xlatrain.backends import load_backend
from xlatrain.errors import RunError
from xlatrain.tpu.environment import settings_to_add
from xlatrain.worker.events import Died, Event
from xlatrain.worker.explanations import CALLER_DIED, describe_exception
from xlatrain.worker.job import Launch, Preload
from xlatrain.worker.link import STOP, STOP_SIGNALS, end_all_processes
from xlatrain.worker.sharing import SharedValues


def main() -> None:
    caller, terminal = map(int, sys.argv[1:])
    # torch's million objects are never garbage, and searching them slows every start and step.
    gc.disable()
    order, _ = pickle.load(sys.stdin.buffer)
    sys.path[:] = order.import_path
    launch: Launch = _preload_and_wait(order) if isinstance(order, Preload) else order
    _set_what_workers_inherit()
    workers: set[BaseProcess] = set()
    threading.Thread(target=_watch, args=(launch, workers, caller, terminal), daemon=True).start()
    try:
        from xlatrain.training.entry import run_core

        backend, hardware = load_backend(launch.hardware.backend), launch.hardware
        gc.freeze()
        gc.enable()
        map_fn = partial(run_core, launch=launch, shared=SharedValues())
        backend.spawn(map_fn, hardware.spawn_mode)
    except BrokenExecutor:
        # `_watch` can tell how the worker died, unless it never saw it alive.
        time.sleep(30 if workers else 3)
        _report(launch, describe_exception(RunError("A core's process died as it started.")))
    except BaseException as error:
        _report(launch, describe_exception(error, before_any_core=True))
    threading.Event().wait()


def _preload_and_wait(preload: Preload) -> Launch:
    """Import the libraries, and wait for a job. Start afresh if it would import them otherwise."""
    started_with, started_at, is_loaded = dict(os.environ), time.time(), False
    with suppress(Exception):  # After a fresh start, the job reports it.
        import_module("xlatrain.training.entry")
        load_backend(preload.backend)
        has_job = select.select([sys.stdin], [], [], 0)[0]
        if not has_job and find_spec("transformers"):
            import_module(preload.transformers_module)
        is_loaded = True
    try:
        launch, environment = pickle.load(sys.stdin.buffer)
    except EOFError:  # The caller has ended.
        os._exit(0)
    late = settings_to_add(started_with, os.environ, environment)
    added_by_imports = [folder for folder in sys.path if folder not in preload.import_path]
    is_same = is_loaded and launch.hardware.backend == preload.backend
    is_same = is_same and not _has_edited_module(started_at, added_by_imports)
    if late is None or not is_same or _finds_other_modules(preload.import_path, launch.import_path):
        with tempfile.TemporaryFile() as file:
            pickle.dump((launch, None), file)
            file.seek(0)
            os.dup2(file.fileno(), 0)
        os.execve(sys.executable, sys.orig_argv, environment)
    os.environ.update(late)
    sys.path[:] = launch.import_path + added_by_imports
    return launch


def _has_edited_module(since: float, own_folders: list[str]) -> bool:
    """Whether an imported file has been changed, outside the folders where imports write theirs."""
    modules = (m for m in list(sys.modules.values()) if isinstance(m, ModuleType))
    specs = (vars(module).get("__spec__") for module in modules)
    for spec in specs:
        if spec and spec.has_location and not spec.origin.startswith(tuple(own_folders)):
            with suppress(OSError):  # It is in an archive.
                if Path(spec.origin).stat().st_mtime > since:
                    return True
    return False


def _finds_other_modules(old_path: list[str], new_path: list[str]) -> bool:
    """Whether `new_path` has another file for a module that was imported from `old_path`."""

    def origin(name: str, path: list[str]) -> str | None:
        spec = PathFinder.find_spec(name, path)
        return spec.origin if spec else None

    invalidate_caches()
    names = (name for name in list(sys.modules) if "." not in name)
    return any(origin(name, old_path) not in (None, origin(name, new_path)) for name in names)


def _set_what_workers_inherit() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: STOP.set())
    faulthandler.register(signal.SIGUSR1, all_threads=True)
    # Each tensor from a loader process holds a descriptor, and many batches are under way.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _watch(launch: Launch, workers: set[BaseProcess], caller: int, terminal: int) -> None:
    """Report each worker that exits, and end all processes once the caller has died.

    `xmp.spawn` would wait for ever on the cores that outlive a dead one.
    """
    while os.getppid() == caller:
        # A lone core and SPMD run in this process, whose children are then loaders and users'.
        if launch.hardware.spawn_mode == "each core":
            with suppress(RuntimeError):  # A worker was added while they were being listed.
                workers.update(multiprocessing.active_children())
        for worker in list(workers):
            # The pool is closing its descriptors just now, so a failure is tried again.
            if (code := worker.exitcode) is not None and _report(launch, Died(code)):
                workers.remove(worker)
        time.sleep(0.1)
    with suppress(OSError):
        os.write(terminal, CALLER_DIED.encode())
    end_all_processes()


def _report(launch: Launch, event: Event) -> bool:
    with suppress(OSError, EOFError), Client(launch.address, authkey=launch.key) as connection:
        connection.send((event, False))
        return True
    return False
