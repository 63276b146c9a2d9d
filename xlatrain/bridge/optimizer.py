"""The script's optimizer, as one that the cores can build over their own parameters."""

import inspect
from collections.abc import Iterable
from typing import Any

import torch

from xlatrain.compiled.transforms.optimizer_settings import Setting, settings_in
from xlatrain.errors import InputError
from xlatrain.trees import tensors_in

_KEPT_APART = ("defaults", "state", "param_groups", "step")
# They choose among PyTorch's kernels for a GPU.
_KERNEL_FLAGS = ("fused", "foreach")


def unwrapped(optimizer: Any) -> Any:
    """What accelerate's wrappers hold."""
    while type(optimizer).__module__.startswith("accelerate."):
        optimizer = optimizer.optimizer
    return optimizer


def settings_of(optimizer: Any) -> dict[Setting, float]:
    groups = optimizer.param_groups
    return {setting: float(setting.get(groups)) for setting in settings_in(groups)}


class OptimizerFactory:
    """Builds an optimizer of the same class, groups and settings, as a recipe's `optimizer`."""

    def __init__(self, optimizer: Any, trained: Iterable[torch.Tensor]) -> None:
        self._class = type(optimizer)
        if callable(getattr(optimizer, "eval", None)) or hasattr(optimizer, "optimizer"):
            raise InputError(
                f"optimizers: a {self._class.__name__} wraps another optimizer, or swaps the "
                "weights for evaluation, and the cores cannot follow that. Pass a plain one."
            )
        places = {id(weight): place for place, weight in enumerate(trained)}
        self._groups = []
        for group in optimizer.param_groups:
            weights = [weight for weight in group["params"] if weight.requires_grad]
            if any(id(weight) not in places for weight in weights):
                raise InputError(
                    "optimizers: it has a parameter that is not the model's. Make the optimizer "
                    "from the trainer's own model, and keep any other parameter in the model."
                )
            settings = {k: v for k, v in _portable(group).items() if k != "param_names"}
            self._groups.append(settings | {"params": [places[id(weight)] for weight in weights]})
        accepted = inspect.signature(self._class).parameters
        self._defaults = {k: v for k, v in _portable(optimizer.defaults).items() if k in accepted}
        # What its constructor kept of the arguments that are not among its defaults.
        self._attributes = {
            name: value
            for name, value in vars(optimizer).items()
            if not (name in _KEPT_APART or name.startswith(("_optimizer_", "_step_", "_opt_")))
            if not tensors_in(value)
        }

    def __call__(self, weights: Iterable[torch.Tensor]) -> torch.optim.Optimizer:
        weights = list(weights)
        groups = [g | {"params": [weights[place] for place in g["params"]]} for g in self._groups]
        optimizer = self._class(groups, **self._defaults)
        vars(optimizer).update(self._attributes)
        return optimizer


def _portable(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: None if key in _KERNEL_FLAGS else value for key, value in settings.items()}
