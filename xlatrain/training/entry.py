"""What `xmp.spawn` runs on each core: connect, do the job, and report how it ended."""

import faulthandler
import linecache
import mmap
import os
import pickle
import threading
from collections.abc import Callable
from typing import Any

import torch

from xlatrain.backends.xla import collectives, runtime
from xlatrain.training import checking, inference, loop
from xlatrain.worker.explanations import describe_exception
from xlatrain.worker.identity import Worker, is_working_alone, once_per_process
from xlatrain.worker.job import Job, Launch, Task
from xlatrain.worker.link import Link
from xlatrain.worker.rendezvous import meet

_TASKS: dict[Task, Callable[[Worker, Job], dict[str, Any]]] = {
    "train": loop.map_fn,
    "evaluate": inference.evaluate,
    "predict": inference.predict,
    "check": checking.check,
}
_this_thread = threading.local()


def run_core(ordinal: int, launch: Launch) -> None:
    link = once_per_process("link", lambda: _set_up_process(launch))
    link.send("hello", core=ordinal, pid=os.getpid(), thread=threading.get_ident())
    try:
        worker = meet(launch, link)
        _this_thread.exchange = worker.exchange
        job = once_per_process("job", lambda: _read_job(launch))
        runtime.set_matmul_precision(job.recipe.matmul_precision)
        outcome = _TASKS[job.task](worker, job)
        with worker.waiting_for_hosts():
            worker.exchange(None)
        worker.tell("done", **outcome)
    except BaseException as error:
        # Raising would leave the other cores waiting, and `xmp.spawn` waiting for them.
        link.send(**describe_exception(error))
    threading.Event().wait()  # The caller now ends every process of the run.


def _set_up_process(launch: Launch) -> Link:
    faulthandler.enable(all_threads=False)
    # The host's part of a step is small, and OpenMP's idle threads would spin on XLA's CPUs.
    torch.set_num_threads(1)
    collectives.route_rendezvous(_rendezvous)
    return Link(launch)


def _rendezvous(payload: bytes) -> list[bytes]:
    """A data function may hold the tutorial's own download guard, which ours makes needless."""
    return [payload] if is_working_alone() else _this_thread.exchange(payload)


def _read_job(launch: Launch) -> Job:
    # Mapped, because the processes share one position in the file.
    with mmap.mmap(launch.job_descriptor, 0, access=mmap.ACCESS_READ) as payload:
        job: Job = pickle.loads(payload)
    linecache.cache.update(job.cells)
    return job
