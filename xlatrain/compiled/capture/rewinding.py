"""Running a module's `forward` again from the Python state that it first ran in."""

import operator
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import nn

# Its parameters, buffers, children and hooks.
_MODULES_OWN = frozenset(vars(nn.Module()))


class Moment:
    """The attributes of a module and its children as they are now, and the host's generators.

    Lists and dicts among the attributes are included. Unlike a `Snapshot`, it follows nothing
    further and copies no tensor, so it is cheap enough for every call of every layer.
    """

    def __init__(self, module: nn.Module) -> None:
        holders: list[Any] = [vars(part) for part in module.modules()]
        holders += [
            value
            for attributes in holders
            for name, value in attributes.items()
            if type(value) in (list, dict) and name not in _MODULES_OWN
        ]
        self._contents = [(holder, holder.copy()) for holder in holders]
        self._generators = random.getstate(), np.random.get_state()

    @contextmanager
    def again(self) -> Iterator[None]:
        """Restore the saved state inside the block, and the present state after it."""
        contents = [(holder, holder.copy()) for holder, _ in self._contents]
        generators = random.getstate(), np.random.get_state()
        _restore(self._contents, self._generators)
        try:
            yield
        finally:
            _restore(contents, generators)


def _restore(contents: list[tuple[Any, Any]], generators: tuple[Any, Any]) -> None:
    random.setstate(generators[0])
    np.random.set_state(generators[1])
    for holder, old in contents:
        # One that is unchanged is left alone, as another thread may be reading it.
        now, before = _items(holder), _items(old)
        if len(now) != len(before) or any(map(operator.is_not, now, before)):
            holder.clear()
            (holder.update if isinstance(holder, dict) else holder.extend)(old)


def _items(holder: Any) -> list[Any]:
    return [*holder, *holder.values()] if isinstance(holder, dict) else holder
