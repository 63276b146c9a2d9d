"""Jobs that use a trained model: scoring it, and predicting with it."""

from functools import partial
from typing import Any

import torch
from torch.utils.data import IterableDataset

from xlatrain import pickling
from xlatrain.compiled.state import PackedState
from xlatrain.data.predicting import load_inputs
from xlatrain.data.streams.huggingface import drop_unused_columns
from xlatrain.errors import InputError
from xlatrain.recipe.schema import WHOLE
from xlatrain.runs.resuming import require_same_classes
from xlatrain.seeding import seeded
from xlatrain.training.evaluation import Evaluator
from xlatrain.training.passes import DataPass
from xlatrain.training.setup import Setup, build
from xlatrain.trees import flatten
from xlatrain.worker.events import Heartbeat, Predicted
from xlatrain.worker.identity import Worker
from xlatrain.worker.job import Job


def evaluate(worker: Worker, job: Job) -> dict[str, Any]:
    setup, model = _load(worker, job)
    require_same_classes(job.trained_classes, setup.data.classes)
    if setup.data.val is None:
        raise InputError("The data has no validation split. To score all of it, add --whole.")
    if setup.forward.objective is None:
        raise InputError("A run with its own `step` is scored only if it has a loss or objective.")
    if 0 < (share := job.recipe.data.val_fraction or 0) < WHOLE:
        worker.notice(
            f"Scoring only the share that data.val_fraction={share:g} holds out. For data that "
            "the run did not train on, add --whole."
        )
    return {"metrics": Evaluator(setup).score(model, job.trained_steps)}


def predict(worker: Worker, job: Job) -> dict[str, Any]:
    """Send each host's caller every batch's outputs, numbered in the data's order."""
    setup, model = _load(worker, job)
    load = partial(load_inputs, job.inputs, job.recipe.data, setup.data, worker.notice)
    with seeded(job.recipe.seed):
        inputs = worker.once(load)
    drop_unused_columns(inputs, setup.cpu_model)
    function = partial(setup.forward.outputs, arguments=_argument_count(setup))
    outputs_of = DataPass(
        setup, "Prediction", function, setup.feed(inputs.train, collate=inputs.collate)
    )
    is_spread = worker.hardware.hosts > 1 and worker.replicas > 1
    kept: dict[int, bytes] = {}
    for turn, (size, result) in enumerate(outputs_of(model, outputs_of.feed.in_order(None), 0)):
        skeleton, tensors = flatten(result.output)
        if any(tensor.shape[:1] != (size,) for tensor in tensors):
            found = [list(tensor.shape) for tensor in tensors]
            raise InputError(f"predict needs one output row an example, but {size} gave {found}.")
        output = pickling.dumps(skeleton.fill([torch.clone(tensor) for tensor in tensors]))
        number = worker.replica + turn * worker.replicas
        if is_spread:
            kept[number] = output
        else:
            worker.link.send(Predicted(number, output))
    for outputs in worker.exchange(kept):
        for number, output in outputs.items():
            worker.tell(Predicted(number, output))
    worker.link.ask(Heartbeat())  # Or other processes' outputs could arrive after `Done`.
    return {}


def _argument_count(setup: Setup) -> int | None:
    """How many of an example's parts go to the model, where the last one is a target."""
    if setup.recipe.loss is None:
        return None
    train, collate = setup.data.train, setup.data.collate
    with seeded(setup.recipe.seed):
        example = next(iter(train)) if isinstance(train, IterableDataset) else train[0]
        return len(collate([example]) if collate else example) - 1


def _load(worker: Worker, job: Job) -> tuple[Setup, PackedState]:
    setup = build(worker, job, job.recipe.init_from)
    return setup, setup.packing.upload(setup.initial_state)
