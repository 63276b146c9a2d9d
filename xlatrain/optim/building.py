"""From a recipe's `optimizer` section to a torch optimizer."""

from typing import Any

import torch

from xlatrain.errors import InputError
from xlatrain.optim.adafactor import Adafactor
from xlatrain.patterns import matching
from xlatrain.recipe.lookup import is_builtin, resolve
from xlatrain.recipe.schema import Optimizer

_BUILT_IN: dict[str, Any] = {
    "sgd": torch.optim.SGD,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "rmsprop": torch.optim.RMSprop,
    "adafactor": Adafactor,
}
_PASSED_ON = ("lr", "weight_decay", "momentum", "nesterov", "betas", "eps")
_DEFAULT_LR = 1e-3


def build_optimizer(section: Optimizer, weights: dict[str, torch.Tensor]) -> torch.optim.Optimizer:
    options = {key: value for key in _PASSED_ON if (value := getattr(section, key)) is not None}
    groups = _groups(section, weights)
    given = groups[0]["params"] if [list(group) for group in groups] == [["params"]] else groups
    if is_builtin(section.name):
        try:
            return _BUILT_IN[section.name](given, **{"lr": _DEFAULT_LR} | section.args | options)
        except (TypeError, ValueError) as error:
            raise InputError(f"optimizer: {error}") from None
    factory = resolve(section.name)
    if isinstance(factory, torch.optim.Optimizer):
        raise InputError(
            "An optimizer that is already built holds the CPU's parameters. Pass a factory, such "
            "as `lambda params: torch.optim.Adam(params, lr=1e-3)`."
        )
    return factory(given, **section.args | options)


def _groups(section: Optimizer, weights: dict[str, torch.Tensor]) -> list[dict[str, Any]]:
    """A parameter takes the settings of the first group that matches it."""
    settings: dict[str, dict[str, float]] = {}
    for group in section.groups:
        own = {"lr": group.lr, "weight_decay": group.weight_decay}
        for name in matching(weights, group.match, "optimizer.groups"):
            settings.setdefault(name, {key: v for key, v in own.items() if v is not None})
    groups: dict[str, dict[str, Any]] = {}
    # Ungrouped parameters first: the first group's learning rate is the one that is logged.
    for name in sorted(weights, key=settings.__contains__):
        if weights[name].requires_grad:
            chosen = settings.get(name, {})
            if not section.decay_biases_and_norms and weights[name].ndim <= 1:
                chosen = {"weight_decay": 0.0} | chosen
            groups.setdefault(repr(chosen), {"params": [], **chosen})["params"].append(
                weights[name]
            )
    if not groups:
        raise InputError("The model has no parameter to train. Check model.freeze.")
    return list(groups.values())
