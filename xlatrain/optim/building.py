"""From a recipe's `optimizer` section to a torch optimizer."""

import re
from collections.abc import Collection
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
_LAYERS_ABOVE = "layers_above"
# A name up to its first number: blocks.3, encoder.layer.5, layer1.0.
_BLOCK = re.compile(r"(?:[^.]+\.)*?[0-9]+(?=\.)")


def build_optimizer(section: Optimizer, weights: dict[str, torch.Tensor]) -> torch.optim.Optimizer:
    optimizer = _construct(section, weights)
    # Only now is the rate known, which may be a factory's own.
    for group in optimizer.param_groups:
        if layers := group.pop(_LAYERS_ABOVE, 0):
            group["lr"] = group["lr"] * section.layer_decay**layers
    return optimizer


def _construct(section: Optimizer, weights: dict[str, torch.Tensor]) -> torch.optim.Optimizer:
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
    above = _layers_above(weights) if section.layer_decay else {}
    # Ungrouped parameters first, and the head's before others: the first group's rate is logged.
    for name in sorted(weights, key=lambda name: (name in settings, above.get(name, 0))):
        if weights[name].requires_grad:
            chosen = settings.get(name, {})
            if above and "lr" not in chosen:
                chosen = chosen | {_LAYERS_ABOVE: above[name]}
            if not section.decay_biases_and_norms and weights[name].ndim <= 1:
                chosen = {"weight_decay": 0.0} | chosen
            groups.setdefault(repr(chosen), {"params": [], **chosen})["params"].append(
                weights[name]
            )
    if not groups:
        raise InputError("The model has no parameter to train. Check model.freeze.")
    return list(groups.values())


def _layers_above(names: Collection[str]) -> dict[str, int]:
    """For each parameter, in the model's order, how many layers lie between it and the output.

    Each numbered block starts a layer. What comes before the first is one, as is the last module.
    """
    depths: dict[str, int] = {}
    depth, last_block, head = 0, None, [*names][-1].rpartition(".")[0]
    for name in names:
        if (block := _BLOCK.match(name)) and block[0] != last_block:
            depth, last_block = depth + 1, block[0]
        is_head = block is None and last_block is not None and name.rpartition(".")[0] == head
        depths[name] = depth + is_head
    if last_block is None:
        raise InputError(
            "optimizer.layer_decay finds layers by the numbers in their names, as in blocks.3, "
            "and this model has none. Use optimizer.groups."
        )
    top = max(depths.values())
    return {name: top - depth for name, depth in depths.items()}
