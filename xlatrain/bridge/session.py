"""One trainer's use of the cores, for as long as a call of `train` or `evaluate` lasts."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from xlatrain.bridge.attributes import names_in_step
from xlatrain.bridge.cores import Cores
from xlatrain.bridge.mirror import Mirror
from xlatrain.bridge.objective import LOGGED, TERM, Models, TrainerObjective
from xlatrain.bridge.optimizer import OptimizerFactory, settings_of, unwrapped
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
from xlatrain.tpu.chips import find_chips
from xlatrain.worker import requests
from xlatrain.worker.events import Record

# Inside `output_dir`. transformers pushes nothing to the hub that starts with an underscore.
RUN_FOLDER = "_xlatrain"
# The script prepares the next steps while the cores take this one.
_STEPS_AHEAD = 2
_PLAIN = bool | int | float | str | None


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
        self._unanswered = 0
        # The settings that have been seen to change, which each step then takes as inputs.
        self._moving: set[Setting] = set()

    def train(self, batches: list[list[requests.Collated]], epoch: int) -> None:
        """Launch a step, with a list of batches for each replica."""
        cores, settings = self._ready(), settings_of(self._optimizer)
        values = [settings[setting] for setting in self._inputs]
        cores.send([requests.Train(own, values, epoch) for own in batches])
        self._mirror.is_behind = self._optimizer_is_behind = True
        self._unanswered += 1
        self._receive_steps(_STEPS_AHEAD)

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
            self._constants |= {k: v for k, v in self._read_constants().items() if k in changes}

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

    def update_optimizer(self) -> None:
        """Give the script's optimizer the state that the cores' has."""
        if self._cores and self._optimizer_is_behind:
            state = self._ask_master(requests.Download(of_optimizer=True))
            self._optimizer.state.update(
                {weight: state[name] for name, weight in self._optimized.items() if state[name]}
            )
            self._optimizer_is_behind = False

    def close(self) -> None:
        """Bring all that was trained back to the script, and end the cores' processes."""
        if (cores := self._cores) is None:
            return
        try:
            if cores.is_running:
                self.flush()
                self._mirror.catch_up()
                self.update_optimizer()
        finally:
            self._mirror.release()
            self._cores = None
            self._unanswered = 0
            cores.close()

    @property
    def _optimizer(self) -> Any:
        return unwrapped(self.trainer.optimizer)

    def _ready(self) -> Cores:
        if self._cores and (changed := self._changed_constant()):
            print(f"Note: The script has changed {changed}, so the step is compiled again.")
            self.close()
        cores = self._cores or self._start()
        if tensors := self._mirror.watch():
            self._ask([requests.Upload(tensors)] * self.hardware.replicas)
        return cores

    def _start(self) -> Cores:
        refuse_moved({"model": self.trainer.model})
        refuse_gradient_hooks(self.trainer.model)
        self._models = models = Models(self.trainer)
        objective = TrainerObjective(self.trainer, models, self.support, self.hidden)
        beginning = self._beginning(self.training.examples) if self.training else None
        self._cores = Cores(self._recipe(objective), self.hardware.replicas, beginning)
        tensors = dict(models.named_parameters()) | dict(models.named_buffers())
        self._mirror = Mirror(tensors, lambda: self._ask_master(requests.Download()))
        self._constants, self._optimizer_is_behind = self._read_constants(), False
        if self.training:
            self._ask_master(requests.FindPadding(self.training.sample(), None))
        return self._cores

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
        """What a callback might change, and a compiled step would not follow."""
        trainer, used = self.trainer, names_in_step(self.trainer)
        ours = {*self.support.bookkeeping, "current_gradient_accumulation_steps", *self.hidden}
        held = {name: vars(trainer).get(name) for name in used - ours}
        held |= {f"args.{name}": vars(trainer.args).get(name) for name in {*used, "max_grad_norm"}}
        for path, module in self._models.named_modules():
            held |= {f"{path}.{name}": v for name, v in vars(module).items() if name != "training"}
        found: dict[Any, Any] = {name: v for name, v in held.items() if isinstance(v, _PLAIN)}
        found |= {name: id(vars(trainer).get(name)) for name in self._models.held()}
        weights = self._models.named_parameters()
        found["which parameters are trained"] = [id(w) for _, w in weights if w.requires_grad]
        if self.training:
            settings = settings_of(self._optimizer)
            found |= {s: value for s, value in settings.items() if s not in self._inputs}
        return found

    def _changed_constant(self) -> str | None:
        before, now = self._constants, self._read_constants()
        changed = [name for name, value in before.items() if now.get(name) != value]
        added = [name for name in now if isinstance(name, Setting) and name not in before]
        self._moving |= {name for name in changed if isinstance(name, Setting)}
        for name in changed + added:
            return f"the optimizer's {name.key}" if isinstance(name, Setting) else name
        return None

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
