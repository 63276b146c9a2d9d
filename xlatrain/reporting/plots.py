"""The geometry of a line chart."""

import math
from collections.abc import Callable
from dataclasses import dataclass

Point = tuple[float, float]

LEFT, RIGHT, TOP, BOTTOM = 58, 384, 10, 180
_BUCKETS = 160
_MOST_DOTS = 40
# Beyond this, the span of an axis would overflow.
_LARGEST = 1e150


@dataclass(frozen=True)
class Curve:
    """One labelled series of a chart's points."""

    label: str
    colour: str
    points: list[Point]
    is_dashed: bool = False

    @property
    def has_dots(self) -> bool:
        return len(self.points) <= _MOST_DOTS


@dataclass(frozen=True)
class Chart:
    """A line chart, with its lines and ticks in the picture's coordinates."""

    title: str
    lines: list[Curve]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def can_plot(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < _LARGEST


def short(value: float) -> str:
    for suffix, size in (("P", 1e15), ("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if size <= abs(value) < 1000 * size:
            return f"{value / size:g}{suffix}"
    return f"{value:g}"


def plot(
    title: str, lines: list[Curve], label: Callable[[float], str] = short, from_zero: bool = False
) -> Chart:
    thinned = [thin(line.points) for line in lines]
    steps, values = zip(*(point for points in thinned for point in points), strict=True)
    low, high = min(values), max(values)
    is_log = not from_zero and low > 1 / _LARGEST and high / low > 100
    scale: Callable[[float], float] = math.log10 if is_log else float
    y_ticks = _decades(low, high) if is_log else ticks(min(low, 0) if from_zero else low, high)
    bottom, top, last_step = scale(y_ticks[0]), scale(y_ticks[-1]), max(*steps, 1)

    def x(step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * step / last_step, 1)

    def y(value: float) -> float:
        return round(BOTTOM + (TOP - BOTTOM) * (scale(value) - bottom) / (top - bottom), 1)

    return Chart(
        f"{title} (log scale)" if is_log else title,
        [
            Curve(line.label, line.colour, [(x(s), y(v)) for s, v in points], line.is_dashed)
            for line, points in zip(lines, thinned, strict=True)
        ],
        [(x(s), short(s)) for s in ticks(0, last_step) if s <= last_step and s == int(s)],
        [(y(value), label(value)) for value in y_ticks],
    )


def thin(points: list[Point]) -> list[Point]:
    """The ends, and the lowest and highest of each stretch, so that no spike is lost."""
    size = math.ceil(len(points) / _BUCKETS)
    kept = {points[0], points[-1]}
    for start in range(0, len(points), size):
        stretch = points[start : start + size]
        kept |= {extreme(stretch, key=lambda point: point[1]) for extreme in (min, max)}
    return sorted(kept)


def ticks(low: float, high: float) -> list[float]:
    """A few round numbers that reach from `low` or below to `high` or above."""
    if high - low <= max(abs(high) * 1e-4, 1 / _LARGEST):
        margin = abs(high) / 100 if abs(high) > 1 / _LARGEST else 1
        low, high = low - margin * (low != 0), high + margin
    unit = 10.0 ** math.floor(math.log10((high - low) / 5))
    gap = next(unit * n for n in (1, 2, 5, 10, 20) if (high - low) / (unit * n) <= 5)
    return [i * gap for i in range(math.floor(low / gap), math.ceil(high / gap) + 1)]


def _decades(low: float, high: float) -> list[float]:
    first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
    stride = math.ceil((last - first) / 6)
    return [10.0**power for power in range(first, last + stride, stride)]
