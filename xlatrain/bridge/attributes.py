"""An object's attributes: replacing some for a while, and which a trainer's step uses."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from inspect import unwrap
from types import CodeType
from typing import Any

from xlatrain.origins import names_in

# A step that names these methods of the trainer means something else, such as `model.train()`.
NOT_IN_STEP = ("log", "train", "evaluate", "predict")


@contextmanager
def replaced(thing: object, **attributes: Any) -> Iterator[None]:
    """Set these on the object itself, where they hide its class's methods."""
    own = vars(thing)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)


def names_and_strings(code: CodeType) -> set[str]:
    """The names that it may use, also through `getattr`."""
    return names_in(code) | {constant for constant in code.co_consts if isinstance(constant, str)}


def names_in_step(trainer: Any) -> frozenset[str]:
    """The names in a trainer's `compute_loss`, `prediction_step`, and the methods they call."""
    return _names_in_step(trainer.__class__.__mro__)


@cache
def _names_in_step(classes: tuple[type, ...]) -> frozenset[str]:
    found, waiting = {*NOT_IN_STEP}, ["compute_loss", "prediction_step"]
    while waiting:
        if (name := waiting.pop()) not in found:
            found.add(name)
            members = (vars(cls)[name] for cls in classes if name in vars(cls))
            for member in members:
                if code := getattr(unwrap(getattr(member, "fget", member)), "__code__", None):
                    waiting += names_and_strings(code)
    return frozenset(found)
