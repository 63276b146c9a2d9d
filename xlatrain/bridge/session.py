"""One trainer's use of the cores, for as long as a call of `train` or `evaluate` lasts."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from xlatrain import pickling
from xlatrain.bridge.cores import Cores
from xlatrain.bridge.mirror import Mirror, OptimizerMirror
from xlatrain.bridge.objective import LOGGED, TERM, Models, TrainerObjective
from xlatrain.bridge.optimizer import OptimizerFactory, settings_of, unwrapped
from xlatrain.bridge.reach import Reach, attribute_in
from xlatrain.bridge.seeds import script_seed
from xlatrain.bridge.trainers import support_for
from xlatrain.compiled.ops.devices import refuse_moved
from xlatrain.compiled.transforms.optimizer_settings import Setting
from xlatrain.data.loading.padding import Padding
from xlatrain.data.loading.ragged import Sample
from xlatrain.errors import InputError
from xlatrain.hf.trl_logs import record_entries
from xlatrain.launching.hardware import choose_hardware
from xlatrain.models.building import refuse_gradient_hooks
from xlatrain.recipe.loading import from_plain
from xlatrain.recipe.schema import Recipe
from xlatrain.seeding import Purpose
from xlatrain.tpu.chips import find_chips
from xlatrain.trees import tensors_in
from xlatrain.worker import requests
from xlatrain.worker.events import Record

# Inside `output_dir`. transformers pushes nothing to the hub that starts with an underscore.
RUN_FOLDER = "_xlatrain"
# The script prepares the next steps while the cores take this one.
_STEPS_AHEAD = 2
_STALE = (
    "Note: The cores ended early, so trainer.model lacks their latest weights. To go on from a "
    "checkpoint, call train(resume_from_checkpoint=True)."
)


class TrainingData(NamedTuple):
    """What a session needs while its trainer trains."""

    # Their number in an epoch, if that is known.
    examples: int | None
    sample: Callable[[], Sample]
    on_record: Callable[[Record], None]


class Session:
    """Starts the cores when they are first needed, and keeps them in step with the script.

    If the script changes something that their programs hold as a constant, they start again.
    """

    def __init__(self, trainer: Any, keys: dict[str, Any]) -> None:
        self.trainer, self.support = trainer, support_for(trainer)
        self.support.check(trainer, for_training=False)
        self._keys = ({"device": "cpu"} if trainer.args.use_cpu else {}) | keys
        recipe = from_plain({"model": "mlp", "data": "digits"}, **self._keys)
        self.hardware = choose_hardware(recipe, find_chips())
        if self.hardware.hosts > 1:
            raise InputError("patch_transformers runs on one host. On a pod, use xlatrain.Trainer.")
        # The trainer's attributes that the bridge has replaced.
        self.hidden: set[str] = set()
        self.training: TrainingData | None = None
        # What `compute_loss` gave to `self.log` since the last line of the log.
        self.logged: dict[str, list[float]] = defaultdict(list)
        # For each step or evaluated batch since the last flush: the totals of TRL's metrics.
        self._totals: list[tuple[str, dict[str, float]]] = []
        # How to pad each evaluated data set's batches.
        self.paddings: dict[Any, Padding | None] = {}
        self._cores: Cores | None = None
        # While the cores train.
        self.optimizer_mirror: OptimizerMirror | None = None
        self._unanswered = 0
        # Whether steps may be changing the trainer's attributes, which the script must then see.
        self._steps_change_trainer = True
        # The settings that have been seen to change, which each step then takes as inputs.
        self._moving: set[Setting] = set()

    def train(self, batches: list[list[requests.Collated]], epoch: int) -> None:
        """Launch a step, with a list of batches for each replica."""
        cores, settings = self._ready(), settings_of(self._optimizer)
        values = [settings[setting] for setting in self._inputs]
        seed = script_seed(Purpose.STEP)
        cores.send([requests.Train(own, values, epoch, seed) for own in batches])
        assert self.optimizer_mirror
        self._mirror.is_behind = self.optimizer_mirror.is_behind = True
        self._unanswered += 1
        self._receive_steps(_STEPS_AHEAD)
        if self._steps_change_trainer:
            self._steps_change_trainer = False
            self.flush()

    def position(self) -> dict[str, float]:
        """Inputs of each batch, which a core's trainer finds in its `state`."""
        state = self.trainer.state
        return {"step": state.global_step, "epoch": float(state.epoch or 0)}

    def flush(self) -> None:
        """Wait for the steps so far, and pass their records on."""
        if self._cores:
            self._pass_on(self._ask_master(requests.Flush()))
            changes, entries = self._ask_master(requests.Inspect())
            for mode, totals in self._totals:
                record_entries(self.trainer, entries.get(mode, []), totals)
            self._totals.clear()
            vars(self.trainer).update(changes)
            if changes:
                self._reach.accept(changes)
                self._steps_change_trainer = True

    def ask_some(self, each: Sequence[Any]) -> list[Any]:
        """Send the first few replicas a request each, and give their replies."""
        self._ready()
        idle = [requests.Idle()] * (self.hardware.replicas - len(each))
        return self._ask([*each, *idle])[: len(each)]

    def record(self, mode: str, metrics: dict[str, float], batches: int = 1) -> None:
        """Keep what `compute_loss` had for the log. `metrics` are means over so many batches."""
        terms = {name: value for name, value in metrics.items() if name.startswith(TERM)}
        if terms:
            self._totals.append(
                (mode, {k.removeprefix(TERM): v * batches for k, v in terms.items()})
            )
        for name, value in metrics.items():
            if mode == "train" and name.startswith(LOGGED):
                self.logged[name.removeprefix(LOGGED)].append(value)

    def close(self) -> None:
        """Bring all that was trained back to the script, and end the cores' processes."""
        if (cores := self._cores) is None:
            return
        mirrors = [mirror for mirror in (self._mirror, self.optimizer_mirror) if mirror]
        try:
            if cores.is_running:
                self.flush()
                for mirror in mirrors:
                    mirror.catch_up()
        finally:
            for mirror in mirrors:
                mirror.release()
            if self._mirror.is_behind:
                print(_STALE)
            self._cores = self.optimizer_mirror = None
            self._unanswered = 0
            cores.close()

    @property
    def _optimizer(self) -> Any:
        return unwrapped(self.trainer.optimizer)

    def _ready(self) -> Cores:
        if self._cores and (changed := self._changed_constants()) and not self._assign(changed):
            first = changed[0]
            what = f"the optimizer's {first.key}" if isinstance(first, Setting) else first
            print(f"Note: The script has changed {what}, so the step is compiled again.")
            self.close()
        cores = self._cores or self._start()
        if self.optimizer_mirror:
            self.optimizer_mirror.watch()
        if tensors := self._mirror.watch():
            self._ask([requests.Upload(tensors)] * self.hardware.replicas)
        return cores

    def _start(self) -> Cores:
        refuse_moved({"model": self.trainer.model})
        refuse_gradient_hooks(self.trainer.model)
        self._models = models = Models(self.trainer)
        objective = TrainerObjective(
            self.trainer, models, self.support, self.hidden, self.hardware.replicas
        )
        ignored = {*objective.left, "current_gradient_accumulation_steps"}
        self._reach = Reach(self.trainer, models, ignored)
        models.bring(self._reach.imported())
        beginning = self._beginning(self.training.examples) if self.training else None
        self._cores = Cores(self._recipe(objective), self.hardware.replicas, beginning)
        tensors = dict(models.named_parameters()) | dict(models.named_buffers())
        self._mirror = Mirror(tensors, lambda: self._ask_master(requests.Download()))
        self._constants = self._read_constants()
        if self.training:
            self.optimizer_mirror = OptimizerMirror(self._optimizer, self._download_optimizer)
            self._ask_master(requests.FindPadding(self.training.sample(), None))
        return self._cores

    def _download_optimizer(self) -> dict[Any, Any]:
        state = self._ask_master(requests.Download(of_optimizer=True))
        return {weight: state[name] for name, weight in self._optimized.items() if state[name]}

    def _beginning(self, examples: int | None) -> requests.Beginning:
        optimizer, self._optimized = self._optimizer, self._models.trained()
        settings = settings_of(optimizer)
        self._inputs = tuple(s for s in settings if s.key == "lr" or s in self._moving)
        state = {n: optimizer.state[w] for n, w in self._optimized.items() if w in optimizer.state}
        return requests.Beginning(self.trainer.state.global_step, state, self._inputs, examples)

    def _recipe(self, objective: TrainerObjective) -> Recipe:
        args, is_training = self.trainer.args, self.training is not None
        accumulate = args.gradient_accumulation_steps
        step_size = args.per_device_train_batch_size * self.hardware.cores * accumulate
        in_bf16 = args.mixed_precision == "bf16" or (args.bf16_full_eval and not is_training)
        keys: dict[str, Any] = {
            "model": self._models.for_a_core,
            "objective": objective,
            # The script sends the batches, so these blanks are never read.
            "data": {
                "name": torch.zeros(step_size),
                "val_fraction": 0,
                "on_device": False,
            },
            "batch_size": args.per_device_train_batch_size,
            "accumulate": accumulate,
            "precision": "bf16" if in_bf16 else "fp32",
            "seed": args.seed,
            "whole_batch_loss": False,
            "steps_per_execution": 1,
        }
        if is_training:
            keys |= {
                "optimizer": {
                    "name": OptimizerFactory(self._optimizer, self._optimized.values()),
                    "clip_norm": args.max_grad_norm if args.max_grad_norm > 0 else None,
                },
                "max_steps": max(self.trainer.state.max_steps, self.trainer.state.global_step + 1),
                "log_every": 1,
                "log_grad_norm": True,
                "output_dir": str(Path(args.output_dir, RUN_FOLDER).absolute()),
            }
        return from_plain(keys, **self._keys)

    def _read_constants(self) -> dict[Any, Any]:
        """What a callback might change and a compiled step would not follow, beside `Reach`."""
        trained = [id(weight) for weight in self._models.parameters() if weight.requires_grad]
        found: dict[Any, Any] = {"which parameters are trained": trained}
        if self.training:
            found["the optimizer"] = self._optimizer
            settings = settings_of(self._optimizer)
            found |= {s: value for s, value in settings.items() if s not in self._inputs}
        return found

    def _changed_constants(self) -> list[Any]:
        before, now = self._constants, self._read_constants()
        changed = [name for name, value in before.items() if now.get(name) != value]
        added = [name for name in now if isinstance(name, Setting) and name not in before]
        self._moving |= {name for name in changed if isinstance(name, Setting)}
        if self.optimizer_mirror and self.optimizer_mirror.has_changed():
            changed.append("the optimizer's state")
        return changed + added + self._reach.changed()

    def _assign(self, changed: list[Any]) -> bool:
        """Try to set the trainer's attributes on the running cores, as when a log clears a list."""
        own = vars(self.trainer)
        values: dict[Any, Any] = {name: own.get(name) for name in map(attribute_in, changed)}
        plain = int | float | str | list | dict
        if not all(isinstance(value, plain) for value in values.values()) or tensors_in(values):
            return False
        if not all(self._ask([requests.Assign(pickling.dumps(values))] * self.hardware.replicas)):
            return False
        self._reach.accept(values)
        return True

    def _ask(self, each: Sequence[Any]) -> list[Any]:
        assert self._cores
        self._receive_steps(0)
        self._cores.send(each)
        return self._cores.receive()

    def _ask_master(self, request: Any) -> Any:
        return self._ask([request] * self.hardware.replicas)[0]

    def _receive_steps(self, most_left: int) -> None:
        assert self._cores
        while self._unanswered > most_left:
            self._unanswered -= 1
            self._pass_on(self._cores.receive()[0])

    def _pass_on(self, records: list[Record] | None) -> None:
        for record in records or ():
            assert self.training
            self.training.on_record(record)
