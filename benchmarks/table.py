"""From samples to results, and from results to Markdown."""

import os
import platform
import re
import statistics
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

from benchmarks.rows import Bar, Row

_PACKAGES = (
    *("xlatrain", "torch", "torch-xla", "torch-tpu", "torchvision"),
    *("lightning", "accelerate", "jax", "transformers", "peft"),
)
_COLUMNS = ("Work", "Entry", "Median", "Min to max", "Ratio")

Json = dict[str, Any]


def summarize(row: Row, samples: list[list[Any]]) -> Json:
    entries: Json = {}
    for name, raw in _by_reading(dict(zip(row.entries, samples, strict=True))).items():
        values = [row.to_unit(sample) for sample in raw]
        entries[name] = {"median": statistics.median(values), "samples": values}
    bars = [_judge(bar, {name: e["median"] for name, e in entries.items()}) for bar in row.bars]
    return {"title": row.title, "unit": row.unit, "entries": entries, "bars": bars}


def _by_reading(samples: dict[str, list[Any]]) -> dict[str, list[float]]:
    """An entry whose samples are dicts of several readings counts as an entry for each."""
    first = next(iter(samples.values()))[0]
    if not isinstance(first, dict):
        return samples
    return {
        f"{name}, {reading}": [sample[reading] for sample in raw]
        for reading in first
        for name, raw in samples.items()
    }


def _judge(bar: Bar, medians: dict[str, float]) -> Json:
    under = max(bar.under, key=medians.__getitem__)
    ratio = medians[bar.over] / medians[under]
    met = ratio <= bar.limit if bar.is_ceiling else ratio >= bar.limit
    return vars(bar) | {"under": under, "ratio": ratio, "met": met}


def machine() -> Json:
    versions = {"Python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    named = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    return {
        "processor": named[1] if named else platform.machine(),
        "cpus": len(os.sched_getaffinity(0)),
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
        "load_at_start": os.getloadavg()[0],
        "versions": versions,
    }


def markdown(report: Json) -> str:
    lines = [_COLUMNS, ("---",) * len(_COLUMNS)]
    lines += [line for result in report["rows"].values() for line in _lines(result)]
    host = report["machine"]
    notes = [
        f"CPU XLA device; {host['processor']}, {host['cpus']} CPUs, {host['memory_gib']} GiB; "
        f"load {host['load_at_start']:.1f} at the start.",
        ", ".join(f"{name} {version}" for name, version in host["versions"].items()) + ".",
        f"Interleaved repeats: {report['repeats']}. The run took {report['seconds']:.0f} s.",
    ]
    for bar in (b for result in report["rows"].values() for b in result["bars"] if not b["met"]):
        side = "most" if bar["is_ceiling"] else "least"
        notes.append(f"Missed: {_ratio(bar)}, not at {side} {bar['limit']}.")
    if report["quick"]:
        notes.append("A quick run only shows that the rows work. Do not quote its figures.")
    return "\n".join([*(f"| {' | '.join(cells)} |" for cells in lines), "", *notes])


def _lines(result: Json) -> list[tuple[str, ...]]:
    """A line for each entry, with the row's bars beside the first of them."""
    ratios = map(_ratio, result["bars"])
    titles = iter([f"{result['title']} ({result['unit']})"])
    return [
        (
            next(titles, ""),
            name,
            _number(entry["median"]),
            f"{_number(min(entry['samples']))} to {_number(max(entry['samples']))}",
            next(ratios, ""),
        )
        for name, entry in result["entries"].items()
    ]


def _ratio(bar: Json) -> str:
    return f"{bar['over']} / {bar['under']} = {_number(bar['ratio'])}"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"
