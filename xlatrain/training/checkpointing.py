"""What goes into a checkpoint, and getting it back. docs/checkpoints.md gives the format."""

import json
import time
from dataclasses import asdict, dataclass
from typing import Any

import torch

from xlatrain.compiled.safety.saving import Changes
from xlatrain.errors import InputError
from xlatrain.models.exporting import write_extras
from xlatrain.runs.checkpoints import Checkpoint, CheckpointStore
from xlatrain.runs.folder import WEIGHTS
from xlatrain.runs.resuming import compare, require_same_classes
from xlatrain.runs.saver import BackgroundSaver
from xlatrain.runs.stored import Team
from xlatrain.runs.weights import save_weights
from xlatrain.sharding.pieces import Pieces, join
from xlatrain.training.evaluation import Evaluator
from xlatrain.training.history import Diverged, History
from xlatrain.training.layout import Groups, State
from xlatrain.training.model import state_dict_of
from xlatrain.training.progress import Position
from xlatrain.training.replica import Replica
from xlatrain.training.update import Update
from xlatrain.trees import Named
from xlatrain.worker.identity import Worker, once_per_process
from xlatrain.worker.job import Job

_PATHS = ("output_dir", "import_paths")


@dataclass
class Start:
    groups: Groups
    position: Position
    history: History


def find_checkpoint(worker: Worker, job: Job) -> Checkpoint | None:
    """The newest whole one that the master sees. Another host's listing may be behind or ahead."""
    assert job.folder is not None
    store = CheckpointStore(job.folder, job.recipe.checkpoint.keep)
    with worker.long_phase("loading"):
        found = once_per_process("checkpoint", lambda: [store.latest(worker.notice)])[0]
        mine = found.step if found else None
        if (step := worker.exchange(mine)[0]) == mine:
            return found
        return None if step is None else store.require(step)


class Checkpoints:
    def __init__(
        self,
        job: Job,
        replica: Replica,
        update: Update,
        evaluator: Evaluator,
        total_steps: int | None,
    ) -> None:
        assert job.folder is not None
        self._worker, self._replica, self._evaluator = replica.worker, replica, evaluator
        self._minutes = job.recipe.checkpoint.every_minutes
        self._identity: dict[str, Any] = {
            "recipe": {k: v for k, v in job.plain_recipe.items() if k not in _PATHS},
            "total_steps": total_steps or 0,
            "train_examples": replica.examples,
            "classes": replica.data.classes,
        }
        self._model_python = Changes(replica.forward.python_state)
        self._optimizer_python = Changes(update.python_state)
        # A recipe knows a Python object only by its name.
        own = {"model": job.recipe.model, "optimizer": job.recipe.optimizer}
        roots = (*(key for key, s in own.items() if not isinstance(s.name, str)), "objective")
        settings = self._model_python.settings() | self._optimizer_python.settings()
        self._identity["settings"] = {p: v for p, v in settings.items() if p.startswith(roots)}
        self._folder, worker = job.folder, self._worker
        # Under SPMD each host saves the pieces that its cores hold, in step with the others.
        self._writes = worker.replica == 0
        team = Team(worker.exchange.branch(), worker.ordinal) if worker.hardware.is_spmd else Team()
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
        self, state: State, position: Position, history: History, model: State | None, best: bool
    ) -> None:
        """Every core calls this. `model` is what was just evaluated, if anything was."""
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

    def save_model(self, model: State, step: int) -> None:
        """Every core calls this. A split tensor is put together in the master's memory."""
        worker, replica = self._worker, self._replica
        if not self._writes:
            return
        with worker.long_phase("saving"):
            groups = replica.layout.download(model)
            _require_finite(groups["weights"], step)
            values = groups["weights"] | groups["buffers"]
            for name, value in values.items():
                if isinstance(value, Pieces) and (pieces := worker.exchange.to_master(value)):
                    values[name] = join(pieces)
            if worker.is_master:
                classes = replica.data.classes
                metadata = {"classes": json.dumps(classes)} if classes else {}
                write_extras(replica.host, replica.data.tokenizer, classes, self._folder)
                save_weights(self._folder, WEIGHTS, state_dict_of(replica.host, values), metadata)

    def _tell_of_python_state(self, saved: list[Any]) -> None:
        paths = [item["path"] for item in saved if item["path"].startswith("model.")]
        if paths:
            self._worker.notice(
                f"Training changes {', '.join(paths[:3])}. Checkpoints keep that, but the final "
                "model, `eval` and `predict` start from the first value. Make it a buffer."
            )

    def _tensors(self, state: State, buffers: list[Named], model: State | None, step: int) -> Named:
        layout = self._replica.layout
        live = layout.download({"weights": state["weights"], "slots": state["slots"]})
        _require_finite(live["weights"], step)
        shown = live["weights"] | self._evaluator.mean_buffers(buffers)
        tensors = _prefixed("optimizer/", live["slots"])
        if model is not None and self._evaluator.averages_weights:
            tensors |= _prefixed("training/", shown)
            groups = layout.download(model)
            shown = groups["weights"] | groups["buffers"]
        for ordinal, changed in enumerate(buffers):
            tensors |= _prefixed(f"core{ordinal}/", changed)
        return tensors | _prefixed("model/", state_dict_of(self._replica.host, shown))

    def start(self, fresh: Groups, checkpoint: Checkpoint | None) -> Start:
        """Where the run begins: at `fresh`, or where the checkpoint left off."""
        log_every = self._replica.recipe.log_every
        if checkpoint is None:
            return Start(fresh, Position(), History(log_every))
        meta = checkpoint.meta
        self._check_same_run(meta)
        groups = self._groups(fresh, checkpoint)
        owner = self._worker.replica if meta["cores"] == self._worker.replicas else 0
        for changes, index in (
            (self._model_python, owner),
            (self._optimizer_python, meta["cores"]),
        ):
            kept = _within(f"python{index}/", checkpoint.tensors)
            changes.load(meta["python"][index], [kept[str(i)] for i in range(len(kept))])
        history = History(log_every, checkpoint.step)
        history.load(meta["history"])
        position = Position(**meta["position"])
        self._saved = position.step, position.evaluated_step
        self._evaluator.confusion = meta["confusion"]
        self._worker.clock.seconds.update(meta["seconds"])
        return Start(groups, position, history)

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

    def _groups(self, fresh: Groups, checkpoint: Checkpoint) -> Groups:
        tensors, cores = checkpoint.tensors, checkpoint.meta["cores"]
        model = _within("model/", tensors) | _within("training/", tensors)
        buffers = {name: model.get(name, initial) for name, initial in fresh["buffers"].items()}
        by_core = [_within(f"core{ordinal}/", tensors) for ordinal in range(cores)]
        if cores == self._worker.replicas:
            moved = {name for changed in by_core for name in changed if name in buffers}
            buffers |= {n: by_core[self._worker.replica].get(n, fresh["buffers"][n]) for n in moved}
        else:
            mean = self._evaluator.mean_buffers(by_core)
            buffers |= {name: mean[name] for changed in by_core for name in changed}
        saved = {"weights": model, "buffers": buffers, "slots": _within("optimizer/", tensors)}

        expected = state_dict_of(self._replica.host, fresh["weights"] | fresh["buffers"])
        unknown = (model.keys() - expected.keys() - fresh["buffers"].keys()) | (
            saved["slots"].keys() - fresh["slots"].keys()
        )
        misfits = [
            name
            for group, named in fresh.items()
            for name, tensor in named.items()
            if name not in saved[group] or saved[group][name].shape != tensor.shape
        ]
        if unknown or misfits:
            raise InputError(
                "output_dir holds a run of another model or optimizer: "
                f"{', '.join([*misfits, *sorted(unknown)][:5])} differ. Choose another output_dir."
            )
        return {
            group: {name: saved[group][name] for name in named} for group, named in fresh.items()
        }


def _require_finite(weights: Named, step: int) -> None:
    """The last step's loss was computed before its update, so it cannot vouch for these."""
    for name, weight in weights.items():
        parts = weight.held.values() if isinstance(weight, Pieces) else [weight]
        if any(part.is_floating_point() and not torch.isfinite(part).all() for part in parts):
            raise Diverged(f"{name} became NaN or infinite by step {step}")


def _prefixed(prefix: str, named: Named) -> Named:
    return {prefix + name: tensor for name, tensor in named.items()}


def _within(prefix: str, tensors: Named) -> Named:
    return {n.removeprefix(prefix): t for n, t in tensors.items() if n.startswith(prefix)}
