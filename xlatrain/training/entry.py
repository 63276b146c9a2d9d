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

from xlatrain.backends import load_backend
from xlatrain.backends.protocols import Backend
from xlatrain.training import driven, loop
from xlatrain.training.evaluation import inference
from xlatrain.training.grpo.loop import GrpoLoop
from xlatrain.training.verify.steps import check
from xlatrain.worker.events import Connected, Done, WriteSummary
from xlatrain.worker.explanations import describe_exception
from xlatrain.worker.identity import Worker
from xlatrain.worker.job import Job, Launch, Task
from xlatrain.worker.link import Link
from xlatrain.worker.rendezvous import connect
from xlatrain.worker.sharing import Once, SharedValues


def _train(worker: Worker, job: Job) -> dict[str, Any]:
    outcome = loop.map_fn(worker, job, GrpoLoop if job.recipe.grpo else loop.Loop)
    if worker.is_master and worker.hardware.hosts > 1:  # Other hosts may open the run at once.
        worker.link.ask(WriteSummary(outcome))
    return outcome


_TASKS: dict[Task, Callable[[Worker, Job], dict[str, Any]]] = {
    "train": _train,
    "evaluate": inference.evaluate,
    "predict": inference.predict,
    "generate": inference.generate,
    "check": check,
}
_this_thread = threading.local()


def run_core(ordinal: int, launch: Launch, shared: SharedValues) -> None:
    backend, once = load_backend(launch.hardware.backend), Once(shared)
    link = once(lambda: _set_up_process(launch, backend))
    link.send(Connected(ordinal, os.getpid(), threading.get_ident()))
    try:
        _this_thread.worker = worker = connect(launch, link, backend, once)
        job = once(lambda: _read_job(launch))
        backend.set_matmul_precision(job.recipe.matmul_precision)
        outcome = (driven.map_fn if job.beginning else _TASKS[job.task])(worker, job)
        with worker.waiting_for_hosts():
            worker.all_gather(None)
        worker.tell(Done(outcome))
    except BaseException as error:
        # Raising would leave the other cores waiting, and `xmp.spawn` waiting for them.
        link.send(describe_exception(error))
    threading.Event().wait()  # The caller now ends every process of the run.


def _set_up_process(launch: Launch, backend: Backend) -> Link:
    faulthandler.enable(all_threads=False)
    torch.set_num_threads(backend.cpu_threads())
    backend.route_rendezvous(_rendezvous)
    return Link(launch)


def _rendezvous(payload: bytes) -> list[bytes]:
    """Meet on the host. A download guard in a data function meets nobody, as ours does its job."""
    worker: Worker = _this_thread.worker
    return [payload] if worker.once.is_making else worker.all_gather(payload)


def _read_job(launch: Launch) -> Job:
    # Mapped, because the processes share one position in the file.
    with mmap.mmap(launch.job_descriptor, 0, access=mmap.ACCESS_READ) as payload:
        job: Job = pickle.loads(payload)
    linecache.cache.update(job.cells)
    return job
