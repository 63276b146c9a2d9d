"""`build`: what training, evaluation, prediction, `check` and `plan` all start from."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from xlatrain.compiled.function import CompiledFunction, StateFunction
from xlatrain.compiled.operations.devices import DeviceGuard
from xlatrain.compiled.placement import Placement
from xlatrain.compiled.safety.python_state import PythonState
from xlatrain.compiled.state import NamedState, Packing
from xlatrain.data.feed.batches import Fetcher
from xlatrain.data.feed.feeding import Feed, Share
from xlatrain.data.feed.table import Table, as_table, belongs_on_device
from xlatrain.data.sources import load_data
from xlatrain.data.splits import Splits
from xlatrain.data.streams.huggingface import drop_unused_columns
from xlatrain.data.streams.stream import Stream
from xlatrain.data.text.packing import PackedApart
from xlatrain.errors import InputError
from xlatrain.hf.experts import use_dense_experts
from xlatrain.hf.library import register_outputs
from xlatrain.hf.packing import guard_calls
from xlatrain.models.building import build_model
from xlatrain.models.files import start_from
from xlatrain.models.frozen import Base, base_of, frozen_names, narrow
from xlatrain.models.lightning.adapting import keys_from_model
from xlatrain.models.lightning.modules import set_device
from xlatrain.models.memory import load_all, spill
from xlatrain.models.modes import set_training_modes
from xlatrain.recipe.lookup import extend_import_path, is_builtin, resolve
from xlatrain.recipe.schema import Recipe
from xlatrain.seeding import seeded
from xlatrain.sharding.mesh import Mesh
from xlatrain.training.consistency import (
    require_same_data,
    require_same_recipe,
    take_masters_weights,
)
from xlatrain.training.doubts import doubts
from xlatrain.training.executions import ExecutionPolicy
from xlatrain.training.forward import Forward
from xlatrain.training.model import DeviceModel, state_of, widen_weights
from xlatrain.training.progress import Timetable
from xlatrain.training.update import Update
from xlatrain.worker.identity import Worker
from xlatrain.worker.job import Job, Task


class Source:
    """Where a job's data, model and cores come from. A plan has one that makes only shapes."""

    compiled_function: Callable[..., CompiledFunction] = CompiledFunction
    # The run resumes from a checkpoint that holds every weight, an adapter's base too.
    resumes_whole = False
    # The job starts a run, and does not resume or use a stored one.
    is_new = True

    def __init__(self, worker: Worker, recipe: Recipe) -> None:
        self.worker, self.recipe = worker, recipe

    def data(self) -> Splits:
        recipe, worker = self.recipe, self.worker
        return load_data(
            recipe.data,
            recipe.seed,
            worker.progress,
            worker.notice,
            recipe.model,
            recipe.label_type(),
            self.is_new,
        )

    def model(self, facts: dict[str, Any]) -> nn.Module:
        # An adapter's base then goes from its files to bf16, and is never whole in fp32.
        deferred = self.recipe.parallel == "fsdp" or self.recipe.model.lora is not None
        with DeviceGuard(tracing=False):
            return build_model(self.recipe.model, **facts, deferred=deferred)

    def make_alike(self, inputs: "Inputs", task: Task) -> None:
        """See that all workers have the same data, and give them the master's weights."""
        if task != "predict":  # It reads only the inputs that it is given.
            require_same_data(self.worker, inputs.data, self.recipe.seed, self.is_new)
        take_masters_weights(self.worker, inputs.cpu_model)

    def cores_by_host(self) -> list[list[int]]:
        return self.worker.exchange(self.worker.backend.sharding().cores_of_process())


@dataclass(frozen=True)
class Inputs:
    """The data and the model on the CPU. A process's cores share them, and only read them."""

    data: Splits
    cpu_model: nn.Module
    # What the data told `build_model`.
    model_facts: dict[str, Any]
    # Which of the model's parts stay in evaluation mode, and which were taken out of it.
    modes: list[str]
    # The names of the parameters that no step changes, and those of them that no file stores.
    frozen: list[str]
    base: Base | None


@dataclass
class Setup:
    """One worker's copy of the model, with all that is needed to feed it and to run it."""

    worker: Worker
    job: Job
    source: Source
    inputs: Inputs
    placement: Placement
    model: DeviceModel
    forward: Forward
    # The state before any step, on the host.
    initial_state: NamedState
    packing: Packing
    # Only for a job that takes steps.
    timetable: Timetable | None
    update: Update | None
    _tables: dict[int, Table | None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.recipe, self.backend = self.job.recipe, self.worker.backend
        self.data, self.cpu_model = self.inputs.data, self.inputs.cpu_model
        self.executions = ExecutionPolicy(self.recipe)

    def compiled(
        self,
        name: str,
        function: StateFunction,
        python_state: PythonState | None = None,
        **options: Any,
    ) -> CompiledFunction:
        """Wrap a function of the state, which by default runs the model."""
        reaches = python_state or self.forward.python_state
        options.setdefault("mode", self.recipe.capture)
        make, attention = self.source.compiled_function, self.forward.attention
        return make(name, function, reaches, self.packing, self.worker, attention, **options)

    def feed(
        self,
        dataset: Any,
        for_training: bool = False,
        collate: Any = None,
        seed: int | None = None,
        batches: int = 1,
    ) -> Feed:
        """This worker's share of `dataset`. Each batch is as large as so many `batches`."""
        recipe, worker, mesh = self.recipe, self.worker, self.placement.mesh
        part, parts = worker.replica, worker.replicas
        if mesh and for_training:  # Its hosts share a training batch out, and read all of others.
            part, parts = mesh.data_share
        # Sharded steps need all cores at each one. A plan has one, and a pass may stop on one.
        is_alone = self.job.task == "plan" or (dataset is self.data.train and not for_training)
        if isinstance(dataset, Stream) and is_alone:
            dataset = replace(dataset, is_sharded=False)
        batch_size = batches * self.job.batch_size * worker.hardware.cores // parts
        accumulate = recipe.accumulate if for_training else 1
        if id(dataset) not in self._tables:
            on_tpu = worker.hardware.device == "tpu"
            copies = 0 if on_tpu else worker.hardware.cores
            is_kept = belongs_on_device(dataset, recipe.data.on_device, copies)
            table = self.backend.upload(as_table(dataset, on_tpu)) if is_kept else None
            self._tables[id(dataset)] = table
        return Feed(
            Fetcher(dataset, collate or self.data.collate, recipe.seed if seed is None else seed),
            Share(part, parts, batch_size, accumulate, worker.rank.count_on_host),
            self.executions.fixed_steps,
            recipe.num_workers,
            self._tables[id(dataset)],
            worker.tick,
            in_lockstep=mesh is not None and len(mesh.hosts) > 1,
            exchange=worker.exchange,
            notice=worker.notice,
            weights=self.data.sample_weights if dataset is self.data.train else None,
        )


def build(
    worker: Worker, job: Job, weights_from: str | None, source: Source | None = None
) -> Setup:
    """Load the data and build the same model, and its optimizers, on every worker."""
    recipe, source = job.recipe, source or Source(worker, job.recipe)
    with worker.long_phase("loading"):
        require_same_recipe(worker, job.plain_recipe)
        inputs = _load_behind_a_rendezvous(worker, lambda: _load(source, job, weights_from))
        source.make_alike(inputs, job.task)
        cpu_model, train = inputs.cpu_model, inputs.data.train
        if recipe.parallel == "fsdp":
            spill(cpu_model)
        mesh = None
        if worker.shares_replica:
            mesh = Mesh.of(recipe.mesh, source.cores_by_host(), worker.ordinal)
        placement = _place(worker, recipe, cpu_model, mesh)
        model = DeviceModel(cpu_model, placement, recipe.precision == "bf16")
        set_device(model.module, worker.backend.device())
        examples = len(train) if hasattr(train, "__len__") else None
        batch_size = job.batch_size * worker.hardware.cores * recipe.accumulate
        timetable = Timetable(recipe, examples, batch_size) if job.takes_steps else None
        job = _with_models_methods(job, cpu_model, timetable, worker)
        recipe = job.recipe
        with seeded(recipe.seed):  # A loss that is a class may draw weights of its own.
            forward = Forward(recipe, model, inputs.data, examples, worker)
        state, update = state_of(cpu_model, inputs.frozen), None
        if timetable:
            update = Update(recipe, cpu_model, model, timetable, worker)
            state = state._replace(optimizer=update.initial_state)
            for doubt in doubts(recipe, forward, update, timetable):
                if source.is_new:
                    raise InputError(doubt)
                worker.notice(doubt)
        packing = Packing(state, placement)
    return Setup(
        worker, job, source, inputs, placement, model, forward, state, packing, timetable, update
    )


def _place(worker: Worker, recipe: Recipe, cpu_model: nn.Module, mesh: Mesh | None) -> Placement:
    is_fsdp, can_scan = recipe.parallel == "fsdp", worker.hardware.backend == "torch_xla"
    scans = recipe.scan_layers and can_scan
    placement = Placement(worker.backend, cpu_model, mesh, recipe.sharding, is_fsdp, scans)
    if recipe.scan_layers and not placement.stacks:
        why = "no list holds three layers that are alike" if can_scan else "it needs PyTorch/XLA"
        worker.notice(f"scan_layers changes nothing: {why}.")
    return placement


def _load_behind_a_rendezvous(worker: Worker, load: Callable[[], Inputs]) -> Inputs:
    """One core of each host downloads the data and any weights. The rest wait, then find them."""
    first = worker.once(load) if worker.leads_host else None
    worker.backend.rendezvous("downloaded")
    return first or worker.once(load)


def _load(source: Source, job: Job, weights_from: str | None) -> Inputs:
    """Load under the run's seed, so that every process draws the same splits and weights."""
    recipe, notice = job.recipe, source.worker.notice
    extend_import_path(recipe)
    with seeded(recipe.seed), DeviceGuard(tracing=False):
        data = source.data()
    if data.val is not None and hasattr(data.val, "__len__") and len(data.val) == 0:
        data = replace(data, val=None)
    facts = job.model_facts or {
        "input_shape": _input_shape(recipe, data),
        "num_classes": data.num_classes,
        **({"vocab_size": data.vocab_size} if data.vocab_size else {}),
    }
    with seeded(recipe.seed):
        model = source.model(facts)
    if recipe.loss is not None:
        drop_unused_columns(data, model)
    if isinstance(data.train, PackedApart):
        guard_calls(model)
    widen_weights(model, notice)
    if is_builtin(recipe.model.name):
        model.train()  # Its mode was no choice of the user's.
    modes = set_training_modes(model, recipe.model.keep_eval)
    use_dense_experts(model)
    register_outputs(model.modules())
    is_fsdp = recipe.parallel == "fsdp"
    if weights_from is not None:
        base = start_from(model, weights_from, notice, job.task == "train", deferred=is_fsdp)
    else:
        base = None if source.resumes_whole else base_of(model)
    frozen = frozen_names(model, recipe, base)
    narrow(model, frozen, recipe, base)
    if not is_fsdp:
        load_all(model)
    return Inputs(data, model, facts, modes, frozen, base)


def _with_models_methods(
    job: Job, cpu_model: nn.Module, timetable: Timetable | None, worker: Worker
) -> Job:
    """The job with a LightningModule's own loss and optimizer, where its recipe gives none."""
    steps = timetable.total_steps if timetable else None
    with seeded(job.recipe.seed):
        keys = keys_from_model(job.recipe, cpu_model, job.takes_steps, steps, worker.notice)
    # So that a run with the recipe's defaults is not resumed as this one, or the reverse.
    plain = {key: section and {"name": "the model's own"} for key, section in keys.items()}
    recipe = job.recipe.model_copy(update=keys)
    return replace(job, recipe=recipe, plain_recipe=job.plain_recipe | plain)


def _input_shape(recipe: Recipe, data: Splits) -> tuple[int, ...] | None:
    """The shape of an example after any transform on the device, from a trial on the CPU."""
    if recipe.data.device_transform is None or data.input_shape is None:
        return data.input_shape
    try:
        batch = (torch.zeros(2, *data.input_shape), torch.zeros(2, dtype=torch.int64))
        transform = copy.deepcopy(resolve(recipe.data.device_transform))
        return tuple(transform(batch, False)[0].shape[1:])
    except Exception:  # The data has another form. A model that needs the shape will say so.
        return None
