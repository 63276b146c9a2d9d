"""Which curves to draw for one run or several."""

from collections.abc import Callable
from dataclasses import dataclass

from xlatrain.reporting.plots import Chart, Curve, can_plot, plot, short
from xlatrain.reporting.run_state import RunState
from xlatrain.reporting.wording import is_metric
from xlatrain.worker.clock import SAMPLING

# Told apart with the common kinds of colour blindness, on white and on black.
_COLOURS = ("#2f7ed8", "#e8710a", "#12a37f", "#c957a8", "#b8a000", "#56b4e9", "#d6404e", "#8a8f98")


def colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def _percent(value: float) -> str:
    return f"{100 * value:g}%"


@dataclass(frozen=True)
class Topic:
    """A chart's subject, and the records' keys that it draws."""

    title: str
    # The records' keys, by their names in the legend. Overlaid runs show only the first two.
    keys: dict[str, str]
    label: Callable[[float], str] = short
    from_zero: bool = True
    unit: float = 1


SPEED = [
    Topic("examples a second", {"": "examples_per_second"}),
    Topic("tokens a second", {"": "tokens_per_second"}),
    Topic("MFU", {"": "peak_flops_share"}, _percent),
    Topic(
        "share of time",
        {name: f"{name}_share" for name in ("device", "data", "host", "compiling", *SAMPLING)},
        _percent,
    ),
    Topic(
        "device memory, GiB",
        {"peak": "device_peak_bytes", "limit": "device_limit_bytes", "now": "device_memory_bytes"},
        unit=2**30,
    ),
    Topic("host memory, GiB", {"used": "host_memory_bytes", "free": "host_free_bytes"}, unit=2**30),
]


def learning(runs: list[RunState]) -> list[Topic]:
    """A chart for each metric that the runs have logged, and one for the learning rate."""
    keys = [key for run in runs for key in run.latest if is_metric(key) and key != "lr"]
    names = sorted({key.partition("_")[2] for key in keys}, key=lambda n: (n != "loss", n))
    topics = [
        Topic(
            name,
            {"train": f"train_{name}", "validation": f"val_{name}"},
            _percent if name.endswith("accuracy") else short,
            from_zero=False,
        )
        for name in names
    ]
    return [*topics, Topic("learning rate", {"": "lr"})]


def draw(topics: list[Topic], runs: dict[str, RunState]) -> list[Chart]:
    return [
        plot(topic.title, lines, topic.label, topic.from_zero)
        for topic in topics
        if (lines := _lines(topic, runs))
    ]


def _lines(topic: Topic, runs: dict[str, RunState]) -> list[Curve]:
    """One run's lines differ in colour. Among several, colour names the run."""
    lines = []
    for number, (run_name, run) in enumerate(runs.items()):
        for place, (name, key) in enumerate(topic.keys.items()):
            points = [(r["step"], r[key] / topic.unit) for r in run.records if can_plot(r.get(key))]
            if points and len(runs) == 1:
                lines.append(Curve(name, colour(place), points))
            elif points and place < 2:
                lines.append(Curve(f"{run_name} {name}", colour(number), points, place == 1))
    return lines
