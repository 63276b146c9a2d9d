"""What a LightningModule defines, and what it gets in place of Lightning's Trainer."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from xlatrain.errors import InputError

_PACKAGES = ("lightning", "pytorch_lightning")
_INSTEAD = {
    "current_epoch": "self.global_step, a tensor, counts the updates so far.",
    "logger": "Use self.log for numbers, and the recipe's `callbacks` for anything else.",
    "estimated_stepping_batches": "It is there for configure_optimizers, if the run has a length.",
}


def defines(model: nn.Module, method: str) -> bool:
    """Whether the model has such a method, other than the default that Lightning gives it."""
    found = getattr(model, method, None)
    return callable(found) and not isinstance(found, nn.Module) and not _is_from(found, *_PACKAGES)


def lightning_modules(model: nn.Module) -> list[nn.Module]:
    return modules_from(model, *_PACKAGES)


def modules_from(model: nn.Module, *packages: str) -> list[nn.Module]:
    """The model's modules whose class comes from one of these packages, or inherits from one."""
    return [m for m in model.modules() if any(_is_from(c, *packages) for c in type(m).__mro__)]


def set_device(model: nn.Module, device: torch.device) -> None:
    """Make `self.device` true. Lightning notes it in `to`, which a run never calls."""
    for module in lightning_modules(model):
        vars(module)["_device"] = device


class TrainerStandIn:
    """`self.trainer`. It has the attributes that it is given, and refuses any other by name."""

    def __init__(self, **known: Any) -> None:
        vars(self).update(known)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise InputError(
            f"The LightningModule asks Lightning's Trainer for `{name}`, and xlatrain has none to "
            f"give. {_INSTEAD.get(name, 'Remove that use of self.trainer.')}"
        )


@contextmanager
def with_attributes(modules: list[nn.Module], **attributes: Any) -> Iterator[None]:
    before = [{name: vars(m)[name] for name in attributes if name in vars(m)} for m in modules]
    for module in modules:
        vars(module).update(attributes)
    try:
        yield
    finally:
        for module, old in zip(modules, before, strict=True):
            for name in attributes.keys() - old.keys():
                del vars(module)[name]
            vars(module).update(old)


def _is_from(thing: Any, *packages: str) -> bool:
    return (getattr(thing, "__module__", None) or "").partition(".")[0] in packages
