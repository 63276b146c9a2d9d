"""A run's state, read from its folder by another process. Nothing is written or locked."""

import json
from contextlib import suppress
from typing import Any

from xlatrain.errors import InputError
from xlatrain.reporting.run_state import RunState
from xlatrain.runs.folder import (
    FORMAT,
    LIVE,
    MARKER,
    METRICS,
    RECIPE,
    SUMMARY,
    RunFolder,
    refuse_newer,
)
from xlatrain.runs.lease import Holder


def read_run(location: str, with_history: bool = True) -> RunState:
    """Read a live, finished or dead run. Without history, a live one costs one small read."""
    folder = RunFolder(location)
    run = RunState(folder.location)
    # Before the summary: a run that ends writes that first, and then removes this.
    live = _read_live(folder)
    is_alive = bool(live) and live["holder"].refusal(folder) is not None
    if with_history or not is_alive:
        run.recipe_text = _read_text(folder, RECIPE)
        run.add(_read_records(folder))
    if is_alive:
        run.summary, run.activity = live["summary"], live["activity"]
        run.summary |= {"status": "running", "holder": live["holder"]}
        run.latest |= live["latest"]
    elif summary := _read_summary(folder):
        run.summary = summary
    elif live or run.records or folder.exists(MARKER):
        run.summary = live.get("summary", {}) | {"status": "dead", "holder": live.get("holder")}
    else:
        raise InputError(
            f"{folder.location} is not a run's folder. Name the one that holds its {RECIPE}."
        )
    if run.records:
        run.summary["steps"] = max(run.summary.get("steps", 0), run.latest["step"])
    return run


def _read_live(folder: RunFolder) -> dict[str, Any]:
    for _ in range(3):  # It is written in place, so one read may meet a write.
        if not (text := _read_text(folder, LIVE)):
            break
        with suppress(ValueError, KeyError, TypeError):
            live = json.loads(text)
            return live | {"holder": Holder(**live["holder"])}
    return {}


def _read_summary(folder: RunFolder) -> dict[str, Any]:
    if not (text := _read_text(folder, SUMMARY)):
        return {}
    with suppress(ValueError):
        summary = json.loads(text)
        if isinstance(summary, dict) and "status" in summary:
            refuse_newer(summary.get("format"), FORMAT, folder.locate(SUMMARY))
            return summary
    raise InputError(f"{folder.locate(SUMMARY)} is damaged. Remove it to see the rest of the run.")


def _read_records(folder: RunFolder) -> list[dict[str, Any]]:
    records = []
    for line in _read_text(folder, METRICS).splitlines():
        with suppress(ValueError):  # The last line may be half written.
            record = json.loads(line)
            if isinstance(record, dict) and isinstance(record.get("step"), int):
                records.append({k: v for k, v in record.items() if isinstance(v, int | float)})
    return records


def _read_text(folder: RunFolder, name: str) -> str:
    try:
        return folder.read_bytes(name).decode("utf-8-sig", errors="replace")
    except FileNotFoundError:
        return ""
