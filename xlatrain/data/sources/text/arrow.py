"""Removes the nulls that Arrow adds: it gives each object of a column all the keys that any has."""

import json
from typing import Any


def without_added_nulls(value: Any, kind: Any, is_decoded: bool = True) -> Any:
    """A value of the Arrow type `kind`. A part of Arrow's JSON type has only its own nulls.

    `datasets` has decoded such parts, and pyarrow has not.
    """
    if isinstance(value, dict) and hasattr(kind, "fields"):
        kinds = {field.name: field.type for field in kind.fields}
        present = ((key, item) for key, item in value.items() if item is not None)
        return {key: without_added_nulls(item, kinds.get(key), is_decoded) for key, item in present}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [without_added_nulls(item, kind.value_type, is_decoded) for item in value]
    is_json = getattr(kind, "extension_name", None) == "arrow.json"
    return json.loads(value) if is_json and not is_decoded and value is not None else value


def as_before_arrow(fields: dict[str, Any]) -> dict[str, Any]:
    """A line of JSON without its objects' null keys, if it has one that only Arrow would write."""
    if not _has_added_null(fields):
        return fields
    return {name: _without_nulls(value) for name, value in fields.items()}


def _has_added_null(value: Any) -> bool:
    """A user calls no tool, and a tool's parameter is described by an object."""
    if isinstance(value, list):
        return any(_has_added_null(item) for item in value if isinstance(item, dict))
    if not isinstance(value, dict):
        return False
    if "role" in value:
        return value["role"] in ("user", "system", "tool") and value.get("tool_calls", []) is None
    properties = value.get("properties")
    is_padded = isinstance(properties, dict) and None in properties.values()
    return is_padded or any(map(_has_added_null, value.values()))


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
