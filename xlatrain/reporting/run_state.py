"""All that is known of a run. Every file, page and display is drawn from this."""

from dataclasses import dataclass, field
from typing import Any

from xlatrain.reporting.findings import find
from xlatrain.runs.folder import FORMAT
from xlatrain.worker.events import (
    Answered,
    Completed,
    Event,
    Loading,
    Measured,
    Notice,
    Phase,
    Started,
    Stepped,
)

_MOST_NOTES = 50
_OF_STEPS = ("replayed", "warm_seconds", "training_compiles", "fallbacks", "step_flops", "notes")


@dataclass
class RunState:
    """A run's summary and records, kept up to date from its events or read from its folder."""

    location: str
    recipe_text: str = ""
    # Besides those that summary.json may hold, its status can be "running" or "dead".
    summary: dict[str, Any] = field(default_factory=lambda: {"status": "running", "notes": []})
    records: list[dict[str, Any]] = field(default_factory=list)
    # The newest value of each of the records' keys.
    latest: dict[str, Any] = field(default_factory=dict)
    # What a running run is doing.
    activity: str = "starting"
    # How the run ended before it was resumed.
    earlier_summary: dict[str, Any] = field(default_factory=dict)

    @property
    def has_started(self) -> bool:
        return "steps" in self.summary

    def update(self, event: Event) -> None:
        match event:
            case Started(facts, records):
                self.summary = {
                    "format": FORMAT,
                    "steps": facts["resumed_from_step"],
                    "examples_per_second": None,
                    "compiles": None,
                    "metrics": {},
                    **self.summary,
                    **facts,
                }
                self.add(records)
            case Stepped(step, records, amends):
                self.summary["steps"] = step
                if amends:
                    self.records.pop()
                self.add(records)
            case Answered(rounds):
                self.summary["answers"] = rounds
            case Completed(shown):
                self.summary["completions"] = shown
            case Measured(totals):
                self._learn(totals)
            case Notice(text) if text not in self.summary["notes"]:
                self.summary["notes"] = [*self.summary["notes"], text][:_MOST_NOTES]
            case Loading(text):
                self.activity = text
            case Phase(0, name):
                self.activity = name or "training"

    def add(self, records: list[dict[str, Any]]) -> None:
        self.records += records
        for record in records:
            self.latest |= record

    def end(self, **outcome: Any) -> None:
        # A finished run that is run again takes no step, and so measures none of this.
        if self.earlier_summary.get("steps", -1) == outcome.get("steps"):
            outcome |= {key: v for key, v in self.earlier_summary.items() if key in _OF_STEPS}
        self._learn(outcome)

    def _learn(self, facts: dict[str, Any]) -> None:
        self.summary |= facts
        self.summary["findings"] = find(self.summary)
