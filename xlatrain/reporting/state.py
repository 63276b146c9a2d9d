"""All that is known of a run. Every file, page and display is drawn from this."""

from dataclasses import dataclass, field
from typing import Any

from xlatrain.launching.processes import Event
from xlatrain.reporting.findings import find
from xlatrain.runs.folder import FORMAT

_MOST_NOTES = 50
_OF_STEPS = ("replayed", "warm_seconds", "training_compiles", "fallbacks", "step_flops", "notes")


@dataclass
class RunState:
    location: str
    recipe_text: str = ""
    # Besides the three that summary.json may hold, its status can be "running" or "dead".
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
        match event["kind"]:
            case "started":
                self.summary = {
                    "format": FORMAT,
                    "steps": event["facts"]["resumed_from_step"],
                    "examples_per_second": None,
                    "compiles": None,
                    "metrics": {},
                    **self.summary,
                    **event["facts"],
                }
                self.add(event["records"])
            case "stepped":
                self.summary["steps"] = event["step"]
                if event.get("amends"):
                    self.records.pop()
                self.add(event["records"])
            case "measured":
                self._learn(event["totals"])
            case "notice" if event["text"] not in self.summary["notes"]:
                self.summary["notes"] = [*self.summary["notes"], event["text"]][:_MOST_NOTES]
            case "loading":
                self.activity = event["text"]
            case "phase" if event["core"] == 0:
                self.activity = event["name"] or "training"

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
