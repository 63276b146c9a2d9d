"""Undoing what a trial run of the step did to Python's state."""

import itertools
import re
from collections import deque
from typing import Any

import numpy as np
import torch

from xlatrain.compiled.capture.generators import (
    GENERATOR_TYPES,
    generator_state,
    set_generator_state,
)
from xlatrain.compiled.capture.large_values import MOST_ELEMENTS, LargeValues
from xlatrain.compiled.capture.python_state import MISSING, PythonState, mark


class Snapshot:
    """A copy of the Python state as it is now, which `restore` puts back."""

    def __init__(self, state: PythonState, copies_all: bool = False) -> None:
        """Large tensors on the CPU are left to `large`, unless it `copies_all`."""
        self._state = state
        self.entries = state.look()
        objects = state.objects
        self._contents = [
            (value, _copy_contents(value, copies_all), mark(value)) for value in objects
        ]
        self.large = LargeValues(objects, state.reached)
        self._holders = {id(h) for v in objects for h in (v, getattr(v, "__dict__", None))}

    def restore(self) -> None:
        for entry in self.entries.values():
            if isinstance(entry.value, itertools.count) and entry.changed():
                entry.slot.set(counter_from(entry.mark))
            elif entry.slot.get() is not entry.value:
                entry.slot.set(entry.value)
        for value, contents, old_mark in self._contents:
            if contents is not None and mark(value) != old_mark:
                _put_contents(value, contents)
        self.large.restore()
        # Last, as a dict that the step added to and then replaced is only now within reach again.
        for path, entry in self._state.look().items():
            if path not in self.entries and id(entry.slot.holder) in self._holders:
                entry.slot.set(MISSING)


def counter_from(text: str) -> "itertools.count[int]":
    """Rebuild an `itertools.count` from its repr, the only way to read its position."""
    return itertools.count(*map(int, re.findall(r"-?\d+", text)[:2]))


def _copy_contents(value: Any, copies_all: bool) -> Any:
    if isinstance(value, torch.Tensor):
        is_cheap = copies_all or not value.is_cpu or value.numel() <= MOST_ELEMENTS
        return value.detach().clone() if is_cheap else None
    if isinstance(value, np.ndarray):
        return value.copy() if value.size <= MOST_ELEMENTS else None
    if isinstance(value, GENERATOR_TYPES):
        return generator_state(value)
    return list(value) if isinstance(value, list | deque | set) else None


def _put_contents(value: Any, contents: Any) -> None:
    if isinstance(value, torch.Tensor):
        with torch.no_grad():
            value.copy_(contents)
    elif isinstance(value, np.ndarray):
        value[...] = contents
    elif isinstance(value, GENERATOR_TYPES):
        set_generator_state(value, contents)
    elif isinstance(value, set):
        value.clear()
        value.update(contents)
    else:
        value.clear()
        value.extend(contents)
