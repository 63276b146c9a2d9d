"""A core's copy of the script's trainer, as a recipe's model and objective."""

import copy
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map_only
from transformers.trainer_pt_utils import LabelSmoother

from xlatrain import pickling
from xlatrain.bridge import neftune
from xlatrain.bridge.attributes import names_in_step, replaced
from xlatrain.bridge.trainers.base import Support
from xlatrain.errors import InputError
from xlatrain.hf.deferred_numbers import as_tensor
from xlatrain.hf.trl_logs import DeferredLogs
from xlatrain.hf.wrappers import hf_models_in
from xlatrain.training.objectives.metrics import Mean
from xlatrain.training.objectives.outputs import only_tensors
from xlatrain.training.objectives.reductions import DenominatorWatcher
from xlatrain.trees import Unusable, tensors_in

# Before the names of the terms of what TRL gathers, and of values given to `self.log`.
TERM, LOGGED = "term/", "logged/"
_LEFT_BEHIND = (
    *("train_dataset", "eval_dataset", "data_collator", "compute_metrics", "callback_handler"),
    *("optimizer", "lr_scheduler", "optimizer_cls_and_kwargs", "model_init", "model_wrapped"),
    *("accelerator", "gather_function", "control", "_memory_tracker", "_tr_loss", "_trial"),
    *("neftune_hook_handle", "_eval_dataloaders"),
)


class Models(nn.Module):
    """The trainer's model, and any other modules and tensors that it holds, such as a teacher."""

    def __init__(self, trainer: Any) -> None:
        super().__init__()
        self.model = trainer.model
        held = (item for item in vars(trainer).items() if item[0] not in ("model", *_LEFT_BEHIND))
        for name, value in held:
            if isinstance(value, nn.Module | nn.Parameter):
                setattr(self, name, value)
            elif isinstance(value, torch.Tensor):
                self.register_buffer(name, value)
        # By name: those of the others that no optimizer moves.
        groups = trainer.optimizer.param_groups if trainer.optimizer else []
        moved = {id(weight) for group in groups for weight in group["params"]}
        moved |= set(map(id, self.model.parameters()))
        self.fixed = [name for name, weight in self.named_parameters() if id(weight) not in moved]

    def held(self) -> dict[str, Any]:
        return {**self._modules, **self._parameters, **self._buffers}

    def trained(self) -> dict[str, nn.Parameter]:
        weights, fixed = self.named_parameters(), set(self.fixed)
        return {name: w for name, w in weights if w.requires_grad and name not in fixed}

    def follow(self, trainer: Any) -> None:
        """Keep the tensors that a step has assigned to the trainer, such as a running mean."""
        for name, old in self.named_buffers(recurse=False):
            if (new := getattr(trainer, name)) is old:
                continue
            if new is None or (new := as_tensor(new)).numel() != old.numel():
                raise InputError(
                    f"A step changes the size of the trainer's {name}, which a compiled step "
                    "cannot follow. Keep its size, or append to a list."
                )
            self._buffers[name] = new.to(old).reshape(old.shape)

    def bring(self, imported: Iterable[tuple[str | type, str, Any]]) -> None:
        """Take along what `Reach.imported` gives."""
        self._imported = [one for one in imported if _can_be_sent(one)]

    def for_a_core(self) -> nn.Module:
        """As a recipe's `model`. The cores' process has its own copy to change."""
        for owner, name, value in vars(self).pop("_imported", ()):
            if holder := sys.modules.get(owner) if isinstance(owner, str) else owner:
                setattr(holder, name, value)
        for name in self.fixed:
            self.get_parameter(name).requires_grad_(False)
        self.model.train()
        neftune.replace_hooks(self.model)
        for model in hf_models_in(self.model):
            # A recipe refuses transformers' own adapters, but here transformers saves them.
            model._hf_peft_config_loaded = False
        return self


class TrainerObjective:
    """Calls a copy of the trainer's `compute_loss` or `prediction_step` on one core's batch."""

    def __init__(
        self, trainer: Any, models: Models, support: Support, hidden: set[str], replicas: int
    ) -> None:
        """`hidden` names the attributes that the bridge has put on the trainer."""
        self.trainer: Any = object.__new__(type(trainer))
        own = {name: value for name, value in vars(trainer).items() if name not in hidden}
        # The attributes that the cores do not get.
        self.left = {*_LEFT_BEHIND, *support.bookkeeping, *hidden}
        others = own.keys() - self.left - models.held().keys()
        self.left |= {name for name in others if not _can_be_sent(own[name])}
        for name, value in own.items():
            stays = name in self.left or name in models.held()
            vars(self.trainer)[name] = _left_behind(name) if stays else value
        self.trainer.state = copy.copy(trainer.state)
        self.trainer.state.log_history = _left_behind("state.log_history")
        if type(trainer.label_smoother) is LabelSmoother:
            self.trainer.label_smoother = _Smoother(**vars(trainer.label_smoother))
        self.logs, self._support = DeferredLogs(self.trainer), support
        self._replicas = replicas
        # As the script last had them.
        self._shared = _shown(self._own_values())
        self._originals = _Originals(models.trained().values())

    def __call__(self, models: Models, batch: dict[str, Any]) -> dict[str, Any]:
        """A training batch's loss and metrics. `Training._weighed` explains its numbers."""
        inputs, rounds, share = dict(batch["inputs"]), batch["rounds"], batch["share"]
        neftune.note_padding(models.model, inputs, batch["width"])
        with (
            _Watcher(len(tensors_in(inputs)[0]), self._originals) as watcher,
            self._bound(models, batch) as metrics,
            replaced(self.trainer, current_gradient_accumulation_steps=rounds),
            self.trainer.compute_loss_context_manager(),
        ):
            items = batch["num_items_in_batch"]
            loss = self._support.compute_loss(self.trainer, models.model, inputs, items)
        weight, found = share, watcher.denominators(loss)
        if found and found.is_alone:
            count = found.last.count
            part = count / watcher.round_total(batch) if self._replicas > 1 else count.sign()
            weight = part * (share > 0)
        means = {
            name: Mean(value * (share > 0), torch.ones_like(share))
            if name.startswith(TERM)
            else Mean(value, share)
            for name, value in metrics.items()
        }
        return {"loss": loss * batch["scale"], "weight": weight, **means}

    def predict(
        self, models: Models, batch: dict[str, Any], is_loss_only: bool, ignored: Any
    ) -> tuple[Any, dict[str, Any]]:
        """What `prediction_step` gives, after `preprocess_logits_for_metrics`, and the metrics."""
        trainer, ignore_keys = self.trainer, None if ignored is None else list(ignored)
        with _Watcher(1, self._originals), self._bound(models, batch) as metrics:
            loss, logits, labels = self._support.prediction_step(
                trainer, models.model, dict(batch["inputs"]), is_loss_only, ignore_keys
            )
            if logits is not None and trainer.preprocess_logits_for_metrics is not None:
                logits = trainer.preprocess_logits_for_metrics(logits, labels)
        return only_tensors((loss, logits, labels)), metrics

    def changes(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The trainer's plain attributes that have changed here, and how to log TRL's terms."""
        values = tree_map_only(torch.Tensor, torch.Tensor.detach, self._own_values())
        before, self._shared = self._shared, _shown(values)
        changed = {k: value for k, value in values.items() if self._shared[k] != before.get(k)}
        vars(self.trainer).update(changed)  # A tensor that is not detached cannot be copied.
        return changed, self.logs.entries

    def assign(self, values: dict[str, Any]) -> None:
        """Set attributes of the trainer, as the script has."""
        vars(self.trainer).update(values)
        self._shared |= _shown(values)

    def _own_values(self) -> dict[str, Any]:
        """What a replay does not keep is `Unusable`, or the script would read a stale value."""
        kinds = int | float | str | list | dict | torch.Tensor | Unusable
        used, own = names_in_step(self.trainer), vars(self.trainer)
        return {name: v for name, v in own.items() if name in used and isinstance(v, kinds)}

    @contextmanager
    def _bound(self, models: Models, batch: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Give the trainer this core's model and position. The dict gets what it logs."""
        trainer, device = self.trainer, batch["step"].device
        accelerator = _OneCore(device, self._replicas)
        metrics: dict[str, Any] = {}

        def log(logs: dict[str, Any], start_time: float | None = None) -> None:
            metrics.update({LOGGED + name: value for name, value in logs.items()})

        with (
            replaced(trainer, **models.held(), accelerator=accelerator, log=log),
            replaced(trainer.args, _setup_devices=device),
            replaced(trainer.state, global_step=batch["step"], epoch=batch["epoch"]),
            self.logs.deferring() as terms,
        ):
            yield metrics
            models.follow(trainer)
        metrics |= {TERM + name: value for name, value in terms.items()}
        metrics |= {name: as_tensor(v).to(device).float() for name, v in metrics.items()}


class _OneCore:
    """The trainer's `accelerator` on a core, where it is alone: xlatrain adds the cores up."""

    num_processes, process_index, is_main_process, parallelism_config = 1, 0, True, None

    def __init__(self, device: torch.device, replicas: int) -> None:
        self.device, self._replicas = device, replicas

    def unchanged(self, value: Any, *_: Any, **__: Any) -> Any:
        return value

    def gather(self, value: Any, *_: Any, **__: Any) -> Any:
        if self._replicas > 1:
            raise InputError(
                "The loss gathers or reduces a tensor over all cores, but each core computes its "
                "own. For the log, give self.log this core's mean. For a loss over all cores' "
                'examples, call patch_transformers(parallel="spmd") or cores=1.'
            )
        return value

    gather_for_metrics = reduce = gather
    pad_across_processes = unwrap_model = unchanged

    def autocast(self) -> nullcontext[None]:
        return nullcontext()


class _Originals:
    """The script's own trained parameters, which no core trains. All copies share them."""

    def __init__(self, weights: Any) -> None:
        self._weights = tuple(weights)

    def __deepcopy__(self, _: Any) -> "_Originals":
        return self

    def ids(self) -> set[int]:
        return set(map(id, self._weights))


class _Watcher(DenominatorWatcher):
    """Also notes class weights, and refuses a loss that reaches the script's own model."""

    def __init__(self, rows: int, originals: _Originals) -> None:
        super().__init__(rows)
        self._originals = originals.ids()
        self._class_weights: torch.Tensor | None = None

    def round_total(self, batch: dict[str, Any]) -> torch.Tensor:
        """The count of the labels on all cores, or their weight if the classes have weights."""
        weights, by_class = self._class_weights, batch["round_by_class"]
        if weights is None or weights.shape != by_class.shape:
            return batch["round_count"]
        total = (by_class * weights.to(by_class)).sum()
        return torch.where(total > 0, total, batch["round_count"])

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not self._originals.isdisjoint(map(id, args)):
            raise InputError(
                "The loss uses the script's own model, which the cores do not train. In "
                "compute_loss, use its `model` parameter or self.model."
            )
        if function in (F.cross_entropy, F.nll_loss):
            self._class_weights = kwargs["weight"]
        return super().__torch_function__(function, types, args, kwargs)


class _Smoother(LabelSmoother):
    """Divides by the count of labels once, so that the cores' losses are weighed by it."""

    def __call__(
        self, output: Any, labels: Any, shift_labels: bool = False, num_items_in_batch: Any = None
    ) -> torch.Tensor:
        smoothed = partial(super().__call__, output, labels, shift_labels)
        if num_items_in_batch is not None:
            return smoothed(num_items_in_batch)
        counted = labels[..., 1:] if shift_labels else labels
        return smoothed(1) / counted.ne(self.ignore_index).sum()


def _shown(values: dict[str, Any]) -> dict[str, str]:
    return {k: repr(v.tolist() if torch.is_tensor(v) else v) for k, v in values.items()}


def _left_behind(name: str) -> Unusable:
    return Unusable(
        f"The trainer's {name} stays in the script's process, and a step cannot use it."
    )


def _can_be_sent(value: Any) -> bool:
    try:
        pickling.dumps(value)
    except Exception:  # An open file, a lock, a client of some service.
        return False
    return True
