"""What slowed a run, from its summary."""

from collections.abc import Iterator
from typing import Any

from xlatrain.reporting.wording import describe_duration

_STARVED_SHARE, _STARVED_SECONDS = 0.25, 2.0
# A replayed step is one program for each bucket. A traced one runs in several parts.
_MOST_PROGRAMS, _MOST_PROGRAMS_IF_TRACED = 4, 8


def find(summary: dict[str, Any]) -> list[dict[str, str]]:
    return [{"kind": kind, "text": text} for kind, text in _findings(summary)]


def _findings(summary: dict[str, Any]) -> Iterator[tuple[str, str]]:
    # Not the whole run's time, as starting the loader's processes is no fault of its speed.
    warm = summary.get("warm_seconds", {})
    waited, training = warm.get("data", 0), sum(warm.values()) - warm.get("compiling", 0)
    if waited >= max(_STARVED_SECONDS, _STARVED_SHARE * training):
        yield (
            "starved",
            f"The loader starved the run: {waited / training:.0%} of training went on waiting for "
            "data. Raise num_workers (a stream must be sharded for that; see data.shard), set "
            "data.cache: true for an image folder, or move work to data.device_transform.",
        )
    is_retraced = summary.get("replayed") is False
    programs = summary.get("training_compiles", 0)
    if programs > (_MOST_PROGRAMS_IF_TRACED if is_retraced else _MOST_PROGRAMS):
        seconds = describe_duration(summary["seconds"].get("compiling", 0))
        yield (
            "recompiled",
            f"The step was recompiled: training needed {programs} programs, and compiling took "
            f"{seconds}. Pad batches to one shape or a few, and keep Python values that change "
            "out of the step.",
        )
    if fallbacks := summary.get("fallbacks"):
        operations = ", ".join(f"{name} ({count:,}x)" for name, count in sorted(fallbacks.items()))
        yield (
            "fallback",
            f"Operations that XLA lacks fell back to the CPU: {operations}. The device waits for "
            "each one. Write them with other operations, or move them to the data set.",
        )
    if is_retraced:
        yield (
            "traced",
            "The step was traced anew each time, not replayed, so the host limits its speed. "
            "Unless the recipe sets capture: false, a note names the cause.",
        )
