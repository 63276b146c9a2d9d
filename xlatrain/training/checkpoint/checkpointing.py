"""What goes into a checkpoint, and getting it back. docs/checkpoints.md gives the format."""

import json
from dataclasses import asdict, dataclass
from functools import partial

import psutil
import torch

from xlatrain.compiled.capture.saving import Changes
from xlatrain.compiled.state import NamedState, PackedState, TrainState
from xlatrain.data.loading.base import BatchSource
from xlatrain.errors import InputError
from xlatrain.models.files import write_adapter_files, write_extras
from xlatrain.runs.checkpoints import BackgroundSaver, Checkpoint, CheckpointStore
from xlatrain.runs.fingerprints import listed
from xlatrain.runs.folder import TRAINED, WEIGHTS
from xlatrain.runs.stored import Team
from xlatrain.runs.tensor_files import in_file_order
from xlatrain.runs.weights import BASE, STEP, save_weights
from xlatrain.sharding.deferred import Deferred, loaded
from xlatrain.sharding.shards import Shards, join
from xlatrain.training.build import Setup
from xlatrain.training.checkpoint.same_run import migrate_tokenising, require_same_run, run_identity
from xlatrain.training.evaluation.evaluator import Evaluator
from xlatrain.training.hooks.history import Diverged, History
from xlatrain.training.progress import Position
from xlatrain.training.state import state_dict_of
from xlatrain.trees import Named, flatten
from xlatrain.worker.identity import Worker
from xlatrain.worker.job import Job

# Of the host's memory.
_SHARE_FOR_A_COPY = 1 / 16


@dataclass
class Start:
    """Where a run begins."""

    state: NamedState
    position: Position
    history: History


def find_checkpoint(worker: Worker, job: Job) -> Checkpoint | None:
    """Load the newest whole checkpoint that the master sees. Other hosts may list others."""
    assert job.folder is not None
    deferred = job.recipe.parallel == "fsdp"
    store = CheckpointStore(job.folder, job.recipe.checkpoint.keep, deferred=deferred)
    with worker.long_phase("loading"):
        found = worker.once(lambda: store.latest(worker.notice))
        mine = found.step if found else None
        if (step := worker.all_gather(mine)[0]) == mine:
            return found
        return None if step is None else store.require(step)


class Checkpoints:
    """Saves a run, and resumes it."""

    def __init__(
        self,
        setup: Setup,
        evaluator: Evaluator,
        batches: BatchSource,
        validation_decides: bool,
    ) -> None:
        job, update = setup.job, setup.update
        assert job.folder and update
        self._worker, self._setup, self._evaluator = setup.worker, setup, evaluator
        self._batches = batches
        self._model_python = Changes(setup.forward.python_state, setup.backend)
        self._optimizer_python = Changes(update.python_state, setup.backend)
        settings = self._model_python.settings() | self._optimizer_python.settings()
        self._identity = run_identity(setup, settings) | {"validation_decides": validation_decides}
        self._folder, worker = job.folder, self._worker
        self._base = setup.inputs.base
        # The groups of parameters that files hold.
        self._stored = ("weights",) if self._base else ("weights", "frozen")
        # Under SPMD each host saves the shards that its cores hold, in step with the others.
        self._writes = worker.replica == 0
        team = Team(worker.all_gather.branch(), worker.ordinal) if setup.placement.mesh else Team()
        store = CheckpointStore(job.folder, job.recipe.checkpoint.keep, team)
        self._saver = BackgroundSaver(store, self._worker.link.beat)
        self._in_background = _saves_in_background(setup, self._stored)
        self._saved: tuple[int, int] | None = None

    def is_writing(self) -> bool:
        """Whether a save is under way in the background. Raises the failure of an earlier one."""
        return self._saver.is_busy()

    def wait(self) -> None:
        with self._worker.long_phase("saving"):
            self._saver.wait()

    def save(
        self,
        state: PackedState,
        position: Position,
        history: History,
        model: PackedState | None,
        best: bool,
    ) -> None:
        """Write a checkpoint; every core calls this. `model` is what was just evaluated."""
        if self._saved == (position.step, position.evaluated_step):
            return
        self._saved = position.step, position.evaluated_step
        with self._worker.long_phase("saving"):
            buffers = self._evaluator.changed_buffers(state)
            python = self._worker.from_replicas(self._model_python.save(self._worker.notice))
            stream = self._batches.state_dict(position.epoch, position.step_in_epoch)
            if self._writes:
                self._saver.wait()  # Before the next copy is made, so that memory holds just one.
                tensors = self._tensors(state, buffers, model, position.step)
                python.append(self._optimizer_python.save(self._worker.notice))
                for owner, (_, kept) in enumerate(python):
                    tensors |= {f"python{owner}/{i}": tensor for i, tensor in enumerate(kept)}
                meta = self._identity | {
                    "cores": self._worker.replicas,
                    "position": asdict(position),
                    "stream": stream,
                    "history": history.save(),
                    "seconds": dict(self._worker.clock.seconds),
                    "confusion": self._evaluator.confusion,
                    "details": self._evaluator.details,
                    "python": [values for values, _ in python],
                }
                records = list(history.records)
                self._saver.submit(Checkpoint(position.step, tensors, meta, records), best)
                if not self._in_background:  # The shards are still on the cores.
                    self._saver.wait()
            self._worker.all_gather(None)  # Other hosts' watchdogs must be patient for as long.

    def save_model(self, model: PackedState, step: int) -> None:
        """Write the final weights; every core calls this."""
        setup, classes = self._setup, self._setup.data.classes
        if not self._writes:
            return
        with self._worker.long_phase("saving"):
            weights, name = in_file_order(self._deferred_state_dict(model, step)), WEIGHTS
            if not self._worker.is_master:
                for tensor in weights.values():
                    loaded(tensor)  # It sends this host's shards, as the master comes to them.
                return
            metadata = {STEP: str(step)} | ({"classes": json.dumps(classes)} if classes else {})
            if self._base:
                weights, name = {key: loaded(t) for key, t in weights.items()}, TRAINED
                metadata[BASE] = json.dumps(self._base.reference())
                write_adapter_files(setup.cpu_model, weights, setup.recipe.model, self._folder)
            whole = None if self._base else setup.cpu_model
            write_extras(whole, setup.data.tokenizer, classes, self._folder)
            save_weights(self._folder, name, weights, metadata, self._worker.link.beat)

    def whole_state_dict(self, model: PackedState, step: int) -> Named | None:
        """Without an adapter's base. Only the master gets it, but every core calls this."""
        if not self._writes:
            return None
        weights = {name: loaded(t) for name, t in self._deferred_state_dict(model, step).items()}
        return weights if self._worker.is_master else None

    def _deferred_state_dict(self, model: PackedState, step: int) -> Named:
        """Reading a split tensor joins it on the master, so all hosts must read them in step."""

        def joined(mine: Shards) -> torch.Tensor:
            everyones = self._worker.all_gather.to_master(mine.loaded())
            return join(everyones) if everyones else torch.empty(0)

        named = self._setup.packing.download(model.only(*self._stored, "buffers"), deferred=True)
        _require_finite(named.weights, step)
        values = named.weights | named.frozen | named.buffers
        for name, value in values.items():
            if isinstance(value, Shards):
                values[name] = Deferred(value.shape, value.dtype, partial(joined, value))
        return state_dict_of(self._setup.cpu_model, values)

    def _tensors(
        self, state: PackedState, buffers: list[Named], model: PackedState | None, step: int
    ) -> Named:
        packing, deferred = self._setup.packing, not self._in_background
        live = packing.download(state.only(*self._stored, "optimizer"), deferred)
        _require_finite(live.weights, step)
        shown = live.weights | self._evaluator.merge_buffers(buffers)
        tensors = _prefixed("optimizer/", live.optimizer)
        if model is not None and self._evaluator.averages_weights:
            tensors |= _prefixed("training/", shown)
            named = packing.download(model.changing(), deferred)
            shown = named.weights | named.buffers
        for ordinal, changed in enumerate(buffers):
            tensors |= _prefixed(f"core{ordinal}/", changed)
        stored = state_dict_of(self._setup.cpu_model, shown | live.frozen)
        return tensors | _prefixed("model/", stored)

    def start(self, checkpoint: Checkpoint | None) -> Start:
        """Begin anew, or where the checkpoint left off."""
        fresh = self._setup.initial_state
        log_every = self._setup.recipe.log_every
        if checkpoint is None:
            return Start(fresh, Position(), History(self._worker, log_every))
        assert self._setup.run_schedule
        meta, of_tokens = migrate_tokenising(
            checkpoint.meta, self._identity, self._setup.run_schedule
        )
        notes, edits = require_same_run(meta, self._identity)
        edits += of_tokens
        state = self._state(fresh, checkpoint)
        owner = self._worker.replica if meta["cores"] == self._worker.replicas else 0
        for changes, index in (
            (self._model_python, owner),
            (self._optimizer_python, meta["cores"]),
        ):
            kept = _within(f"python{index}/", checkpoint.tensors)
            changes.load(meta["python"][index], [loaded(kept[str(i)]) for i in range(len(kept))])
        history = History(self._worker, log_every, checkpoint.step)
        history.load(meta["history"], checkpoint.records)
        position = Position(**meta["position"])
        if notes and not self._setup.run_schedule.has_stopped_early(position):
            self._worker.print(" ".join(notes))
        if edits:
            self._go_on_after(edits, position)
        self._batches.load_state_dict(meta.get("stream"))
        self._saved = position.step, position.evaluated_step
        self._evaluator.confusion = meta["confusion"]
        self._evaluator.details = meta.get("details", {})
        self._worker.clock.seconds.update(meta["seconds"])
        return Start(state, position, history)

    def _go_on_after(self, edits: list[str], at: Position) -> None:
        note = listed(f"The code was edited, and the run goes on from step {at.step}:", edits)
        if self._setup.recipe.checkpoint.edited_code == "new":
            assert self._setup.run_schedule
            at.forget_scores()
            if self._setup.run_schedule.is_finished(at):
                raise InputError(
                    "The run has no step left for the edited code to train. Give it more epochs "
                    "or max_steps, or choose another output_dir."
                )
            note += "\nEarlier scores are set aside, so the next evaluation is the best so far."
        self._worker.notice(note)

    def _state(self, fresh: NamedState, checkpoint: Checkpoint) -> NamedState:
        tensors, cores = checkpoint.tensors, checkpoint.meta["cores"]
        model = _within("model/", tensors) | _within("training/", tensors)
        buffers = {name: model.get(name, initial) for name, initial in fresh.buffers.items()}
        by_core = [_within(f"core{ordinal}/", tensors) for ordinal in range(cores)]
        if cores == self._worker.replicas:
            moved = {name for changed in by_core for name in changed if name in buffers}
            buffers |= {n: by_core[self._worker.replica].get(n, fresh.buffers[n]) for n in moved}
        else:
            mean = self._evaluator.merge_buffers(by_core)
            buffers |= {name: mean[name] for changed in by_core for name in changed}
        frozen = fresh.frozen if self._base else model
        saved = TrainState(model, buffers, _within("optimizer/", tensors), frozen)

        expected = self._setup.cpu_model.state_dict(keep_vars=True)
        unknown = (model.keys() - expected.keys() - fresh.buffers.keys()) | (
            saved.optimizer.keys() - fresh.optimizer.keys()
        )
        misfits = [
            name
            for wanted, found in zip(fresh, saved, strict=True)
            for name, tensor in wanted.items()
            if name not in found or found[name].shape != tensor.shape
        ]
        if unknown or misfits:
            raise InputError(
                "output_dir holds a run of another model or optimizer: "
                f"{', '.join([*misfits, *sorted(unknown)][:5])} differ. Choose another output_dir."
            )
        pairs = zip(fresh, saved, strict=True)
        return TrainState(*({name: found[name] for name in wanted} for wanted, found in pairs))


def _saves_in_background(setup: Setup, groups: tuple[str, ...]) -> bool:
    """A background save holds a copy of the state; any other reads one shard at a time."""
    wish, mesh = setup.recipe.checkpoint.background, setup.placement.mesh
    if wish != "auto" or mesh is None:
        return bool(wish)
    size = sum(
        tensor.nbytes for tensor in flatten(setup.initial_state.only(*groups, "optimizer"))[1]
    )
    return size / len(mesh.hosts) <= _SHARE_FOR_A_COPY * psutil.virtual_memory().total


def _require_finite(weights: Named, step: int) -> None:
    """The last loss was computed before its update, so it can be finite when these are not."""
    for name, weight in weights.items():
        parts = weight.held.values() if isinstance(weight, Shards) else [weight]
        if any(not torch.isfinite(loaded(part)).all() for part in parts):
            raise Diverged(f"{name} became NaN or infinite by step {step}")


def _prefixed(prefix: str, named: Named) -> Named:
    return {prefix + name: tensor for name, tensor in named.items()}


def _within(prefix: str, tensors: Named) -> Named:
    return {n.removeprefix(prefix): t for n, t in tensors.items() if n.startswith(prefix)}
