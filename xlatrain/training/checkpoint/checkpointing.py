"""What goes into a checkpoint, and getting it back. docs/checkpoints.md gives the format."""

from dataclasses import asdict, dataclass, field
from typing import Any

import psutil

from xlatrain.compiled.capture.python_state import PythonState
from xlatrain.compiled.capture.saving import Changes
from xlatrain.compiled.state import NamedState, PackedState, Packing, TrainState
from xlatrain.data.loading.base import BatchSource
from xlatrain.errors import InputError
from xlatrain.runs.checkpoints import BackgroundSaver, Checkpoint, CheckpointStore
from xlatrain.runs.fingerprints import listed
from xlatrain.runs.stored import Team
from xlatrain.sharding.deferred import loaded
from xlatrain.sharding.mesh import Mesh
from xlatrain.training.build import Inputs
from xlatrain.training.checkpoint.final_model import require_finite, stored_groups
from xlatrain.training.checkpoint.same_run import migrate_tokenising, require_same_run, run_identity
from xlatrain.training.evaluation.merging import Merger
from xlatrain.training.history import History
from xlatrain.training.progress import Position
from xlatrain.training.state import state_dict_of
from xlatrain.training.step.update import Update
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
    # Of the last evaluation: its confusion matrix, and the rest of what the report shows.
    confusion: list[list[int]] | None = None
    details: dict[str, Any] = field(default_factory=dict)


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
        worker: Worker,
        job: Job,
        inputs: Inputs,
        model_python: PythonState,
        update: Update,
        packing: Packing,
        merger: Merger,
        batches: BatchSource,
        validation_decides: bool,
    ) -> None:
        assert job.folder
        self._worker, self._recipe, self._schedule = worker, job.recipe, update.schedule
        self._packing, self._merger, self._batches = packing, merger, batches
        self._cpu_model, self._fresh = inputs.cpu_model, inputs.initial_state(update)
        self._model_python = Changes(model_python, worker.backend)
        self._optimizer_python = Changes(update.python_state, worker.backend)
        settings = self._model_python.settings() | self._optimizer_python.settings()
        self._identity = run_identity(worker, job, inputs, update, settings)
        self._identity["validation_decides"] = validation_decides
        self._stored, mesh = stored_groups(inputs), packing.placement.state_mesh
        # Each process saves the shards that its cores hold, in step with the others.
        self._writes = worker.downloads_state
        team = Team(worker.all_gather.branch(), worker.ordinal) if mesh else Team()
        store = CheckpointStore(job.folder, job.recipe.checkpoint.keep, team)
        self._saver = BackgroundSaver(store, self._worker.link.beat)
        saved = self._fresh.only(*self._stored, "optimizer")
        wish, hosts = job.recipe.checkpoint.background, worker.hardware.hosts
        self._in_background = _saves_in_background(wish, mesh, saved, hosts)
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
        confusion: list[list[int]] | None,
        details: dict[str, Any],
    ) -> None:
        """Write a checkpoint; every core calls this. `model` is what was just evaluated."""
        if self._saved == (position.step, position.evaluated_step):
            return
        self._saved = position.step, position.evaluated_step
        with self._worker.long_phase("saving"):
            buffers = self._merger.changed_buffers(state)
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
                    "confusion": confusion,
                    "details": details,
                    "python": [values for values, _ in python],
                }
                records = list(history.records)
                self._saver.submit(Checkpoint(position.step, tensors, meta, records), best)
                if not self._in_background:  # The shards are still on the cores.
                    self._saver.wait()
            self._worker.all_gather(None)  # Other hosts' watchdogs must be patient for as long.

    def _tensors(
        self, state: PackedState, buffers: list[Named], model: PackedState | None, step: int
    ) -> Named:
        packing, deferred = self._packing, not self._in_background
        live = packing.download(state.only(*self._stored, "optimizer"), deferred)
        require_finite(self._worker, live.weights, step)
        shown = live.weights | self._merger.merge_buffers(buffers)
        tensors = _prefixed("optimizer/", live.optimizer)
        if model is not None and self._merger.averages_weights:
            tensors |= _prefixed("training/", shown)
            named = packing.download(model.changing(), deferred)
            shown = named.weights | named.buffers
        for ordinal, changed in enumerate(buffers):
            tensors |= _prefixed(f"core{ordinal}/", changed)
        stored = state_dict_of(self._cpu_model, shown | live.frozen)
        return tensors | _prefixed("model/", stored)

    def start(self, checkpoint: Checkpoint | None) -> Start:
        """Begin anew, or where the checkpoint left off."""
        fresh, log_every = self._fresh, self._recipe.log_every
        if checkpoint is None:
            return Start(fresh, Position(), History(self._worker, log_every))
        meta, of_tokens = migrate_tokenising(checkpoint.meta, self._identity, self._schedule)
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
        if notes and not self._schedule.has_stopped_early(position):
            self._worker.print(" ".join(notes))
        if edits:
            self._go_on_after(edits, position)
        self._batches.load_state_dict(meta.get("stream"))
        self._saved = position.step, position.evaluated_step
        self._worker.clock.seconds.update(meta["seconds"])
        return Start(state, position, history, meta["confusion"], meta.get("details", {}))

    def _go_on_after(self, edits: list[str], at: Position) -> None:
        note = listed(f"The code was edited, and the run goes on from step {at.step}:", edits)
        if self._recipe.checkpoint.edited_code == "new":
            at.forget_scores()
            if self._schedule.is_finished(at):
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
            mean = self._merger.merge_buffers(by_core)
            buffers |= {name: mean[name] for changed in by_core for name in changed}
        frozen = model if "frozen" in self._stored else fresh.frozen
        saved = TrainState(model, buffers, _within("optimizer/", tensors), frozen)

        expected = self._cpu_model.state_dict(keep_vars=True)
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


def _saves_in_background(
    wish: bool | str, mesh: Mesh | None, state: NamedState, hosts: int
) -> bool:
    """A background save holds a copy of the state; any other reads one shard at a time."""
    if wish != "auto" or mesh is None:
        return bool(wish)
    size = sum(tensor.nbytes for tensor in flatten(state)[1])
    return size / hosts <= _SHARE_FOR_A_COPY * psutil.virtual_memory().total


def _prefixed(prefix: str, named: Named) -> Named:
    return {prefix + name: tensor for name, tensor in named.items()}


def _within(prefix: str, tensors: Named) -> Named:
    return {n.removeprefix(prefix): t for n, t in tensors.items() if n.startswith(prefix)}
