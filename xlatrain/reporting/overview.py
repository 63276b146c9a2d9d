"""A run in a few labelled lines, for `status`, the notebook's panel and the report alike."""

import time
from statistics import fmean
from typing import Any

from xlatrain.reporting.run_state import RunState
from xlatrain.reporting.wording import (
    describe_bytes,
    describe_duration,
    describe_metrics,
    describe_speed,
)


def overview(run: RunState) -> dict[str, str]:
    summary = run.summary
    lines = {
        "Status": _status(run),
        "Progress": _progress(run),
        "Hardware": _hardware(summary),
        "Metrics": describe_metrics(summary.get("metrics") or run.latest),
        "Speed": ", ".join(describe_speed(_speed(run))),
        "Memory": _memory(run.latest),
        "Time": ", ".join(
            f"{activity} {describe_duration(seconds)} ({share:.0%})"
            for activity, seconds, share in time_spent(run)
        ),
    }
    return {label: text for label, text in lines.items() if text}


def remarks(run: RunState) -> list[tuple[str, str]]:
    summary = run.summary
    return [
        *([("Error", summary["error"])] if summary.get("error") else []),
        *(("Finding", finding["text"]) for finding in summary.get("findings", [])),
        *(("Note", text) for text in summary.get("notes", [])),
    ]


def as_text(run: RunState) -> str:
    lines = [("Run", run.location), *overview(run).items(), *remarks(run)]
    return "\n".join(f"{label:<10}{text}".replace("\n", "\n" + " " * 10) for label, text in lines)


def time_spent(run: RunState) -> list[tuple[str, float, float]]:
    """Each activity that took a hundredth of the time or more, with its seconds and its share."""
    seconds = run.summary.get("seconds", {})
    total = sum(seconds.values())
    longest_first = sorted(seconds.items(), key=lambda pair: -pair[1])
    return [(name, spent, spent / total) for name, spent in longest_first if spent > total / 100]


def _speed(run: RunState) -> dict[str, Any]:
    """The latest record's speeds, or the whole run's once it has ended."""
    if not (speed := run.summary.get("examples_per_second")):
        return run.latest
    whole = {"examples_per_second": speed}
    for name in run.latest.keys() & {"tokens_per_second", "peak_flops_share"}:
        each = fmean(r[name] / r["examples_per_second"] for r in run.records if name in r)
        whole[name] = speed * each
    return whole


def _status(run: RunState) -> str:
    status, holder = run.summary["status"], run.summary.get("holder")
    text = {
        "running": f"running: {run.activity}",
        "dead": "dead: its process ended without a word. Train with this output_dir to resume",
    }.get(status, status)
    if holder:
        age = describe_duration(max(time.time() - holder.renewed, 0))
        text += f" (pid {holder.pid} on {holder.host}, last seen {age} ago)"
    return text


def _progress(run: RunState) -> str:
    if not run.has_started:
        return ""
    summary = run.summary
    text = f"step {summary['steps']:,}"
    if total := summary.get("total_steps"):
        text += f" of {total:,}"
    if "epoch" in run.latest:
        text += f", epoch {run.latest['epoch']}"
    if start := summary.get("resumed_from_step"):
        text += f", resumed from step {start:,}"
    if summary["status"] == "running" and (left := run.latest.get("left_seconds")):
        text += f", {describe_duration(left)} left"
    return text


def _hardware(summary: dict[str, Any]) -> str:
    if not summary.keys() >= {"cores", "device", "global_batch_size", "parameters"}:
        return ""
    cores = summary["cores"]
    return (
        f"{cores} {summary['device'].upper()} core{'s' * (cores > 1)}, global batch "
        f"{summary['global_batch_size']:,}, {summary['parameters']:,} parameters"
    )


def _memory(latest: dict[str, Any]) -> str:
    sizes = {name: describe_bytes(v) for name, v in latest.items() if name.endswith("_bytes") and v}
    parts = []
    if "device_peak_bytes" in sizes:
        parts.append(f"device peak {sizes['device_peak_bytes']} of {sizes['device_limit_bytes']}")
    if "host_free_bytes" in sizes:
        parts.append(f"host {sizes['host_memory_bytes']} ({sizes['host_free_bytes']} free)")
    return ", ".join(parts)
