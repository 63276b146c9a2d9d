"""What every task starts from on a core: the data, and the model on the device."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.utils.data import IterableDataset

from xlatrain.backends.xla.collectives import rendezvous
from xlatrain.backends.xla.runtime import cores_of_process
from xlatrain.backends.xla.transfer import upload
from xlatrain.compiled.operations.devices import DeviceGuard
from xlatrain.compiled.placement import Placement
from xlatrain.data.feed.batches import Fetcher
from xlatrain.data.feed.feeding import Feed, Share
from xlatrain.data.feed.table import as_table, belongs_on_device
from xlatrain.data.sources import load_data
from xlatrain.data.splits import Splits
from xlatrain.errors import InputError
from xlatrain.models.building import build_model
from xlatrain.models.loading import start_from
from xlatrain.recipe.lookup import extend_import_path, resolve
from xlatrain.recipe.schema import Recipe
from xlatrain.seeding import seeded
from xlatrain.sharding.mesh import Mesh
from xlatrain.training.consistency import (
    require_same_data,
    require_same_recipe,
    take_masters_weights,
)
from xlatrain.training.forward import Forward
from xlatrain.training.layout import Layout
from xlatrain.training.model import DeviceModel, widen_weights
from xlatrain.training.stage import Part, Stage
from xlatrain.trees import Tree
from xlatrain.worker.identity import Worker, once_per_process
from xlatrain.worker.job import Job

_UNROLLED_STEPS = 8


class Replica:
    layout: Layout

    def __init__(self, worker: Worker, job: Job, weights_from: str | None) -> None:
        self.worker, self.recipe, self._batch_size = worker, job.recipe, job.batch_size

        def load() -> tuple[Splits, dict[str, Any], nn.Module]:
            return once_per_process("inputs", lambda: _load(worker, job, weights_from))

        # One core a host downloads the data and any pretrained weights. The rest then find them.
        with worker.long_phase("loading"):
            if is_pod := worker.hardware.hosts > 1:
                require_same_recipe(worker, job.plain_recipe)
            if worker.leads_host:
                load()
            rendezvous("downloaded")
            self.data, self.model_facts, self.host = load()
            if is_pod:
                require_same_data(worker, self.data, self.recipe.seed)
                take_masters_weights(worker, self.host)
            self.placement = Placement(self.recipe, self.host, _mesh(worker, self.recipe))
            self.model = DeviceModel(self.host, self.placement)
            train = self.data.train
            self.examples = len(train) if hasattr(train, "__len__") else None
            self.forward = Forward(self.recipe, self.model, self.data, self.examples)
        self._tables: dict[int, Tree] = {}

    def stage(self, name: str, part: Part, leads: bool = False) -> Stage:
        state = self.forward.python_state
        return Stage(name, part, state, self.layout, self.worker, self.recipe.capture, leads)

    def feed(self, dataset: Any, for_training: bool = False, collate: Any = None) -> Feed:
        recipe, worker, mesh = self.recipe, self.worker, self.placement.mesh
        # SPMD's hosts share a training batch out, and each reads all of any other.
        part = (
            (mesh.data_share if for_training else (0, 1))
            if mesh
            else (worker.replica, worker.replicas)
        )
        batch_size = self._batch_size * worker.hardware.cores // part[1]
        accumulate = recipe.accumulate if for_training else 1
        if id(dataset) not in self._tables:
            is_kept = belongs_on_device(dataset, recipe.data.on_device)
            self._tables[id(dataset)] = upload(as_table(dataset)) if is_kept else None
        # A stream may keep its position in itself.
        own = _copy_stream(dataset) if isinstance(dataset, IterableDataset) else dataset
        return Feed(
            Fetcher(own, collate or self.data.collate, recipe.seed),
            Share(*part, batch_size, accumulate, worker.seat.count_on_host),
            steps_per_execution(recipe),
            recipe.num_workers,
            self._tables[id(dataset)],
            worker.tick,
            in_lockstep=mesh is not None and len(mesh.hosts) > 1,
        )


def _mesh(worker: Worker, recipe: Recipe) -> Mesh | None:
    if not worker.hardware.is_spmd:
        return None
    return Mesh.of(recipe.mesh, worker.exchange(cores_of_process()), worker.ordinal)


def _load(
    worker: Worker, job: Job, weights_from: str | None
) -> tuple[Splits, dict[str, Any], nn.Module]:
    """Under the run's seed, so that every process draws the same splits and the same weights."""
    recipe = job.recipe

    def progress(text: str) -> None:
        worker.link.send("loading", text=text)

    extend_import_path(recipe)
    with seeded(recipe.seed), DeviceGuard(tracing=False):
        data = load_data(recipe.data, recipe.seed, progress, worker.notice, recipe.model)
    if data.val is not None and hasattr(data.val, "__len__") and len(data.val) == 0:
        data = replace(data, val=None)
    facts = job.model_facts or {
        "input_shape": input_shape(recipe, data),
        "num_classes": data.num_classes,
    }
    with seeded(recipe.seed), DeviceGuard(tracing=False):
        model = build_model(recipe.model, **facts)
    widen_weights(model, worker.notice)
    if weights_from is not None:
        start_from(model, weights_from, worker.notice, new_head=job.task == "train")
    return data, facts, model


def steps_per_execution(recipe: Recipe) -> int | str:
    """Unrolled steps are a fixed number, and each adds to the time that compiling takes."""
    is_open = recipe.steps_per_execution == "auto"
    return _UNROLLED_STEPS if recipe.unroll and is_open else recipe.steps_per_execution


def input_shape(recipe: Recipe, data: Splits) -> tuple[int, ...] | None:
    """A transform on the device may change it. A trial on the CPU tells how."""
    if recipe.data.device_transform is None or data.input_shape is None:
        return data.input_shape
    try:
        batch = (torch.zeros(2, *data.input_shape), torch.zeros(2, dtype=torch.int64))
        transform = copy.deepcopy(resolve(recipe.data.device_transform))
        return tuple(transform(batch, False)[0].shape[1:])
    except Exception:  # The data has another form. A model that needs the shape will say so.
        return None


def _copy_stream(dataset: Any) -> Any:
    try:
        return copy.deepcopy(dataset)
    except TypeError as error:
        raise InputError(
            f"Each core needs its own copy of an iterable data set, but: {error}. Open files and "
            "start generators inside __iter__."
        ) from None
