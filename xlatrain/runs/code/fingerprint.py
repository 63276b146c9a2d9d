"""A fingerprint of all the user's code that a run can reach, and of the values that it reads.

Nothing is run. From a model or a loss, it follows the variables that each function reads, and the
methods, attributes and keys that any of the functions names. So it sees every branch, costs the
same for a model of any size, and passes over a setting such as `cfg.epochs` that the code ignores.
"""

import copy
import importlib
import inspect
import os
import re
from argparse import Namespace
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from functools import cache, cached_property, partial
from importlib.util import find_spec
from itertools import chain
from numbers import Real
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from xlatrain.origins import is_installed, is_users_code, is_users_own
from xlatrain.runs.code.functions import Imported, Outer, Usage, digest, normal_form
from xlatrain.runs.code.sketches import MOST_NUMBERS, holds_numbers, plain, shown, sketch
from xlatrain.runs.fingerprints import Fact, versions_of

# The methods that Python, PyTorch or Lightning calls, and that no code of the user's need name.
_CALLED = {
    object: {"__call__", "__getattr__", "__getitem__", "__iter__", "__next__", "__enter__"},
    nn.Module: {"forward", "train", "training_step", "validation_step", "configure_optimizers"},
    torch.autograd.Function: {"forward", "setup_context", "backward"},
    torch.optim.Optimizer: {"step"},
}
_CONSTRUCTORS = {"__init__", "__post_init__"}
# Flags that tell where the code runs, or what it keeps and prints.
_HOW_IT_RUNS = re.compile(
    r"^training$|inplace|verbose|debug|checkpoint|cuda|gpu|(^|_)tpu|xla|device", re.IGNORECASE
)
# More items than this are data, and only the first are followed.
_MOST_ITEMS = 64
_MOST_FACTS = 10_000
_MODULES_OWN = frozenset(vars(nn.Module()))
_ABSENT = object()

# By keys that follow from the way to each thing, and from no variable's name.
CodeFingerprint = dict[str, "CodeFact"]


class CodeFact(NamedTuple):
    """A `Fact`, with what the user calls the thing. Checkpoints hold it as a list."""

    label: str
    fact: Fact
    # Of a function: the digest of its instructions. It decides where a source is missing.
    compiled: str = ""


def code_fingerprint(roots: Mapping[str, Any], models: Collection[nn.Module]) -> CodeFingerprint:
    """`roots` are by their recipe keys. The state of the `models` is left to the checkpoint."""
    usage, forms = Usage(), cache(normal_form)
    states = (model.state_dict(keep_vars=True).values() for model in models)
    parts = (chain(model.modules(), model.parameters()) for model in models)
    stored = set(map(id, chain(*states, *parts)))
    while True:  # A method that is found may name attributes that were passed over.
        before, walk = copy.deepcopy(usage), _Walk(usage, forms, stored)
        walk.over(roots)
        if usage == before:
            return walk.fingerprint()


def edits(
    saved: Mapping[str, Any], given: CodeFingerprint, excused: Collection[tuple[int, int]] = ()
) -> list[str]:
    """What differs, among the things that both have. A variable may change as in `excused`."""
    found = []
    for key in (key for key in given if key in saved):
        (label, new, compiled), (_, stored, was_compiled) = given[key], saved[key]
        old = Fact(*stored)
        if old.versions != new.versions:
            continue
        if compiled and was_compiled:
            if old.value and new.value:
                is_same = old.value == new.value
            else:  # Another Python has other instructions.
                is_same = compiled == was_compiled or compiled.partition("#")[0] not in was_compiled
            found += [] if is_same else [f"the code of {label}"]
        elif not old.matches(new, rtol=1e-6):
            is_variable = not label.startswith("a constant")
            # Text is never excused, as its characters equal no number.
            if not (is_variable and (*old.value, *new.value) in excused):
                found.append(_change(label, old, new))
    return list(dict.fromkeys(found))


def _change(label: str, old: Fact, new: Fact) -> str:
    before, after = shown(old.value), shown(new.value)
    return f"{label}: {before} -> {after}" if before and after and before != after else label


class _Place(NamedTuple):
    """How a value was reached."""

    key: str
    label: str
    # The variable or attribute that holds it.
    name: str = ""
    # Those of the library whose object it is in.
    versions: str = ""

    def at(self, step: Any, label: str | None = None) -> "_Place":
        name = step if isinstance(step, str) else self.name
        label = label or (
            f"{self.label}.{step}" if isinstance(step, str) else f"{self.label}[{step}]"
        )
        return _Place(digest((self.key, step)), label, name, self.versions)


class _Walk:
    """One pass over all that the roots reach. It adds what their functions name to `usage`."""

    def __init__(self, usage: Usage, forms: Any, stored: set[int]) -> None:
        self._usage, self._forms, self._stored = usage, forms, stored
        self._facts: CodeFingerprint = {}
        self._arrays: list[tuple[_Place, Any]] = []
        self._seen: dict[int, Any] = {}
        self._hooks = 0

    def over(self, roots: Mapping[str, Any]) -> None:
        queue = deque((_Place(name, name), root) for name, root in roots.items())
        while queue and len(self._facts) + len(self._arrays) < _MOST_FACTS:
            place, value = queue.popleft()
            is_state = place.name in self._usage.written and not callable(value)
            is_flag = isinstance(value, bool) and _HOW_IT_RUNS.search(place.name)
            if not (is_state or is_flag):
                with suppress(Exception):  # A proxy or a lazy config may refuse to be looked into.
                    queue.extend(self._parts(place, value))
        self._note(_Place("hooks", "the number of hooks on modules"), [self._hooks])

    def fingerprint(self) -> CodeFingerprint:
        return self._facts | {
            place.key: CodeFact(place.label, sketch(array)._replace(versions=place.versions))
            for place, array in self._arrays
        }

    def _note(self, place: _Place, value: str | list[float], compiled: str = "") -> None:
        self._facts[place.key] = CodeFact(place.label, Fact(value, 0.0, place.versions), compiled)

    def _is_new(self, value: Any) -> bool:
        is_new = id(value) not in self._seen
        self._seen[id(value)] = value
        return is_new

    def _parts(self, place: _Place, value: Any) -> Iterator[tuple[_Place, Any]]:
        """Note what `value` is, and give the things that it leads to."""
        if (found := plain(value)) is not None:
            self._note(place, found)
        elif isinstance(value, torch.Tensor | np.ndarray):
            if id(value) not in self._stored and holds_numbers(value):
                self._arrays.append((place, value))
        elif isinstance(value, FunctionType) and not is_installed(value.__code__.co_filename):
            yield from self._function_parts(place, value)
        elif isinstance(value, MethodType):
            yield from ((place, value.__func__), (place.at(0, place.label), value.__self__))
        elif isinstance(value, partial):
            yield from ((place, value.func), (place.at("args"), value.args))
            yield from ((place.at("keywords").at(k, k), v) for k, v in value.keywords.items())
        elif isinstance(value, list | tuple | set | frozenset | deque):
            yield from self._items(place, value)
        elif isinstance(value, Mapping):
            yield from self._entries(place, value)
        elif isinstance(value, ModuleType):
            self._note(place, "a module" if is_users_own(value) else value.__name__)
            if is_users_own(value) and self._is_new(value):
                yield from self._named(place, vars(value))
        elif is_users_own(value if isinstance(value, type) else type(value)):
            yield from self._users_parts(place, value)
        else:
            yield from self._library_parts(place, value)

    def _function_parts(self, place: _Place, function: FunctionType) -> Iterator[Any]:
        code, label = function.__code__, function.__qualname__.rpartition("<locals>.")[2]
        source, compiled = self._forms(code)
        form = source or compiled
        self._note(_Place(place.key, label), source.digest if source else "", compiled.digest)
        if not self._is_new(function):
            return
        self._usage.named |= form.usage.named
        self._usage.iterated |= form.usage.iterated
        if code.co_name not in _CONSTRUCTORS:
            self._usage.written |= form.usage.written
        # Under its digest, as the operands of other code are not comparable.
        inside = _Place(digest((place.key, form.digest)), label)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        for number, operand in enumerate([*form.operands, *defaults]):
            here = inside.at(number, f"a constant in {label}")
            if isinstance(operand, Outer):
                value = function.__globals__.get(operand.name, _ABSENT)
                with suppress(KeyError, ValueError):  # An empty cell raises the second.
                    value = cells[operand.name].cell_contents
                here = here._replace(label=operand.name, name=operand.name)
                if value is _ABSENT:
                    self._note(here, operand.name)  # One of Python's own.
                else:
                    yield self._narrowed(here, value, operand.parts)
            elif isinstance(operand, Imported):
                if module := _users_module(operand.module):
                    name = operand.attribute
                    here = here._replace(label=name or operand.module)
                    yield here, vars(module).get(name) if name else module
            else:
                yield here, operand

    def _narrowed(self, place: _Place, value: Any, parts: tuple[Any, ...]) -> tuple[_Place, Any]:
        """Of `cfg.alpha`, only `alpha` is read."""
        for part in parts:
            if place.name in self._usage.written:
                break
            if isinstance(value, dict) and not hasattr(dict, str(part)):
                inner = value.get(part)
            elif isinstance(value, ModuleType):
                inner = vars(value).get(part, _ABSENT) if is_users_own(value) else _ABSENT
            elif isinstance(part, str) and not isinstance(value, torch.Tensor | np.ndarray):
                inner = inspect.getattr_static(value, part, _ABSENT)
                is_own = is_users_own(value if isinstance(value, type) else type(value))
                is_read = is_own or _holds_settings(value)
                inner = inner if is_read and not hasattr(inner, "__get__") else _ABSENT
            else:
                inner = _ABSENT
            if inner is _ABSENT:
                break
            place, value = place.at(part)._replace(key=place.key), inner
        return place, value

    def _items(self, place: _Place, items: Collection[Any]) -> Iterator[Any]:
        if len(items) > MOST_NUMBERS:
            self._note(place, f"{len(items)} items")
        elif items and all(isinstance(item, str | os.PathLike) for item in items):
            # A listing of files or a set comes in any order.
            self._note(place, f"#{digest(sorted(str(plain(item)) for item in items))}")
        elif items and all(isinstance(item, Real) for item in items):
            is_set = isinstance(items, set | frozenset)
            self._arrays.append((place, np.array(sorted(items) if is_set else items, float)))
        else:
            self._note(place, f"{len(items)} items")
            if isinstance(items, list | tuple) and self._is_new(items):
                yield from ((place.at(i), item) for i, item in enumerate(items[:_MOST_ITEMS]))

    def _entries(self, place: _Place, mapping: Mapping[Any, Any]) -> Iterator[Any]:
        keys = [key for key in mapping if isinstance(key, str | int)]
        named = [key for key in keys if key in self._usage.named]
        is_whole = not named or place.name in self._usage.iterated
        self._note(place, f"{len(mapping)} items#{digest(sorted(map(str, keys)))}" * is_whole)
        for key in (keys[:_MOST_ITEMS] if is_whole else named) if self._is_new(mapping) else ():
            yield place.at(key, f"{place.label}[{key!r}]"), mapping[key]

    def _named(self, place: _Place, members: Mapping[str, Any]) -> Iterator[Any]:
        names = sorted(self._usage.named.intersection(members) - {"__dict__", "__class__"})
        return ((place.at(name), members[name]) for name in names)

    def _users_parts(self, place: _Place, value: Any) -> Iterator[Any]:
        """Of a user's class, or of an object of one."""
        kind, place = value if isinstance(value, type) else type(value), place._replace(versions="")
        bases = [vars(base) for base in kind.__mro__ if is_users_own(base)]
        defined = {name for base in bases for name in base}
        called = {
            name for base, names in _CALLED.items() if issubclass(kind, base) for name in names
        }
        self._note(place, f"#{digest(sorted(called & defined))}")
        if not self._is_new(value):
            return
        own, names = {}, self._usage.named | called | _CONSTRUCTORS
        if value is not kind:  # What a constructor did is in the object's attributes.
            own, names = dict(getattr(value, "__dict__", {})), names - _CONSTRUCTORS
        for name in sorted(names & defined):
            for depth, member in enumerate(base[name] for base in bases if name in base):
                if function := _function_in(member):  # An overridden one runs through `super()`.
                    yield place.at(name).at(depth), function
                elif inspect.ismemberdescriptor(member):
                    own.setdefault(name, getattr(value, name, None))
                else:
                    own.setdefault(name, member)
        if isinstance(value, nn.Module):
            own = {k: v for k, v in own.items() if k not in _MODULES_OWN}
            own |= value._parameters | value._buffers
            own |= {"hparams": own["_hparams"]} if "_hparams" in own else {}  # Lightning's.
            yield from self._module_parts(place, value)
            if id(value) not in self._stored:  # The code of a library's loss reads these.
                inherited = {*value._buffers, *getattr(value, "__constants__", ())} & own.keys()
                yield from ((place.at(name), own[name]) for name in sorted(inherited))
        yield from self._named(place, own)

    def _library_parts(self, place: _Place, value: Any) -> Iterator[Any]:
        """Its name and settings, and the user's code that it holds."""
        is_ours = str(getattr(value, "__module__", "")).startswith("xlatrain.")
        if is_ours and not isinstance(value, nn.Module):  # A later version may arrange it anew.
            return
        if inspect.isroutine(value) or isinstance(value, type):
            wrapped = inspect.unwrap(value) if inspect.isroutine(value) else value
            if isinstance(wrapped, FunctionType) and not is_installed(wrapped.__code__.co_filename):
                self._note(place, "decorated")
                yield place.at("__wrapped__"), wrapped
            else:
                self._note(place, getattr(value, "__name__", ""))
            return
        package = type(value).__module__.partition(".")[0]
        inside = place._replace(versions=versions_of("torch", package))
        is_in_model = id(value) in self._stored  # The model's own fingerprint has its settings.
        if not is_in_model:
            self._note(place if package == "torch" else inside, type(value).__name__)
        if not self._is_new(value):
            return
        members = dict(getattr(value, "__dict__", {}))
        if _holds_settings(value):
            yield from self._named(place, members)
            return
        has_settings = not is_in_model and (isinstance(value, nn.Module) or is_dataclass(value))
        if isinstance(value, nn.Module):
            members |= value._parameters | value._buffers
            yield from self._module_parts(inside, value)
        for name, member in members.items() if callable(value) else ():
            held = member if isinstance(member, list | tuple) else [member]
            is_code = any(map(is_users_code if is_in_model else callable, held))
            is_public = not name.startswith("_") or name == "__wrapped__"
            if is_public and (is_code or has_settings):
                yield inside.at(name), member

    def _module_parts(self, place: _Place, module: nn.Module) -> Iterator[Any]:
        yield from (
            (place.at(name), child) for name, child in module._modules.items() if child is not None
        )
        hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        for number, hook in enumerate(filter(is_users_code, hooks)):
            self._hooks += 1
            yield place.at("hooks").at(number), hook


def _function_in(member: Any) -> Any:
    """What runs for a class's method or property; None for any other member."""
    if isinstance(member, staticmethod | classmethod):
        return member.__func__
    if isinstance(member, property | cached_property):
        return member.fget if isinstance(member, property) else member.func
    return member if isinstance(member, FunctionType) else None


def _holds_settings(value: Any) -> bool:
    """Any other object of a library's, such as a logger, may hold what differs by chance."""
    return isinstance(value, Namespace | SimpleNamespace) or type(value).__name__.endswith("Config")


def _users_module(name: str) -> ModuleType | None:
    """Import it, as its function is about to, unless it is a library's."""
    with suppress(ImportError, ValueError):
        spec = find_spec(name.partition(".")[0])
        folders = spec.submodule_search_locations if spec else None  # A package may have no file.
        where = spec.origin if spec and spec.has_location else next(iter(folders or ()), None)
        if where and not is_installed(where):
            return importlib.import_module(name)
    return None
