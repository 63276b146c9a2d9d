"""A recipe before validation: its keys, where each came from, and how overrides change them."""

import inspect
from typing import Any

from xlatrain.errors import InputError
from xlatrain.recipe import names
from xlatrain.recipe.lookup import is_builtin
from xlatrain.recipe.reading import KeyPath, is_null, meaning
from xlatrain.recipe.rules import RIVALS, SCOPES
from xlatrain.recipe.schema import Named, Section, all_keys, section_in

_SECTIONS = {path: section_in(field.annotation) for path, field in all_keys()}
_NAMED = ("model", "data", "loss", "optimizer", "schedule", "objective", "step")


def key_path(dotted: str) -> KeyPath:
    return tuple(int(part) if part.isdecimal() else part for part in dotted.split("."))


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def without_indices(path: KeyPath) -> tuple[str, ...]:
    """A path as the schema has it: with no place in a list, and no optimizer's name."""
    path = path[:1] + path[2:] if path[:1] == ("optimizers",) else path
    return tuple(part for part in path if isinstance(part, str))


class Draft:
    """A recipe's unvalidated keys, with the file line or the override that set each.

    A change copies the containers on its path, so the caller's are never altered.
    """

    def __init__(self, keys: dict[str, Any], origins: dict[KeyPath, str]) -> None:
        self.keys = dict(keys)
        self.origins = origins
        self.overridden: list[KeyPath] = []
        if "num_epochs" in self.keys:  # The name in PyTorch/XLA's tutorials.
            self.origins["epochs",] = self.origin(("num_epochs",))
            if "epochs" in self.keys:
                raise InputError(self.message(("epochs",), "set epochs or num_epochs, not both."))
            self.keys["epochs"] = self.keys.pop("num_epochs")
        self._first_names = {section: self._name(section) for section in _NAMED}

    def origin(self, path: KeyPath) -> str:
        known = (path[:end] for end in range(len(path), -1, -1) if path[:end] in self.origins)
        return self.origins.get(next(known, ()), "")

    def message(self, path: KeyPath, problem: str, origin: str | None = None) -> str:
        where = self.origin(path) if origin is None else origin
        return ": ".join(filter(None, [where, dotted(path), problem]))

    def is_overridden(self, path: KeyPath) -> bool:
        return any(a[: len(path)] == path or path[: len(a)] == a for a in self.overridden)

    def get(self, path: KeyPath) -> Any:
        value: Any = self.keys
        for end, part in enumerate(path):
            value = _opened(value, path[:end])
            value = value.get(part) if isinstance(value, dict) else None
        return value

    def put(self, path: KeyPath, value: Any) -> None:
        self.keys = _replaced(self.keys, path, value)

    def override(self, path: KeyPath, value: Any, origin: str) -> None:
        """Set a key. A section's mapping, or its `args`, merges into what is there."""
        path = ("epochs",) if path == ("num_epochs",) else path
        keys = _spelled_out(value, path)
        if _merges(path) and not is_null(value) and isinstance(keys, dict):
            for name, item in keys.items():
                self.override((*path, name), item, origin)
            if keys or isinstance(self.get(path), dict) or dotted(path) in _NAMED:
                return
        try:
            self.put(path, value)
        except InputError as error:
            raise InputError(self.message(path, str(error), origin)) from None
        self.overridden.append(path)
        self.origins = {at: text for at, text in self.origins.items() if at[: len(path)] != path}
        for end in range(1, len(path) + 1):
            self.origins.setdefault(path[:end], origin)

    def drop_displaced(self) -> None:
        """Remove the original keys that the overrides have left with no meaning."""
        for pair in RIVALS:
            for winner, loser in (pair, pair[::-1]):
                if self._is_chosen(winner):
                    self._drop(loser)
        if self.is_overridden(("data",)) and is_null(self.get(("data", "folds"))):
            self._drop("data.fold")
        if self.is_overridden(("optimizers",)) and self.get(("optimizers",)):
            self._drop("optimizer")
        if self.is_overridden(("parallel",)):
            is_replicas = str(self.get(("parallel",))).strip().lower() == "replicas"
            for key in ("mesh", "sharding") if is_replicas else ("reduce_dtype",):
                self._drop(key)
        for section, before in self._first_names.items():
            name = self._name(section)
            if name is before or (isinstance(name, str) and type(before) is str and name == before):
                continue
            for scope in SCOPES:
                if scope.section == section and not scope.covers(name):
                    self._drop(scope.key)
            if _family(name) != _family(before):
                self._drop(f"{section}.args")
                if section == "model":
                    self._drop("model.pretrained")
            if section == "data":
                self._drop("data.url")  # It leads to the other data set's files.

    def _is_chosen(self, key: str) -> bool:
        # loss.label_smoothing alone is no choice of a loss over the file's objective.
        path = (key, "name") if key in _NAMED else key_path(key)
        value = self.get(path)
        is_off = is_null(value) or (meaning(value) if isinstance(value, str) else value) is False
        return self.is_overridden(path) and not is_off

    def _drop(self, key: str) -> None:
        path = key_path(key)
        if self.get(path) is not None and not self.is_overridden(path):
            self.put(path, None)

    def _name(self, key: str) -> Any:
        if key == "loss" and not is_null(self.keys.get("objective")):
            return None
        section: Any = _SECTIONS[key,]
        name = self.get((key, "name"))
        name = section.model_fields["name"].default if is_null(name) else name
        return names.canonical(name.strip(), section.builtins) if isinstance(name, str) else name


def _family(name: object) -> object:
    """Names of one family may take the same `args`."""
    if not is_builtin(name):
        return isinstance(name, str) or inspect.isclass(name) or inspect.isroutine(name)
    if name in names.TORCHVISION_MODELS:
        return "torchvision"
    if names.is_timm(name):
        return "timm"
    if name in names.HF_MODELS:
        return "huggingface"
    return "adam" if name == "adamw" else name


def _section(path: KeyPath) -> type[Section] | None:
    return _SECTIONS.get(without_indices(path))


def _merges(path: KeyPath) -> bool:
    is_list = path == ("callbacks",) or (path[-1] == "groups" and _section(path) is not None)
    return (path[-1] == "args" or _section(path) is not None) and not is_list


def _spelled_out(value: Any, path: KeyPath) -> Any:
    if isinstance(value, Section):
        return {name: getattr(value, name) for name in value.model_fields_set}
    section = _section(path)
    return section.spelled_out(value) if section and issubclass(section, Named) else value


def _opened(value: Any, path: KeyPath) -> Any:
    """The container that `value` stands for, so that a key can be read or set in it."""
    if is_null(value):
        return {}
    if isinstance(value, list | tuple) and path != ("data",):
        return value
    value = _spelled_out(value, path)
    is_switch = _section(path) and isinstance(value, bool | str)
    return {} if is_switch else value


def _replaced(container: Any, path: KeyPath, value: Any, depth: int = 0) -> Any:
    if depth == len(path):
        return value
    part, parent = path[depth], dotted(path[:depth])
    container = _opened(container, path[:depth])
    if isinstance(container, dict):
        return container | {part: _replaced(container.get(part), path, value, depth + 1)}
    if not isinstance(container, list | tuple):
        raise InputError(f"{parent} is a single value, with no keys inside it.")
    if not isinstance(part, int) or part >= len(container):
        raise InputError(f"{parent} is a list of {len(container)}. Pick an item by number, from 0.")
    items = list(container)
    items[part] = _replaced(items[part], path, value, depth + 1)
    return tuple(items) if isinstance(container, tuple) else items
