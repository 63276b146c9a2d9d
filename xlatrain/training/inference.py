"""Jobs that use a trained model: scoring it, and predicting with it."""

from functools import partial
from typing import Any

import torch
from torch.utils.data import IterableDataset

from xlatrain import pickling
from xlatrain.data.predicting import load_inputs
from xlatrain.errors import InputError
from xlatrain.recipe.schema import WHOLE
from xlatrain.runs.resuming import require_same_classes
from xlatrain.seeding import seeded
from xlatrain.training.evaluation import Evaluator
from xlatrain.training.layout import Layout, State
from xlatrain.training.model import tensors_of
from xlatrain.training.replica import Replica
from xlatrain.training.sweep import Sweep
from xlatrain.trees import flatten
from xlatrain.worker.identity import Worker, once_per_process
from xlatrain.worker.job import Job


def evaluate(worker: Worker, job: Job) -> dict[str, Any]:
    replica, model = _load(worker, job)
    require_same_classes(job.trained_classes, replica.data.classes)
    if replica.data.val is None:
        raise InputError("The data has no validation split. To score all of it, add --whole.")
    if 0 < (share := job.recipe.data.val_fraction or 0) < WHOLE:
        worker.notice(
            f"Scoring only the share that data.val_fraction={share:g} holds out. For data that "
            "the run did not train on, add --whole."
        )
    return {"metrics": Evaluator(replica).score(model, job.trained_steps)}


def predict(worker: Worker, job: Job) -> dict[str, Any]:
    """Each caller is sent every batch, numbered in the data's order."""
    replica, model = _load(worker, job)
    load = partial(load_inputs, job.inputs, job.recipe.data, replica.data, worker.notice)
    with seeded(job.recipe.seed):
        inputs = once_per_process("predicting", load)
    part = partial(replica.forward.outputs, arguments=_argument_count(replica))
    sweep = Sweep(replica, "Prediction", part, replica.feed(inputs.train, collate=inputs.collate))
    is_spread = worker.hardware.hosts > 1 and worker.replicas > 1
    kept: dict[int, bytes] = {}
    for turn, (size, result) in enumerate(sweep(model, sweep.feed.in_order(None), 0)):
        skeleton, tensors = flatten(result["output"])
        if any(tensor.shape[:1] != (size,) for tensor in tensors):
            found = [list(tensor.shape) for tensor in tensors]
            raise InputError(f"predict needs one output row an example, but {size} gave {found}.")
        output = pickling.dumps(skeleton.fill([torch.clone(tensor) for tensor in tensors]))
        number = worker.replica + turn * worker.replicas
        if is_spread:
            kept[number] = output
        else:
            worker.link.send("predicted", number=number, output=output)
    for outputs in worker.exchange(kept):
        for number, output in outputs.items():
            worker.tell("predicted", number=number, output=output)
    worker.link.ask("flush")  # Other processes' messages could otherwise arrive after "done".
    return {}


def _argument_count(replica: Replica) -> int | None:
    """How many of an example's parts go to the model, where the last one is a target."""
    if replica.recipe.objective is not None:
        return None
    train, collate = replica.data.train, replica.data.collate
    with seeded(replica.recipe.seed):
        example = next(iter(train)) if isinstance(train, IterableDataset) else train[0]
        return len(collate([example]) if collate else example) - 1


def _load(worker: Worker, job: Job) -> tuple[Replica, State]:
    replica = Replica(worker, job, job.recipe.init_from)
    groups = tensors_of(replica.host)
    replica.layout = Layout(groups, replica.placement)
    return replica, replica.layout.upload(groups)
