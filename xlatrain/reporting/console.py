"""Lines, with a progress bar in a terminal or a panel in a notebook."""

import os
import sys
from pathlib import Path
from typing import Any

from tqdm import tqdm

from xlatrain.launching.processes import Event
from xlatrain.reporting.notebook import Panel, in_notebook
from xlatrain.reporting.state import RunState

_BAR = "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} steps, {remaining} left{postfix}"


class Console:
    def __init__(self) -> None:
        self._bar: Any = None
        self._total: int | None = None
        self._noticed: set[str] = set()
        self._is_counting = False
        self._is_live = sys.stderr.isatty() or in_notebook()
        self._panel: Panel | None = None

    def follow(self, run: RunState) -> None:
        """In a notebook, show this run's progress and curves in place of the bar."""
        if in_notebook():
            self._panel, self._is_live = Panel(run), False

    def __call__(self, event: Event) -> None:
        if self._panel:
            self._panel.refresh()
            if event["kind"] == "line" and self._panel.stands_for(event["text"]):
                return
        match event["kind"]:
            case "line":
                self.print(event["text"])
            case "output":
                self.print(event["text"].removesuffix("\n"))
            case "notice" if event["text"] not in self._noticed:
                self._noticed.add(event["text"])
                self.print(f"Note: {event['text']}")
            case "loading":
                self._show_status(event["text"])
            case "phase" if event["core"] == 0 and event["name"] in ("compiling", None):
                self._show_phase(event["name"])
            case "started":
                self._total = event["facts"]["total_steps"]
                self._close_bar()
            case "stepped":
                self._advance(event["step"])

    def print(self, text: str) -> None:
        try:
            tqdm.write(text, file=sys.stdout)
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

    def _advance(self, step: int) -> None:
        """The bar starts after the first steps, so that compiling is no part of the time left."""
        if not self._is_counting:
            self._close_bar()
            self._is_counting = True
            layout = _BAR if self._total else "{n_fmt} steps{postfix}"
            self._bar = self._new_bar(total=self._total, initial=step, bar_format=layout)
        self._bar.update(step - self._bar.n)

    def _new_bar(self, **options: Any) -> Any:
        return tqdm(leave=False, disable=not self._is_live, dynamic_ncols=True, **options)
