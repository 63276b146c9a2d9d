"""`build`: what training, evaluation, prediction, `check` and `plan` all start from."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from xlatrain.compiled.function import CompiledFunction
from xlatrain.compiled.ops.devices import DeviceGuard
from xlatrain.compiled.state import NamedState, Packing
from xlatrain.compiled.transforms.placement import Placement
from xlatrain.data.sources.load import load_data
from xlatrain.data.sources.streams.huggingface import drop_unused_columns
from xlatrain.data.sources.text.packing import PackedApart
from xlatrain.data.sources.text.prompt_sets import load_prompts
from xlatrain.data.splits import Splits
from xlatrain.errors import InputError, StrictWarning, strict_notice
from xlatrain.hf.experts import use_dense_experts
from xlatrain.hf.library import register_outputs
from xlatrain.hf.packing import guard_calls
from xlatrain.models.building import build_model
from xlatrain.models.files import start_from
from xlatrain.models.frozen import Base, base_of, downcast_frozen, frozen_names, quantize_frozen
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
from xlatrain.training.progress import RunSchedule
from xlatrain.training.state import DeviceModel, state_of, upcast_weights
from xlatrain.training.step.compiler import StepCompiler
from xlatrain.training.step.forward import Forward
from xlatrain.training.step.update import Update
from xlatrain.worker.identity import Worker
from xlatrain.worker.job import Job, Task


class Source:
    """Loads a job's data and builds its model. A plan has a subclass that makes only shapes."""

    compiled_function: Callable[..., CompiledFunction] = CompiledFunction
    # The run resumes from a checkpoint that holds every weight, an adapter's base too.
    resumes_whole = False
    # The job starts a run, and does not resume or use a stored one.
    is_new = True

    def __init__(self, worker: Worker, recipe: Recipe) -> None:
        self.worker, self.recipe = worker, recipe

    def data(self) -> Splits:
        recipe, worker = self.recipe, self.worker
        if recipe.grpo:
            return load_prompts(recipe.data, recipe.model, recipe.seed, worker.progress)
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
        section = self.recipe.model
        deferred = self.recipe.parallel == "fsdp" or bool(section.lora) or section.is_quantized
        with DeviceGuard():
            return build_model(section, **facts, deferred=deferred)

    def synchronize(self, inputs: "Inputs", task: Task) -> None:
        """Check that all workers have the same data, and give them the master's weights."""
        if task not in ("predict", "generate"):  # They read only the inputs that they are given.
            require_same_data(self.worker, inputs.data, self.recipe.seed, self.is_new)
        take_masters_weights(self.worker, inputs.cpu_model)

    def cores_by_host(self) -> list[list[int]]:
        return self.worker.all_gather(self.worker.backend.sharding.cores_of_process())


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

    @property
    def train_examples(self) -> int | None:
        """None for a stream of unknown length."""
        return len(self.data.train) if hasattr(self.data.train, "__len__") else None

    def initial_state(self, update: Update | None = None) -> NamedState:
        """The state before any step, on the host. It shares the CPU model's memory."""
        state = state_of(self.cpu_model, self.frozen)
        return state._replace(optimizer=update.initial_state) if update else state


def build(
    worker: Worker, job: Job, weights_from: str | None, source: Source | None = None
) -> tuple[Job, Inputs, Forward, Update | None, StepCompiler]:
    """Load the data and build the same model, and its optimizers, on every worker.

    The job comes back with a LightningModule's own loss and optimizer in its recipe. A job that
    takes no steps has no `Update`.
    """
    recipe, source = job.recipe, source or Source(worker, job.recipe)
    if recipe.grpo and job.task in ("check", "plan"):
        raise InputError(
            f"{job.task} needs batches that exist before the run, and grpo samples its own. To "
            "try this recipe, train it with max_steps=2."
        )
    with worker.long_phase("loading"):
        require_same_recipe(worker, job.plain_recipe)
        inputs = _load_behind_a_rendezvous(worker, lambda: _load(source, job, weights_from))
        source.synchronize(inputs, job.task)
        cpu_model, examples = inputs.cpu_model, inputs.train_examples
        if recipe.parallel == "fsdp":
            spill(cpu_model)
        mesh = None
        if worker.hardware.has_mesh:
            mesh = Mesh.of(recipe.mesh, source.cores_by_host(), worker.ordinal)
        placement = _place(worker, job, cpu_model, mesh)
        model = DeviceModel(cpu_model, placement, recipe.precision == "bf16")
        set_device(model.module, worker.backend.device())
        batch_size = job.batch_size * worker.hardware.cores * recipe.accumulate
        schedule = RunSchedule(recipe, examples, batch_size) if job.takes_steps else None
        job = _with_models_methods(job, cpu_model, schedule, worker)
        recipe = job.recipe
        with seeded(recipe.seed):  # A loss that is a class may draw weights of its own.
            forward = Forward(recipe, model, inputs.data, examples, worker)
        update = None
        if schedule:
            notice = strict_notice(worker.notice, source.is_new)
            _warn_of_untrained_parameters(forward, notice)
            update = Update(recipe, model, schedule, worker, notice)
            if schedule.metric_rises is None:
                problem = f"The name {recipe.eval.metric} does not tell which way is better."
                notice(StrictWarning(f"{problem} Set eval.mode to min or max."))
        packing = Packing(inputs.initial_state(update), placement)
    compiler = StepCompiler(worker, recipe, forward, packing, source.compiled_function)
    return job, inputs, forward, update, compiler


def _place(worker: Worker, job: Job, cpu_model: nn.Module, mesh: Mesh | None) -> Placement:
    recipe = job.recipe
    is_fsdp, can_scan = recipe.parallel == "fsdp", worker.hardware.backend == "torch_xla"
    scans = recipe.scan_layers if can_scan else False
    if scans == "auto" and not _scanning_can_pay(worker, job):
        scans = False
    placement = Placement(worker.backend, cpu_model, mesh, recipe.sharding, is_fsdp, scans)
    if recipe.scan_layers is True and not placement.stacks:
        why = "no list holds three layers that are alike" if can_scan else "it needs PyTorch/XLA"
        worker.notice(f"scan_layers changes nothing: {why}.")
    return placement


def _scanning_can_pay(worker: Worker, job: Job) -> bool:
    """Whether this is the kind of job in which `scan_layers` was measured to cost nothing.

    The TPU compiler has not seen its loops, and fsdp would hold whole stacks on the host. A step
    that is retraced, and each generated token, would copy every layer out of the stacks.
    """
    if not (find_spec("google") and find_spec("google.protobuf")):  # Only the xla extra brings it.
        return False
    recipe = job.recipe
    is_replayed_training = job.task == "train" and recipe.capture is not False
    is_on_cpu_replicas = worker.hardware.device == "cpu" and recipe.parallel == "replicas"
    return is_replayed_training and is_on_cpu_replicas and not (recipe.eval.generate or recipe.grpo)


def _warn_of_untrained_parameters(forward: Forward, notice: Callable[[str], None]) -> None:
    for key, function in (("loss", forward.objective), ("step", forward.own_step)):
        if function and function.untrained:
            warning = StrictWarning(
                f"The {key} has parameters ({', '.join(function.untrained[:3])}) that would not be "
                "trained, as only the model's are. Move them into the model, or freeze them with "
                "requires_grad_(False)."
            )
            notice(warning)


def _load_behind_a_rendezvous(worker: Worker, load: Callable[[], Inputs]) -> Inputs:
    """One core of each host downloads the data and any weights. The rest wait, then find them."""
    first = worker.once(load) if worker.leads_host else None
    worker.backend.rendezvous("downloaded")
    return first or worker.once(load)


def _load(source: Source, job: Job, weights_from: str | None) -> Inputs:
    """Load under the run's seed, so that every process draws the same splits and weights."""
    recipe, notice = job.recipe, source.worker.notice
    extend_import_path(recipe)
    with seeded(recipe.seed), DeviceGuard():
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
    upcast_weights(model, notice)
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
    quantize_frozen(model, recipe, base)
    frozen = frozen_names(model, recipe, base)
    downcast_frozen(model, frozen, recipe, base, source.worker.hardware.device)
    if not is_fsdp:
        load_all(model)
    return Inputs(data, model, facts, modes, frozen, base)


def _with_models_methods(
    job: Job, cpu_model: nn.Module, schedule: RunSchedule | None, worker: Worker
) -> Job:
    """The job with a LightningModule's own loss and optimizer, where its recipe gives none."""
    steps = schedule.total_steps if schedule else None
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
