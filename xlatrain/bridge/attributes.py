"""An object's attributes: replacing some for a while, seeing them change, and which are used."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from inspect import unwrap
from numbers import Number
from typing import Any

import numpy as np
import torch

from xlatrain.origins import names_in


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


def snapshot(value: Any) -> Any:
    """What equals a later snapshot unless the value has changed. It sees into no other objects."""
    if value is None or isinstance(value, str | int | float):
        return (value,)  # In a tuple, a NaN equals itself.
    if isinstance(value, dict):
        return {key: snapshot(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(snapshot, value))
    if isinstance(value, torch.Tensor):
        return id(value), value  # Kept, so that no other can take its id.
    if isinstance(value, Number | np.ndarray):
        return np.asarray(value).tobytes()
    return None


def names_in_step(trainer: Any) -> frozenset[str]:
    """The names in a trainer's `compute_loss`, `prediction_step`, and the methods they call."""
    return _names_in_step(trainer.__class__.__mro__)


@cache
def _names_in_step(classes: tuple[type, ...]) -> frozenset[str]:
    found, waiting = {"log"}, ["compute_loss", "prediction_step"]
    while waiting:
        if (name := waiting.pop()) not in found:
            found.add(name)
            members = (vars(cls)[name] for cls in classes if name in vars(cls))
            for member in members:
                if code := getattr(unwrap(getattr(member, "fget", member)), "__code__", None):
                    waiting += names_in(code)
    return frozenset(found)
