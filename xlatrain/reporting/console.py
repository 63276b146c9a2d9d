"""Lines, with a progress bar in a terminal or a panel in a notebook."""

import os
import sys
from pathlib import Path
from typing import Any

from tqdm import tqdm

from xlatrain.reporting.notebook import Panel, in_notebook
from xlatrain.reporting.run_state import RunState
from xlatrain.worker.events import Event, Line, Loading, Notice, Output, Phase, Started, Stepped

_BAR = "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} {unit}, {remaining} left{postfix}"


class Console:
    """Shows a job's events to the user."""

    def __init__(self) -> None:
        self._bar: Any = None
        self._total: int | None = None
        self._unit = "steps"
        self._noticed: set[str] = set()
        self._is_counting = False
        self._is_live = sys.stderr.isatty() or in_notebook()
        self._panel: Panel | None = None

    def follow(self, run: RunState) -> None:
        """In a notebook, show this run's progress and curves in place of the bar."""
        if in_notebook():
            self._panel, self._is_live = Panel(run), False

    def count(self, total: int | None, unit: str) -> None:
        """Have the bar count `total` of these, in place of a run's steps."""
        self._total, self._unit = total, unit

    def __call__(self, event: Event) -> None:
        if self._panel:
            self._panel.refresh()
            if isinstance(event, Line) and self._panel.stands_for(event.text):
                return
        match event:
            case Line(text):
                self.print(text)
            case Output(text):
                self.print(text.removesuffix("\n"))
            case Notice(text) if text not in self._noticed:
                self._noticed.add(text)
                self.print(f"Note: {text}")
            case Loading(text):
                self._show_status(text)
            case Phase(0, "compiling" | None as name):
                self._show_phase(name)
            case Started(facts):
                self._total = facts["total_steps"]
                self._close_bar()
            case Stepped(step):
                self.advance(step)

    def print(self, text: str) -> None:
        encoding = sys.stdout.encoding or "utf-8"  # A model may answer in any script.
        try:
            tqdm.write(text.encode(encoding, "backslashreplace").decode(encoding), file=sys.stdout)
            sys.stdout.flush()
        except OSError:  # Ctrl-C also ends a `tee`, and the run has yet to save.
            with Path(os.devnull).open("wb") as nowhere:
                os.dup2(nowhere.fileno(), sys.stdout.fileno())

    def close(self) -> None:
        self._close_bar()
        if self._panel:
            self._panel.close()
            self._panel = None

    def _close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar, self._is_counting = None, False

    def _show_phase(self, name: str | None) -> None:
        if self._is_counting:
            self._bar.set_postfix_str(name or "")
        elif name:
            self._show_status(f"{name.capitalize()}...")

    def _show_status(self, text: str) -> None:
        if self._bar is None:
            self._bar = self._new_bar(bar_format="{desc}")
        self._bar.set_description_str(text)

    def advance(self, step: int) -> None:
        """The bar starts after the first steps, so that compiling is no part of the time left."""
        if not self._is_counting:
            self._close_bar()
            self._is_counting = True
            layout = _BAR if self._total else "{n_fmt} {unit}{postfix}"
            self._bar = self._new_bar(
                total=self._total, initial=step, unit=self._unit, bar_format=layout
            )
        self._bar.update(step - self._bar.n)

    def _new_bar(self, **options: Any) -> Any:
        return tqdm(leave=False, disable=not self._is_live, dynamic_ncols=True, **options)
