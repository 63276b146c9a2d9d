"""What goes into a checkpoint, and getting it back. docs/checkpoints.md gives the format."""

import json
import time
from dataclasses import asdict, dataclass
from typing import Any

import torch

from xlatrain.compiled.safety.saving import Changes
from xlatrain.compiled.state import NamedState, PackedState, TrainState
from xlatrain.errors import InputError
from xlatrain.models.files import write_extras
from xlatrain.runs.checkpoints import Checkpoint, CheckpointStore
from xlatrain.runs.folder import WEIGHTS
from xlatrain.runs.resuming import compare, require_same_classes
from xlatrain.runs.saver import BackgroundSaver
from xlatrain.runs.stored import Team
from xlatrain.runs.weights import save_weights
from xlatrain.sharding.pieces import Pieces, join
from xlatrain.training.evaluation import Evaluator
from xlatrain.training.history import Diverged, History
from xlatrain.training.model import state_dict_of
from xlatrain.training.progress import Position
from xlatrain.training.setup import Setup
from xlatrain.trees import Named
from xlatrain.worker.identity import Worker
from xlatrain.worker.job import Job

_PATHS = ("output_dir", "import_paths")


@dataclass
class Start:
    """Where a run begins."""

    state: NamedState
    position: Position
    history: History


def find_checkpoint(worker: Worker, job: Job) -> Checkpoint | None:
    """Load the newest whole checkpoint that the master sees. Other hosts may list others."""
    assert job.folder is not None
    store = CheckpointStore(job.folder, job.recipe.checkpoint.keep)
    with worker.long_phase("loading"):
        found = worker.once(lambda: store.latest(worker.notice))
        mine = found.step if found else None
        if (step := worker.exchange(mine)[0]) == mine:
            return found
        return None if step is None else store.require(step)


class Checkpoints:
    """Saves a run, and resumes it."""

    def __init__(self, setup: Setup, evaluator: Evaluator) -> None:
        job, update, timetable = setup.job, setup.update, setup.timetable
        assert job.folder and update and timetable
        self._worker, self._setup, self._evaluator = setup.worker, setup, evaluator
        self._minutes = job.recipe.checkpoint.every_minutes
        self._identity: dict[str, Any] = {
            "recipe": {k: v for k, v in job.plain_recipe.items() if k not in _PATHS},
            "total_steps": timetable.total_steps or 0,
            "train_examples": timetable.examples,
            "classes": setup.data.classes,
        }
        self._model_python = Changes(setup.forward.python_state, setup.backend)
        self._optimizer_python = Changes(update.python_state, setup.backend)
        # A recipe knows a Python object only by its name.
        own = {"model": job.recipe.model, **{o.key: o.section for o in update.optimizers}}
        roots = (
            *(key for key, s in own.items() if not isinstance(s.name, str)),
            "objective",
            "step",
        )
        settings = self._model_python.settings() | self._optimizer_python.settings()
        self._identity["settings"] = {p: v for p, v in settings.items() if p.startswith(roots)}
        self._folder, worker = job.folder, self._worker
        # Under SPMD each host saves the pieces that its cores hold, in step with the others.
        self._writes = worker.replica == 0
        team = Team(worker.exchange.branch(), worker.ordinal) if setup.placement.mesh else Team()
        store = CheckpointStore(job.folder, job.recipe.checkpoint.keep, team)
        self._saver = BackgroundSaver(store, self._worker.link.beat)
        self._saved_at = time.monotonic()
        self._saved: tuple[int, int] | None = None

    def is_overdue(self) -> bool:
        self._saver.check()
        return self._minutes is not None and time.monotonic() - self._saved_at > 60 * self._minutes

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
        self._saved_at = time.monotonic()
        if self._saved == (position.step, position.evaluated_step):
            return
        self._saved = position.step, position.evaluated_step
        with self._worker.long_phase("saving"):
            buffers = self._evaluator.changed_buffers(state)
            python = self._worker.from_replicas(self._model_python.save(self._worker.notice))
            if self._writes:
                self._saver.wait()  # Before the next copy is made, so that memory holds just one.
                tensors = self._tensors(state, buffers, model, position.step)
                self._tell_of_python_state(python[0][0])
                python.append(self._optimizer_python.save(self._worker.notice))
                for owner, (_, kept) in enumerate(python):
                    tensors |= {f"python{owner}/{i}": tensor for i, tensor in enumerate(kept)}
                meta = self._identity | {
                    "cores": self._worker.replicas,
                    "position": asdict(position),
                    "history": history.save(),
                    "seconds": dict(self._worker.clock.seconds),
                    "confusion": self._evaluator.confusion,
                    "python": [values for values, _ in python],
                }
                self._saver.submit(Checkpoint(position.step, tensors, meta), best)
            self._worker.exchange(None)  # Other hosts' watchdogs must be patient for as long.

    def save_model(self, model: PackedState, step: int) -> None:
        """Write the final weights; every core calls this. The master joins a split tensor."""
        worker, setup = self._worker, self._setup
        if not self._writes:
            return
        with worker.long_phase("saving"):
            named = setup.packing.download(model)
            _require_finite(named.weights, step)
            values = named.weights | named.buffers
            for name, value in values.items():
                if isinstance(value, Pieces) and (pieces := worker.exchange.to_master(value)):
                    values[name] = join(pieces)
            if worker.is_master:
                classes = setup.data.classes
                metadata = {"classes": json.dumps(classes)} if classes else {}
                write_extras(setup.cpu_model, setup.data.tokenizer, classes, self._folder)
                save_weights(
                    self._folder, WEIGHTS, state_dict_of(setup.cpu_model, values), metadata
                )

    def _tell_of_python_state(self, saved: list[Any]) -> None:
        paths = [item["path"] for item in saved if item["path"].startswith("model.")]
        if paths:
            self._worker.notice(
                f"Training changes {', '.join(paths[:3])}. Checkpoints keep that, but the final "
                "model, `eval` and `predict` start from the first value. Make it a buffer."
            )

    def _tensors(
        self, state: PackedState, buffers: list[Named], model: PackedState | None, step: int
    ) -> Named:
        packing = self._setup.packing
        live = packing.download(state.only("weights", "optimizer"))
        _require_finite(live.weights, step)
        shown = live.weights | self._evaluator.merge_buffers(buffers)
        tensors = _prefixed("optimizer/", live.optimizer)
        if model is not None and self._evaluator.averages_weights:
            tensors |= _prefixed("training/", shown)
            named = packing.download(model)
            shown = named.weights | named.buffers
        for ordinal, changed in enumerate(buffers):
            tensors |= _prefixed(f"core{ordinal}/", changed)
        return tensors | _prefixed("model/", state_dict_of(self._setup.cpu_model, shown))

    def start(self, checkpoint: Checkpoint | None) -> Start:
        """Begin anew, or where the checkpoint left off."""
        fresh = self._setup.initial_state
        log_every = self._setup.recipe.log_every
        if checkpoint is None:
            return Start(fresh, Position(), History(self._worker, log_every))
        meta = checkpoint.meta
        self._check_same_run(meta)
        state = self._state(fresh, checkpoint)
        owner = self._worker.replica if meta["cores"] == self._worker.replicas else 0
        for changes, index in (
            (self._model_python, owner),
            (self._optimizer_python, meta["cores"]),
        ):
            kept = _within(f"python{index}/", checkpoint.tensors)
            changes.load(meta["python"][index], [kept[str(i)] for i in range(len(kept))])
        history = History(self._worker, log_every, checkpoint.step)
        history.load(meta["history"])
        position = Position(**meta["position"])
        self._saved = position.step, position.evaluated_step
        self._evaluator.confusion = meta["confusion"]
        self._worker.clock.seconds.update(meta["seconds"])
        return Start(state, position, history)

    def _check_same_run(self, meta: dict[str, Any]) -> None:
        now = self._identity
        for note in compare(meta["recipe"], now["recipe"], meta["total_steps"], now["total_steps"]):
            self._worker.print(note)
        changed = [
            f"{path}: {old} -> {now['settings'][path]}"
            for path, old in meta["settings"].items()
            if repr(now["settings"].get(path, old)) != repr(old)
        ]
        if changed:
            raise InputError(
                f"output_dir holds a run with other settings: {'; '.join(changed[:5])}. Change "
                "them back, or choose another output_dir."
            )
        require_same_classes(meta.get("classes"), now["classes"])
        if meta["train_examples"] != now["train_examples"]:
            raise InputError(
                f"output_dir holds a run on {meta['train_examples']} training examples, but the "
                f"data now has {now['train_examples']}. Choose another output_dir, and set "
                "init_from to start from its weights."
            )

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
        saved = TrainState(model, buffers, _within("optimizer/", tensors))

        expected = state_dict_of(self._setup.cpu_model, fresh.weights | fresh.buffers)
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


def _require_finite(weights: Named, step: int) -> None:
    """The last step's loss was computed before its update, so it cannot vouch for these."""
    for name, weight in weights.items():
        parts = weight.held.values() if isinstance(weight, Pieces) else [weight]
        if any(not torch.isfinite(part).all() for part in parts):
            raise Diverged(f"{name} became NaN or infinite by step {step}")


def _prefixed(prefix: str, named: Named) -> Named:
    return {prefix + name: tensor for name, tensor in named.items()}


def _within(prefix: str, tensors: Named) -> Named:
    return {n.removeprefix(prefix): t for n, t in tensors.items() if n.startswith(prefix)}
