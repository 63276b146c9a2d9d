"""Where a core's time goes."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

# Only a GRPO run has these.
SAMPLING = ("generating", "scoring")
# The first three are waiting for data, work on the host, and waiting for the device.
TRAINING = ("data", "host", "device", *SAMPLING)


class Clock:
    """Adds up a worker's seconds by activity.

    Time belongs to the innermost activity. `seconds` survives a restart in the checkpoint.
    """

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._activity, self._since = "starting", time.perf_counter()

    @contextmanager
    def during(self, activity: str) -> Iterator[None]:
        outer = self._switch(activity)
        try:
            yield
        finally:
            self._switch(outer)

    @contextmanager
    def waiting_for(self, what: str) -> Iterator[None]:
        """A wait counts by itself only in training; in evaluation, say, it is evaluation."""
        with self.during(what if self._activity in TRAINING else self._activity):
            yield

    def credit(self, activity: str, seconds: float) -> None:
        """Move time already spent in the current activity to another."""
        seconds = min(seconds, time.perf_counter() - self._since)
        self.seconds[activity] += seconds
        self._since += seconds

    def training_seconds(self) -> float:
        self._switch(self._activity)
        return sum(self.seconds.get(activity, 0.0) for activity in TRAINING)

    def _switch(self, activity: str) -> str:
        now, previous = time.perf_counter(), self._activity
        self.seconds[previous] += now - self._since
        self._activity, self._since = activity, now
        return previous
