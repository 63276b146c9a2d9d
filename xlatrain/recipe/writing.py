"""Writes a recipe as plain values, or as YAML that reads back the same."""

import math
import numbers
import os
import re
from typing import Any

import yaml

from xlatrain.recipe.lookup import is_builtin
from xlatrain.recipe.python_objects import is_writable, stand_in
from xlatrain.recipe.reading import TUPLE_TAG, meaning
from xlatrain.recipe.schema import Recipe, Section

_TEXT_TAG = "tag:yaml.org,2002:str"


def to_plain(recipe: Recipe) -> dict[str, Any]:
    """Every key, with defaults filled in, as dicts, lists and scalars."""
    return _plain(recipe, keep_tuples=False)


def to_yaml(recipe: Recipe) -> str:
    keys = _plain(recipe, keep_tuples=True)
    if not is_builtin(recipe.model.name):  # It may have its own, which a name would override.
        for key, section in (("loss", recipe.loss), ("optimizer", recipe.optimizer)):
            if section and "name" not in section.model_fields_set:
                del keys[key]["name"]
    return yaml.dump(keys, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=math.inf)


def _plain(value: Any, keep_tuples: bool, depth: int = 0) -> Any:
    def inner(item: Any) -> Any:
        return _plain(item, keep_tuples, depth + 1)

    if isinstance(value, Section):
        keys = dict(value)
        if not isinstance(keys.get("name", ""), str):  # Data may be a list, and a long one.
            keys["name"] = stand_in(keys["name"])
        # Only a user's code can tell a tuple from a list.
        return {k: inner(list(v) if type(v) is tuple else v) for k, v in keys.items()}
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str | os.PathLike):
        return str.__str__(os.fsdecode(value))
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if is_writable(value, depth):
        if not isinstance(value, dict):
            return (type(value) if keep_tuples else list)(map(inner, value))
        if all(type(name) in (str, int, float) for name in value):
            return {name: inner(item) for name, item in value.items()}
    return stand_in(value)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.Node:
        is_safe = meaning(text) == text and re.fullmatch(r"[\w/<][\w/<>:.*@ -]*", text)
        return self.represent_scalar(_TEXT_TAG, text, style=None if is_safe else '"')

    def represent_tuple(self, items: tuple[Any, ...]) -> yaml.Node:
        if all(type(item) in (int, float) and abs(item) < math.inf for item in items):
            return self.represent_scalar(_TEXT_TAG, repr(items))
        return self.represent_sequence(TUPLE_TAG, items)


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_representer(tuple, _Dumper.represent_tuple)
