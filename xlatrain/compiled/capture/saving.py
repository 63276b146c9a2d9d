"""Saving the Python state of a retraced step in a checkpoint, as JSON and tensors."""

import itertools
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from xlatrain.backends.protocols import Device
from xlatrain.compiled.capture.generators import (
    GENERATOR_TYPES,
    generator_state,
    set_generator_state,
)
from xlatrain.compiled.capture.python_state import MISSING, PythonState, Slot, changes
from xlatrain.compiled.capture.snapshot import counter_from
from xlatrain.trees import Unusable

_CONTAINERS = {"list": list, "tuple": tuple, "set": set}
_Upload = Callable[[torch.Tensor], torch.Tensor]


class Changes:
    """All that has changed in `state` since this object was made."""

    def __init__(self, state: PythonState, backend: Device) -> None:
        self._state, self._backend = state, backend
        self._start = state.look()

    def settings(self) -> dict[str, Any]:
        """The plain numbers that the roots started with, such as a dropout rate."""
        roots = tuple(f"{root}." for root in self._state.roots)
        return {
            path: entry.value
            for path, entry in self._start.items()
            if type(entry.value) in (int, float) and path.startswith(roots) and "._" not in path
        }

    def save(self, warn: Callable[[str], None]) -> tuple[list[Any], list[torch.Tensor]]:
        saved: list[Any] = []
        tensors: list[torch.Tensor] = []
        for slot in changes(self._start, self._state.look()):
            is_kept_elsewhere = slot.key == "training" or id(slot.get()) in self._state.managed
            if is_kept_elsewhere or isinstance(slot.get(), Unusable):
                continue
            try:
                value = _encode(slot.get(), tensors)
            except TypeError:
                warn(f"Checkpoints cannot hold {slot.path}, so a resumed run starts it afresh.")
                continue
            key = slot.key if isinstance(slot.key, str | int) else None
            saved.append({"path": slot.path, "parent": slot.parent, "key": key, "value": value})
        return saved, [t if t.is_cpu else self._backend.download(t) for t in tensors]

    def load(self, saved: list[Any], tensors: list[torch.Tensor]) -> None:
        restore(self._state, saved, tensors, self._backend.upload)


def restore(
    state: PythonState, saved: list[Any], tensors: list[torch.Tensor], upload: _Upload
) -> None:
    """Put back what `Changes.save` gave. `upload` takes each tensor that was on the device."""
    entries = state.look()
    for item in saved:
        if item["path"] in entries:
            slot = entries[item["path"]].slot
        elif (parent := state.reached.get(item["parent"])) is not None:
            holder = parent if isinstance(parent, dict) else vars(parent)
            slot = Slot(item["path"], holder, item["key"])
        else:
            continue
        slot.set(_decode(item["value"], tensors, upload, slot.get()))


def _encode(value: Any, tensors: list[torch.Tensor]) -> Any:
    """A plain value stands for itself; any other is `[kind, ...]`."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if value is MISSING:
        return ["missing"]
    if isinstance(value, torch.Tensor):
        on_device = not value.is_cpu
        tensors.append(value if on_device else value.detach().clone())
        return ["device" if on_device else "host", len(tensors) - 1]
    if isinstance(value, np.ndarray):
        tensors.append(torch.from_numpy(value.copy()))
        return ["array", len(tensors) - 1]
    if isinstance(value, itertools.count):
        return ["count", repr(value)]
    if isinstance(value, GENERATOR_TYPES):
        return ["generator", _encode(generator_state(value), tensors)]
    if isinstance(value, dict):
        return ["dict", [_encode(pair, tensors) for pair in value.items()]]
    if isinstance(value, deque):
        return ["deque", [_encode(item, tensors) for item in value], value.maxlen]
    if type(value) in _CONTAINERS.values():
        return [type(value).__name__, [_encode(item, tensors) for item in value]]
    raise TypeError(type(value))


def _decode(saved: Any, tensors: list[torch.Tensor], upload: _Upload, current: Any = None) -> Any:
    match saved:
        case ["missing"]:
            return MISSING
        case ["device", index]:
            return upload(tensors[index])
        case ["host", index]:
            return tensors[index].clone()
        case ["array", index]:
            return tensors[index].numpy().copy()
        case ["count", text]:
            return counter_from(text)
        case ["generator", state]:
            if isinstance(current, GENERATOR_TYPES):
                set_generator_state(current, _decode(state, tensors, upload))
            return current
        case ["dict", pairs]:
            return dict(_decode(pair, tensors, upload) for pair in pairs)
        case ["deque", items, most]:
            return deque((_decode(item, tensors, upload) for item in items), most)
        case [kind, items]:
            return _CONTAINERS[kind](_decode(item, tensors, upload) for item in items)
    return saved
