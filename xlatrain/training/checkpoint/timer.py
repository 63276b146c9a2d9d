"""When a checkpoint is due: by `checkpoint.every_steps` and by `checkpoint.every_minutes`."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal


class SaveTimer:
    """All cores agree on what is due by steps. What is due by the clock, one must ask for."""

    # With `every_steps: auto`, a save comes at a multiple of so many steps. But the run first
    # trains for so many seconds, and for so many times as long as the last save held it up.
    _AUTO_STEPS, _AUTO_SECONDS, _AUTO_RATIO = 500, 30, 20

    def __init__(
        self, steps: int | Literal["auto"] | None, minutes: float | None, step: int
    ) -> None:
        self._is_auto, self._minutes = steps == "auto", minutes
        self.every_steps = self._AUTO_STEPS if steps == "auto" else steps
        self._saved_step, self._saved_at, self._pause = step, time.monotonic(), 0.0

    def is_due_by_steps(self, step: int) -> bool:
        return self._is_at_a_multiple(step) and not self._is_auto

    def is_due_by_clock(self, step: int, decides_auto: bool) -> bool:
        seconds = time.monotonic() - self._saved_at
        is_due = self._minutes is not None and seconds > 60 * self._minutes
        if self._is_auto and decides_auto and self._is_at_a_multiple(step):
            is_due |= seconds > max(self._AUTO_SECONDS, self._AUTO_RATIO * self._pause)
        return is_due and step > self._saved_step

    @contextmanager
    def saving(self, step: int) -> Iterator[None]:
        """Time a save, and count anew from its end."""
        began = time.monotonic()
        yield
        self._saved_step, self._saved_at = step, time.monotonic()
        self._pause = self._saved_at - began

    def _is_at_a_multiple(self, step: int) -> bool:
        return self.every_steps is not None and step % self.every_steps == 0
