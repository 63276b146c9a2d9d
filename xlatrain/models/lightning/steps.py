"""A module's `training_step` and `validation_step`, as a recipe's objective."""

import inspect
import re
from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from torch import nn

from xlatrain.errors import InputError
from xlatrain.models.lightning.modules import (
    TrainerStandIn,
    defines,
    lightning_modules,
    modules_from,
    with_attributes,
)
from xlatrain.trees import Unusable

# The log puts one of these in front of each name by itself.
_SPLIT = re.compile(r"^(train|val)[_/]")
# These mean something else in what an objective returns.
_TAKEN = ("weight", "tokens", "outputs", "targets", "examples")


def objective(model: nn.Module, batch: Any, step: torch.Tensor) -> dict[str, Any]:
    """The step's loss, with what it logs as metrics.

    If `validation_step` neither logs `val_loss` nor returns a loss, `training_step` gives it.
    """
    metrics = None
    if not model.training and defines(model, "validation_step"):
        loss, metrics = _call(model, "validation_step", batch, step)
        if "loss" in metrics or loss is not None:
            return {"loss": loss} | metrics
    loss, logged = _call(model, "training_step", batch, step)
    if loss is None:
        raise InputError(
            "training_step must return its loss, or a dict with `loss`. It cannot skip a batch."
        )
    return (logged if metrics is None else metrics) | {"loss": loss}


def _call(
    model: nn.Module, name: str, batch: Any, step: torch.Tensor
) -> tuple[torch.Tensor | None, dict[str, Any]]:
    """The loss that a method returns, if any, and what it logs."""
    method, log = getattr(model, name), _Log()
    arguments = (batch, _BatchIndex(name))[: _positions(method)]
    stand_ins = {"_trainer": TrainerStandIn(global_step=step), "log": log, "log_dict": log.many}
    with (
        with_attributes(lightning_modules(model), **stand_ins),
        with_attributes(modules_from(model, "torchmetrics"), forward=_no_metric, update=_no_metric),
    ):
        result = method(*arguments)
    loss = result.get("loss") if isinstance(result, Mapping) else result
    # A validation_step may return anything, such as its predictions.
    is_loss = isinstance(loss, torch.Tensor) and loss.ndim == 0
    is_loss |= isinstance(loss, torch.Tensor) and name == "training_step"
    return loss if is_loss else None, log.metrics


def _positions(method: Any) -> int:
    try:
        inspect.signature(method).bind(None, None)
    except TypeError:
        return 1
    return 2


class _Log:
    """`self.log`. Where and when a value is shown is the recipe's to say."""

    def __init__(self) -> None:
        self.metrics: dict[str, Any] = {}

    def __call__(self, name: str, value: Any, *_: Any, reduce_fx: Any = "mean", **__: Any) -> None:
        if isinstance(value, nn.Module):
            _no_metric()
        if reduce_fx not in ("mean", "avg", torch.mean):
            raise InputError(f"self.log('{name}') has a reduce_fx, but metrics are means. Drop it.")
        name = _SPLIT.sub("", name)
        self.metrics[f"logged_{name}" if name in _TAKEN else name] = value

    def many(self, dictionary: Mapping[str, Any], *_: Any, **options: Any) -> None:
        for name, value in dictionary.items():
            self(name, value, **options)


class _BatchIndex(Unusable):
    def __init__(self, method: str) -> None:
        super().__init__(
            f"{method} uses batch_idx, but one compiled step serves every batch. Use "
            "self.global_step, a tensor that counts the updates so far."
        )

    __mod__ = __floordiv__ = __le__ = __ge__ = __int__ = __rpow__ = Unusable._refuse


def _no_metric(*_: Any, **__: Any) -> NoReturn:
    raise InputError(
        "The step uses a torchmetrics Metric, whose state cannot be kept across cores. Log a "
        "tensor, such as (scores.argmax(1) == labels).float().mean(), or set eval.metrics."
    )
