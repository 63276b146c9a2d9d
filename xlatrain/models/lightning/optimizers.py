"""A module's `configure_optimizers`, as a recipe's optimizer and schedule."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from xlatrain.errors import InputError
from xlatrain.models.copying import copy_model
from xlatrain.models.lightning.modules import TrainerStandIn, lightning_modules, with_attributes


class Configured:
    """Calls `configure_optimizers` anew for each use, on a copy of the model.

    `length` is what `self.trainer` tells of the run.
    """

    def __init__(self, model: nn.Module, length: dict[str, int]) -> None:
        self._model, self._length = model, length
        trainable = {name: w for name, w in model.named_parameters() if w.requires_grad}
        optimizer, self.scheduling = self._configure({})
        held = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
        self._trained = {name: w for name, w in trainable.items() if id(w) in held}
        if not self._trained:
            raise InputError("configure_optimizers gives its optimizer no parameter to train.")
        # The names of the optimizer's parameters, if it leaves others out.
        self.only = list(self._trained) if len(self._trained) < len(trainable) else []

    def optimizer(self, weights: list[torch.Tensor]) -> Optimizer:
        """The optimizer, over `weights` in place of the model's own."""
        swapped = dict(zip(map(id, self._trained.values()), weights, strict=True))
        optimizer, given = self._configure(swapped)[0], set(map(id, weights))
        for group in optimizer.param_groups:  # A frozen parameter stays out of the run's state.
            for weight in group["params"]:
                if id(weight) not in given:
                    optimizer.state.pop(weight, None)
            group["params"] = [weight for weight in group["params"] if id(weight) in given]
        return optimizer

    def scheduler(self, optimizer: Optimizer) -> Any:
        """A new scheduler, whose settings `optimizer` then shows."""
        own, scheduling = self._configure({})
        optimizer.param_groups = own.param_groups
        return scheduling["scheduler"]

    def _configure(self, swapped: dict[int, torch.Tensor]) -> tuple[Optimizer, dict[str, Any]]:
        shared = {id(t): t for t in (*self._model.parameters(), *self._model.buffers())}
        model: Any = copy_model(self._model, shared | swapped)
        with with_attributes(lightning_modules(model), _trainer=TrainerStandIn(**self._length)):
            return _one_of_each(model.configure_optimizers())


def _one_of_each(returned: Any) -> tuple[Optimizer, dict[str, Any]]:
    """The optimizer, and its scheduler's configuration, from any form that Lightning takes."""
    found = _listed(returned)
    if len(found) == 2 and isinstance(found[0], list):
        optimizers, schedulers, monitor = found[0], _listed(found[1]), None
    else:
        entries = [part if isinstance(part, Mapping) else {"optimizer": part} for part in found]
        optimizers = [entry.get("optimizer") for entry in entries]
        schedulers = [entry["lr_scheduler"] for entry in entries if entry.get("lr_scheduler")]
        monitor = entries[0].get("monitor") if entries else None
    if len(optimizers) != 1 or len(schedulers) > 1 or not hasattr(optimizers[0], "param_groups"):
        raise InputError(
            "configure_optimizers must give one optimizer, and at most one scheduler. For several "
            "optimizers, write a `step`. Join schedulers with SequentialLR or ChainedScheduler."
        )
    if not schedulers:
        return optimizers[0], {}
    given = schedulers[0] if isinstance(schedulers[0], Mapping) else {"scheduler": schedulers[0]}
    return optimizers[0], {"interval": "epoch", "frequency": 1, "monitor": monitor, **given}


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]
