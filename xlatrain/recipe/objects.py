"""The text that stands for a Python object in a saved recipe."""

import inspect
from dataclasses import dataclass
from typing import Any, NoReturn

from pydantic import BaseModel

from xlatrain.errors import InputError

PREFIX = "<python: "


def stand_in(thing: object) -> str:
    """The same text in every process: no address, and nothing read from the object's contents."""
    named = thing if inspect.isclass(thing) or inspect.isroutine(thing) else type(thing)
    module = getattr(named, "__module__", None) or "builtins"
    return f"{PREFIX}{module}.{named.__qualname__}>"


def refuse_stand_in(text: str) -> None:
    if text.startswith(PREFIX):
        raise ValueError(_cannot_hold(text))


@dataclass(frozen=True)
class Lost:
    """Takes the place of a stored recipe's object, which only some uses of the run need."""

    key: str
    text: str

    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError(f"{self.key}: {_cannot_hold(self.text)}")


def with_lost_objects(value: Any, key: str = "") -> Any:
    """A stored recipe's keys, with a `Lost` for each stand-in."""
    if isinstance(value, str) and value.startswith(PREFIX):
        return Lost(key, value)
    if type(value) is dict:
        return {k: with_lost_objects(v, f"{key}.{k}".lstrip(".")) for k, v in value.items()}
    if type(value) in (list, tuple) and key not in ("data", "data.name"):  # Those are examples.
        return type(value)(with_lost_objects(item, key) for item in value)
    return value


def refuse_lost(value: Any) -> None:
    """Raises InputError if these parts of a recipe hold a `Lost`."""
    if isinstance(value, Lost):
        value()
    elif isinstance(value, BaseModel):
        refuse_lost(dict(value))
    elif type(value) in (dict, list, tuple):
        for item in value.values() if isinstance(value, dict) else value:
            refuse_lost(item)


def _cannot_hold(text: str) -> str:
    return (
        f"this run was given Python objects, which a file cannot hold ({text}). "
        "Pass them again from Python, or name them as module:attribute."
    )
