"""A run's recipe.yaml, metrics.jsonl and summary.json, written from its events."""

from typing import Any

from xlatrain.launching.processes import Event
from xlatrain.runs.folder import RunFolder
from xlatrain.runs.metrics_log import MetricsLog

SUMMARY, RECIPE = "summary.json", "recipe.yaml"
_FORMAT = 1


class RunFiles:
    """Writes nothing until the cores have started, so a refused recipe leaves a run untouched."""

    def __init__(self, folder: RunFolder, recipe_text: str) -> None:
        self._folder, self._recipe_text = folder, recipe_text
        self._log = MetricsLog(folder)
        self.summary: dict[str, Any] = {}
        self.records: list[dict[str, Any]] = []

    def __call__(self, event: Event) -> None:
        if event["kind"] == "started":
            self.records = list(event["records"])
            self.summary = {
                "format": _FORMAT,
                "status": "running",
                "steps": event["facts"]["resumed_from_step"],
                "examples_per_second": None,
                "compiles": None,
                "metrics": {},
                **event["facts"],
            }
            self._folder.write_text(RECIPE, self._recipe_text)
            self._log.reset(self.records)
            self._folder.remove(SUMMARY)  # It told of an end that is no longer the run's.
        elif event["kind"] == "stepped":
            self.summary["steps"] = event["step"]
            if event["records"]:
                self.records += event["records"]
                self._log.append(event["records"])

    def close(self, **outcome: Any) -> None:
        if self.summary:
            self.summary |= outcome
            self._log.close()
            self._folder.write_json(SUMMARY, self.summary)
