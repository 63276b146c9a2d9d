"""The Python state that a step can reach: what it is, what changed, and putting it back."""

import ctypes
import itertools
import logging
import threading
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from xlatrain.backends.protocols import Uploader, is_on_device
from xlatrain.compiled.capture.generators import GENERATOR_TYPES, generator_state
from xlatrain.compiled.capture.large_values import (
    MOST_BYTES_READ,
    MOST_ELEMENTS,
    Large,
    is_plain_on_cpu,
)
from xlatrain.origins import is_installed, is_users_own, names_in
from xlatrain.trees import Unusable

# A longer container is data, not state: only its length and its first items are watched.
_MOST_ITEMS = 10_000

PLAIN = (type(None), bool, int, float, complex, str, bytes, np.generic)
# Other threads change these while a step runs.
_NOT_STATE = (Dataset, DataLoader, logging.Logger, threading.Thread, Unusable)


class _Missing:
    def __repr__(self) -> str:
        return "nothing"


MISSING = _Missing()


class Wrapper:
    """A callable whose own attributes are no state of a step. Only what it wraps is followed."""

    __wrapped__: Any


@dataclass(frozen=True, eq=False)
class Slot:
    """One place that holds a value: a key of a dict, an attribute, a closure's variable."""

    path: str
    holder: Any
    key: Any
    # The holder's path, where a step can add slots to it.
    parent: str | None = None

    def get(self) -> Any:
        if isinstance(self.holder, dict):
            return self.holder.get(self.key, MISSING)
        try:
            return getattr(self.holder, self.key)
        except (AttributeError, ValueError):  # An empty cell raises the second.
            return MISSING

    def set(self, value: Any) -> None:
        if isinstance(self.holder, dict):
            if value is MISSING:
                self.holder.pop(self.key, None)
            else:
                self.holder[self.key] = value
        elif value is MISSING:
            delattr(self.holder, self.key)
        else:
            setattr(self.holder, self.key, value)


@dataclass(frozen=True)
class Entry:
    """A slot, with what it held when it was looked at."""

    slot: Slot
    value: Any
    mark: Any
    # How `mark` was made.
    marker: Callable[[Any], object]

    @classmethod
    def of(cls, slot: Slot, is_managed: bool = False) -> "Entry":
        """A managed tensor may change in place, but must stay in its slot."""
        value, marker = slot.get(), id if is_managed else mark
        return cls(slot, value, marker(value), marker)

    def changed(self) -> bool:
        return self.marker(self.slot.get()) != self.mark


class PythonState:
    """Follows attributes, containers, closures and the globals of users' functions from `roots`.

    `managed` names the tensors that a program carries as its own state, by their `id`. Slots that
    are `hidden` are passed over.
    """

    def __init__(
        self,
        roots: Mapping[str, Any],
        managed: Mapping[int, str],
        hidden: Callable[[Slot], bool] = lambda _: False,
    ) -> None:
        self.roots, self.managed, self._hidden = dict(roots), managed, hidden
        # Once a traced step may change it, no replay may rely on it.
        self.may_change = False
        # The large values that the last capture used, whose contents no `mark` sums up.
        self.large: list[Large] = []
        # Every object met by the last `look`; and by its path, the first that was met there.
        self.objects: list[Any] = []
        self.reached: dict[str, Any] = {}

    def look(self) -> dict[str, Entry]:
        """Every slot by its path, parents first."""
        entries: dict[str, Entry] = {}
        seen: dict[int, Any] = {}
        self.reached = {}
        queue = deque(self.roots.items())
        while queue:
            path, value = queue.popleft()
            if isinstance(value, PLAIN) or id(value) in seen or id(value) in self.managed:
                continue
            seen[id(value)] = value
            self.reached.setdefault(path, value)
            for part in self._parts(path, value):
                if not isinstance(part, Slot):
                    queue.append(part)
                elif not self._hidden(part):
                    # Two closures of one function have variables of one name.
                    while (
                        part.path in entries and entries[part.path].slot.holder is not part.holder
                    ):
                        part = replace(part, path=f"{part.path}'")
                    entries[part.path] = Entry.of(part, id(part.get()) in self.managed)
                    queue.append((part.path, part.get()))
        self.objects = list(seen.values())
        return entries

    def device_tensors(self, backend: Uploader) -> list[torch.Tensor]:
        self.look()
        tensors = (value for value in self.objects if isinstance(value, torch.Tensor))
        return [tensor for tensor in tensors if is_on_device(tensor, backend)]

    def _parts(self, path: str, value: Any) -> Iterator[Slot | tuple[str, Any]]:
        """The slots in `value`, and the other things that it leads to."""
        if isinstance(value, (torch.Tensor, np.ndarray, *GENERATOR_TYPES, *_NOT_STATE)):
            return
        if isinstance(value, dict):
            for index, key in enumerate(list(value)[:_MOST_ITEMS]):
                label = key if isinstance(key, PLAIN) else self.managed.get(id(key), index)
                yield Slot(f"{path}[{label!r}]", value, key, path)
        elif isinstance(value, list | tuple | deque):
            for index, item in enumerate(itertools.islice(value, _MOST_ITEMS)):
                yield f"{path}[{index}]", item
        elif isinstance(value, MethodType):
            yield from ((path, value.__self__), (path, value.__func__))
        elif isinstance(value, Wrapper):
            yield path, value.__wrapped__
        elif isinstance(value, partial):
            yield path, value.func
            yield from ((f"{path}.args", value.args), (f"{path}.keywords", value.keywords))
        elif isinstance(value, FunctionType):
            yield from _function_parts(value)
        elif isinstance(value, type):
            yield from _class_parts(value)
        elif not isinstance(value, ModuleType) and type(value).__module__ != "typing":
            yield from _object_parts(path, value)


def _object_parts(path: str, value: Any) -> Iterator[Slot | tuple[str, Any]]:
    attributes = getattr(value, "__dict__", None)
    if not isinstance(attributes, dict):  # `list[int]` shows its class's, which is read-only.
        attributes = {}
    for name in list(attributes):
        if name == "_modules" and isinstance(value, nn.Module):
            yield from (Slot(f"{path}.{key}", value._modules, key) for key in value._modules)
        else:
            yield Slot(f"{path}.{name}", attributes, name, path)
    if is_users_own(type(value)):
        yield from (Slot(f"{path}.{n}", value, n) for n in getattr(value, "__slots__", ()))
        yield path, type(value)


def _class_parts(cls: type) -> Iterator[Slot | tuple[str, Any]]:
    for base in filter(is_users_own, cls.__mro__):
        for name, member in vars(base).items():
            path = f"{base.__name__}.{name}"
            function = getattr(member, "__func__", None) or getattr(member, "fget", member)
            if isinstance(function, FunctionType):
                yield path, function
            elif not name.startswith(("__", "_abc_")) and not hasattr(type(member), "__get__"):
                yield Slot(path, base, name)


def _function_parts(function: FunctionType) -> Iterator[Slot | tuple[str, Any]]:
    code, name = function.__code__, function.__name__
    if is_installed(code.co_filename):
        yield name, getattr(function, "__wrapped__", None)
        return
    for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        yield Slot(f"{function.__qualname__}'s {variable}", cell, "cell_contents")
    yield from (Slot(f"{name}.{key}", vars(function), key) for key in list(vars(function)))
    yield f"{name}'s defaults", (function.__defaults__, function.__kwdefaults__)
    used = sorted(names_in(code))
    for variable in filter(function.__globals__.__contains__, used):
        yield Slot(f"{function.__module__}.{variable}", function.__globals__, variable)
        module = function.__globals__[variable]
        if isinstance(module, ModuleType) and is_users_own(module):
            for attribute in filter(vars(module).__contains__, used):
                yield Slot(f"{module.__name__}.{attribute}", vars(module), attribute)


def mark(value: Any) -> object:
    """A summary that differs once `value` is replaced or changed. It ignores the slots inside."""
    if isinstance(value, (*PLAIN, itertools.count, Unusable)):
        return repr(value)
    if isinstance(value, torch.Tensor):
        return id(value), value._version, _checksum(value)
    if isinstance(value, np.ndarray) and value.size <= MOST_ELEMENTS:
        return value.tobytes()
    if isinstance(value, GENERATOR_TYPES):
        return repr(generator_state(value))
    if isinstance(value, list | tuple | deque | set):
        items = itertools.islice(value, _MOST_ITEMS)
        # Binding a step's weights changes the model's parameters in place.
        return len(value), tuple(id(i) if isinstance(i, nn.Parameter) else mark(i) for i in items)
    return type(value) if isinstance(value, dict | MethodType) else id(value)


def _checksum(tensor: torch.Tensor) -> int | None:
    """Of a CPU tensor, as a write through `.data` or NumPy leaves its version as it was."""
    if not is_plain_on_cpu(tensor):
        return None
    storage = tensor.untyped_storage()  # A trace would take any other way to read it for its own.
    address, size = storage.data_ptr(), storage.nbytes()
    return address if size > MOST_BYTES_READ else zlib.crc32(ctypes.string_at(address, size))


def changes(before: dict[str, Entry], after: dict[str, Entry]) -> list[Slot]:
    """The slots that differ, leaving out those inside a value that is itself new."""
    found: list[Slot] = []
    for path, entry in {**before, **after}.items():
        differs = path not in before or path not in after or before[path].mark != entry.mark
        inside = (f"{slot.path}{sign}" for slot in found for sign in ".[")
        if differs and not path.startswith(tuple(inside)):
            found.append(entry.slot)
    return found
