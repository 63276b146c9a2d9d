"""Formats plans as a table, with a column for each TPU."""

import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from xlatrain.planning.plans import Plan
from xlatrain.reporting.wording import describe_bytes, describe_duration

_WIDTH = 100
_MOST_PARTS = 15
_ESTIMATES = "Times are estimates of the chips' work. They leave out compiling and a slow loader."


def describe_plans(plans: Sequence[Plan]) -> str:
    rows = [row for row in _rows(plans) if any(cell != "-" for cell in row[1:])]
    lines = _aligned(rows)
    for plan in plans:
        for grouping, seconds in (plan.explanation or {}).items():
            title = f"A step on {plan.tpu}, by {grouping.removesuffix('s')}"
            lines += ["", title, *_aligned(_shares(seconds))]
    remarks = [*_remarks(plans, "Note", "notes"), *_remarks(plans, "Advice", "advice")]
    if any(plan.step_seconds for plan in plans):
        remarks.insert(0, _ESTIMATES)
    wrapped = (textwrap.fill(remark, _WIDTH, subsequent_indent="  ") for remark in remarks)
    return "\n".join([*lines, "", *wrapped]).rstrip()


def _aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([label.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
        for label, *cells in rows
    ]


def _shares(seconds: dict[str, float]) -> list[list[str]]:
    parts, total = list(seconds.items()), sum(seconds.values())
    if rest := parts[_MOST_PARTS:]:
        parts[_MOST_PARTS:] = [(f"{len(rest)} more", sum(part for _, part in rest))]
    return [[f"  {name}", _milliseconds(part), f"{part / total:.1%}"] for name, part in parts]


def _rows(plans: Sequence[Plan]) -> Iterator[list[str]]:
    def row(label: str, key: str, show: Callable[[Any], str] = "{:,.0f}".format) -> list[str]:
        values = ((vars(plan) | plan.memory)[key] for plan in plans)
        return [label, *("-" if value is None else show(value) for value in values)]

    yield row("", "tpu", str)
    yield row("Fits", "fits", lambda fits: "yes" if fits else "NO")
    yield row("Cores", "cores")
    yield row("Parameters", "parameters")
    yield row("Largest batch", "max_batch_size")
    yield row("Batch per core", "batch_size")
    yield row("Global batch", "global_batch_size")
    yield row("Memory per core", "memory_bytes", describe_bytes)
    for part in plans[0].memory:
        yield row(f"  {part}", part, describe_bytes)
    yield row("Memory limit", "memory_limit_bytes", describe_bytes)
    yield row("Counted by", "compiler", "the {} compiler".format)
    yield row("Step time, estimated", "step_seconds", _milliseconds)
    yield row("  communication", "communication_seconds", _milliseconds)
    yield row("Examples/s", "examples_per_second")
    yield row("Tokens/s", "tokens_per_second")
    yield row("MFU", "peak_flops_share", "{:.1%}".format)
    yield row("Steps", "steps")
    yield row("Run time, estimated", "run_seconds", describe_duration)
    yield row("  evaluation", "evaluation_seconds", describe_duration)


def _milliseconds(seconds: float) -> str:
    return f"{1000 * seconds:,.0f} ms" if seconds >= 0.1 else f"{1000 * seconds:.3g} ms"


def _remarks(plans: Sequence[Plan], kind: str, key: str) -> Iterator[str]:
    """Each text once, with the TPUs that it is about unless that is all."""
    for text in dict.fromkeys(text for plan in plans for text in getattr(plan, key)):
        names = [plan.tpu for plan in plans if text in getattr(plan, key)]
        yield f"{kind}{'' if len(names) == len(plans) else ' for ' + ', '.join(names)}: {text}"
