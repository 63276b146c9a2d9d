"""Making a value once in a process, for cores that are threads and only read it."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class SharedValues:
    """What a process's cores have made, by the order in which they asked. A copy starts empty."""

    def __init__(self) -> None:
        # One for each value. A core that makes a later one may wait for the lock on the global
        # generators, which a slower core holds while it asks for an earlier one.
        self.locks: dict[int, threading.Lock] = {}
        self.values: dict[int, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedValues, ()


class Once:
    """One core's access to `SharedValues`. All must make the same calls in the same order."""

    def __init__(self, shared: SharedValues) -> None:
        self._shared, self._calls = shared, 0
        # While it is, the process's other cores may be waiting for it, and cannot be met.
        self.is_making = False

    def __call__(self, make: Callable[[], T]) -> T:
        """Give what the first core to get here made."""
        self._calls += 1
        with self._shared.locks.setdefault(self._calls, threading.Lock()):
            if self._calls not in self._shared.values:
                self.is_making = True
                try:
                    self._shared.values[self._calls] = make()
                finally:
                    self.is_making = False
            return self._shared.values[self._calls]

    def forget(self) -> None:
        """Let go of the values so far, once every core has got this far."""
        for call in range(1, self._calls + 1):
            self._shared.values.pop(call, None)
