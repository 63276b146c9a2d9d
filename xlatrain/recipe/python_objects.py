"""The text that stands for a Python object in a saved recipe."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from pydantic import BaseModel

from xlatrain.errors import InputError
from xlatrain.recipe.reading import MAX_DEPTH, MAX_VALUES, KeyPath

PREFIX = "<python: "


def stand_in(thing: object) -> str:
    """Such as `<python: nets.Net>`: the object's name or its type's, alike in every process."""
    named = thing if inspect.isclass(thing) or inspect.isroutine(thing) else type(thing)
    module = getattr(named, "__module__", None) or "builtins"
    return f"{PREFIX}{module}.{named.__qualname__}>"


@dataclass(frozen=True)
class Lost:
    """Takes the place of a stored recipe's object, which only some uses of the run need."""

    path: KeyPath
    text: str

    @property
    def problem(self) -> str:
        return (
            f"this run was given Python objects, which a file cannot hold ({self.text}). "
            "Pass them again from Python, or name them as module:attribute."
        )

    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        key = ".".join(part for part in self.path if isinstance(part, str))
        raise InputError(f"{key}: {self.problem}")


def lost_objects(value: Any, path: KeyPath = ()) -> Iterator[Lost]:
    """A `Lost` for each stand-in among a recipe's unvalidated keys."""
    are_examples = path == ("data", "name") or (path == ("data",) and type(value) is not dict)
    if isinstance(value, str) and value.startswith(PREFIX):
        yield Lost(path, value)
    elif is_writable(value, len(path)) and not are_examples:
        for part, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from lost_objects(item, (*path, part))


def is_writable(value: Any, depth: int) -> bool:
    """Whether it is a container that a recipe's file can hold."""
    return type(value) in (dict, list, tuple) and len(value) <= MAX_VALUES and depth < MAX_DEPTH


def refuse_lost(value: Any) -> None:
    """Raises InputError if these parts of a recipe hold a `Lost`."""
    if isinstance(value, Lost):
        value()
    elif isinstance(value, BaseModel):
        refuse_lost(dict(value))
    elif type(value) in (dict, list, tuple):
        for item in value.values() if isinstance(value, dict) else value:
            refuse_lost(item)
