"""Numbers as people read them."""

from typing import Any

_COUNTS = ("step", "epoch", "val_examples", "train_tokens", "val_tokens")
_NOT_SHOWN = (*_COUNTS, "examples_per_second", "tokens_per_second")


def describe_metrics(metrics: dict[str, Any]) -> str:
    shown = {name: value for name, value in metrics.items() if name not in _NOT_SHOWN}
    return "  ".join(
        f"{name} {value:.2%}" if name.endswith("accuracy") else f"{name} {value:.4g}"
        for name, value in shown.items()
        if value is not None
    )


def describe_duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.{int(seconds < 10 * length)}f} {unit}"
    return f"{seconds:.0f} s"


def describe_record(
    record: dict[str, Any], total_steps: int | None, seconds_left: float | None
) -> str:
    step = (
        f"{record['step']:>{len(str(total_steps))}}/{total_steps}"
        if total_steps
        else record["step"]
    )
    speed = record.get("examples_per_second")
    ending = f"  {speed:,.{int(speed < 100)}f} examples/s" if speed else ""
    if "tokens_per_second" in record:
        ending += f"  {record['tokens_per_second']:,.0f} tokens/s"
    if seconds_left is not None and seconds_left >= 1:
        ending += f"  {describe_duration(seconds_left)} left"
    return f"step {step}  epoch {record['epoch']}  {describe_metrics(record)}{ending}"
