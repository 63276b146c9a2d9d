"""Where a reader stands in a stream, in a form that a checkpoint's JSON can hold."""

import base64
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

_CONTAINERS = {"list": list, "tuple": tuple, "set": set}


class IteratorState(NamedTuple):
    """A reader has given `read` examples of its shard.

    To go on, it loads `saved`, the iterable's own `state_dict`, if there is one. It then skips the
    examples from `saved_at` up to `read`.
    """

    read: int = 0
    saved: Any = None
    saved_at: int = 0


def iterator_state_at(read: int, iterable: Any) -> IteratorState:
    if not has_state(iterable):
        return IteratorState(read)
    try:
        state = _plain(iterable.state_dict())
    except _NotPlain:
        return IteratorState(read)
    return IteratorState(read, state, read - getattr(iterable, "past_state", 0))


def has_state(iterable: Any) -> bool:
    return hasattr(iterable, "state_dict") and hasattr(iterable, "load_state_dict")


class _NotPlain(Exception):
    """The state holds an object, which only a pickle could keep."""


def _plain(value: Any) -> Any:
    """A copy in JSON's values. Numbers and text stand for themselves; all else is `[kind, ...]`."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Mapping):
        return ["dict", [[_plain(key), _plain(item)] for key, item in value.items()]]
    if type(value) in _CONTAINERS.values():
        return [type(value).__name__, list(map(_plain, value))]
    if isinstance(value, deque):
        return ["deque", list(map(_plain, value)), value.maxlen]
    if isinstance(value, bytes):
        return ["bytes", base64.b64encode(value).decode()]
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufcSU":
        return ["array", value.dtype.str, list(value.shape), _plain(value.tobytes())]
    if isinstance(value, torch.Tensor) and value.dtype != torch.bfloat16:
        return ["tensor", _plain(value.numpy(force=True))]
    raise _NotPlain


def plain_to_state(plain: Any) -> Any:
    match plain:
        case ["dict", pairs]:
            return {plain_to_state(key): plain_to_state(item) for key, item in pairs}
        case ["deque", items, most]:
            return deque(map(plain_to_state, items), most)
        case ["bytes", text]:
            return base64.b64decode(text)
        case ["array", dtype, shape, content]:
            return np.frombuffer(plain_to_state(content), dtype).reshape(shape).copy()
        case ["tensor", array]:
            return torch.from_numpy(plain_to_state(array))
        case [kind, items]:
            return _CONTAINERS[kind](map(plain_to_state, items))
    return plain
