"""A run's progress and curves, in one notebook output that updates itself."""

import sys
import time
from typing import Any

from xlatrain.reporting.overview import as_text
from xlatrain.reporting.pages import render_panel
from xlatrain.reporting.run_state import RunState
from xlatrain.reporting.wording import describes_record

_SECONDS_BETWEEN_LINES = 60.0
_SECONDS_BETWEEN_DRAWINGS = 1.0
# A long history takes long to draw, and callbacks wait meanwhile.
_MOST_DRAWING_SHARE = 0.05


def in_notebook() -> bool:
    """Jupyter's, Colab's and Kaggle's shells have a kernel. IPython in a terminal has none."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class Panel:
    """A notebook output that shows a run, and redraws itself as the run goes on."""

    def __init__(self, run: RunState) -> None:
        from IPython.display import display

        self._run = run
        self._next_drawing = self._next_line = 0.0
        self._drawn = self._stage()
        self._handle = display(self._bundle(), raw=True, display_id=True)

    def refresh(self) -> None:
        began = time.monotonic()
        if began >= self._next_drawing or self._stage() != self._drawn:
            self._drawn = self._stage()
            self._handle.update(self._bundle(), raw=True)
            pause = (time.monotonic() - began) / _MOST_DRAWING_SHARE
            self._next_drawing = began + max(pause, _SECONDS_BETWEEN_DRAWINGS)

    def stands_for(self, line: str) -> bool:
        """Whether the panel replaces this line of the log.

        One record a minute is still printed, for logs that keep only a notebook's text.
        """
        if not describes_record(line):
            return False
        if time.monotonic() < self._next_line:
            return True
        self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
        return False

    def close(self) -> None:
        self._handle.update(self._bundle(), raw=True)

    def _stage(self) -> str | None:
        """Before the first record, a change is drawn at once: the next event may be minutes off."""
        activity = self._run.activity
        is_early = self._run.summary.get("steps") == self._run.summary.get("resumed_from_step")
        return activity if is_early and activity in ("loading", "compiling") else None

    def _bundle(self) -> dict[str, Any]:
        return {"text/html": render_panel(self._run), "text/plain": as_text(self._run)}
