"""Formats metrics, durations, sizes and speeds for the console and the report."""

import re
from itertools import groupby
from typing import Any

_COUNTS = ("step", "epoch", "val_examples", "train_tokens", "val_tokens")
TO_VALIDATE = (
    "Set data.val_fraction to validate on a share of the training data, or data.val_split to the "
    "test split's name to validate on that."
)


def is_metric(name: str) -> bool:
    """Whether a record's key tells of the model, and not of the machine or the data's size."""
    return name not in _COUNTS and (name == "lr" or name.startswith(("train_", "val_")))


def describe_value(name: str, value: float) -> str:
    return f"{value:.2%}" if name.endswith("accuracy") else f"{value:.4g}"


def describe_metrics(metrics: dict[str, Any]) -> str:
    return "  ".join(
        f"{name} {describe_value(name, value)}"
        for name, value in metrics.items()
        if is_metric(name) and value is not None
    )


def describe_duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.{int(seconds < 10 * length)}f} {unit}"
    return f"{seconds:.{int(seconds < 10)}f} s"


def describe_bytes(count: float) -> str:
    if count >= 2**30:
        return f"{count / 2**30:,.1f} GiB"
    if count >= 2**20:
        return f"{count / 2**20:.{int(count < 10 * 2**20)}f} MiB"
    return f"{count / 2**10:.0f} KiB"


def describe_speed(record: dict[str, Any]) -> list[str]:
    parts = []
    if speed := record.get("examples_per_second"):
        parts.append(f"{speed:,.{int(speed < 100)}f} examples/s")
    if tokens := record.get("tokens_per_second"):
        parts.append(f"{tokens:,.0f} tokens/s")
    if share := record.get("peak_flops_share"):
        parts.append(f"{share:.1%} MFU")
    return parts


def describe_record(record: dict[str, Any], total_steps: int | None) -> str:
    step = (
        f"{record['step']:>{len(str(total_steps))}}/{total_steps}"
        if total_steps
        else record["step"]
    )
    parts = [f"step {step}", f"epoch {record['epoch']}", describe_metrics(record)]
    parts += describe_speed(record)
    if (left := record.get("left_seconds", 0)) >= 1:
        parts.append(f"{describe_duration(left)} left")
    return "  ".join(parts)


def describe_answers(step: int, answers: list[dict[str, str]]) -> str:
    lines = [f"Answers at step {step}:"]
    for each in answers:
        lines += [f"  > {line}" for line in each["prompt"].split("\n")]
        lines += [f"    {line}" for line in each["answer"].split("\n")]
    return "\n".join(map(_harmless, lines))


def describe_completions(step: int, rows: list[dict[str, Any]]) -> str:
    lines = [f"Completions for step {step}, with their rewards:"]
    for prompt, group in groupby(rows, lambda row: row["prompt"]):
        lines += [f"  > {line}" for line in prompt.split("\n")]
        for row in group:
            reward = "none" if row["reward"] is None else f"{row['reward']:.4g}"
            lines += [f"    {line}" for line in f"[{reward}] {row['completion']}".split("\n")]
    return "\n".join(map(_harmless, lines))


def _harmless(line: str) -> str:
    """With control characters spelled out, as a terminal would obey them."""
    return re.sub(r"[\0-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], line)


def describes_record(line: str) -> bool:
    return re.match(r"step +[\d/]+  epoch ", line) is not None
