"""The text that stands for a Python object in a saved recipe."""

import inspect

PREFIX = "<python: "


def stand_in(thing: object) -> str:
    """The same text in every process: no address, and nothing read from the object's contents."""
    named = thing if inspect.isclass(thing) or inspect.isroutine(thing) else type(thing)
    module = getattr(named, "__module__", None) or "builtins"
    return f"{PREFIX}{module}.{named.__qualname__}>"


def refuse_stand_in(text: str) -> None:
    if text.startswith(PREFIX):
        raise ValueError(
            f"this run was given Python objects, which a file cannot hold ({text}). "
            "Pass them again from Python, or name them as module:attribute."
        )
