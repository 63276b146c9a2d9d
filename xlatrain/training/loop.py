"""The training loop, as every core runs it under `xmp.spawn`."""

from typing import Any

from xlatrain.training.agreement import agreed_executions
from xlatrain.training.hooks.hooks import Hooks
from xlatrain.training.run import Run
from xlatrain.worker.identity import Worker
from xlatrain.worker.job import Job


def map_fn(worker: Worker, job: Job) -> dict[str, Any]:
    run = Run(worker, job)  # A rendezvous-guarded download, the model, optimizers, a checkpoint.
    with Hooks(run) as hooks:
        hooks.resume()
        for chunks in run.epochs():  # DistributedSampler, ParallelLoader.
            for execution in agreed_executions(run, chunks, hooks):
                run.state, result = run.step(run.state, execution)  # train_step, many times.
                hooks.after(execution, result)  # master_print, evaluate, save, stop.
    return run.outcome()
