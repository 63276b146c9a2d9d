"""HTML with no script and nothing to fetch: the report, and a notebook's panel."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import PurePosixPath
from typing import Any

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined

from xlatrain.reporting import charts, plots
from xlatrain.reporting.overview import overview, remarks, time_spent
from xlatrain.reporting.run_state import RunState

_MOST_MISTAKES = 8


def render_report(runs: list[RunState]) -> str:
    named = _by_name(runs)
    return _render(
        "report.html",
        runs=named,
        differences=_differences(runs),
        learning=charts.draw(charts.learning(runs), named),
        speed=charts.draw(charts.SPEED, named),
    )


def render_panel(run: RunState) -> str:
    return _render("panel.html", run=run, learning=charts.draw(charts.learning([run]), {"": run}))


def _by_name(runs: list[RunState]) -> dict[str, RunState]:
    """By as much of the end of their paths as tells them apart."""
    paths = [PurePosixPath(run.location).parts for run in runs]
    for depth in range(1, max(map(len, paths)) + 1):
        named = {str(PurePosixPath(*p[-depth:])): run for p, run in zip(paths, runs, strict=True)}
        if len(named) == len(set(paths)):
            break
    return named


def _differences(runs: list[RunState]) -> dict[str, list[str]]:
    """Each run's value of the recipe's keys on which they differ."""
    recipes = {run.location: dict(_settings(run.recipe_text)) for run in runs}.values()
    keys = [key for recipe in recipes for key in recipe if key != "output_dir"]
    values = {key: [recipe.get(key, "") for recipe in recipes] for key in keys}
    return {key: each for key, each in values.items() if len(set(each)) > 1}


def _settings(recipe_text: str) -> Iterator[tuple[str, str]]:
    with suppress(yaml.YAMLError, AttributeError):  # It is still shown as text.
        for key, value in yaml.load(recipe_text, yaml.BaseLoader).items():
            if isinstance(value, dict):
                yield from ((f"{key}.{name}", str(inner)) for name, inner in value.items())
            else:
                yield key, str(value)


def _confusion(run: RunState) -> dict[str, Any] | None:
    if not (rows := run.summary.get("confusion")):
        return None
    # The model may have more outputs than the data has classes.
    classes = run.summary.get("classes") or []
    names = [*classes, *range(len(classes), len(rows))][: len(rows)]
    mistakes = [
        (count, names[true], names[predicted])
        for true, row in enumerate(rows)
        for predicted, count in enumerate(row)
        if count and true != predicted
    ]
    mistakes.sort(key=lambda mistake: -mistake[0])
    return {"names": names, "rows": rows, "mistakes": mistakes[:_MOST_MISTAKES]}


def _by_class(run: RunState) -> dict[str, Any] | None:
    if not (columns := run.summary.get("by_class")):
        return None
    rows = list(zip(*columns.values(), strict=True))
    classes = run.summary.get("classes") or []
    names = [*classes, *range(len(classes), len(rows))] if classes[1:] else range(len(rows))
    return {"columns": list(columns), "rows": list(zip(names, rows, strict=False))}


def _class_name(run: RunState, number: int) -> str:
    classes = run.summary.get("classes") or []
    return classes[number] if 0 <= number < len(classes) else str(number)


def _render(template: str, **values: Any) -> str:
    page = _templates().get_template(template).render(values)
    # A file name that is not UTF-8 holds characters that cannot be written.
    return page.encode(errors="replace").decode()


@cache
def _templates() -> Environment:
    environment = Environment(
        loader=PackageLoader("xlatrain.reporting"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        plots=plots,
        colour=charts.colour,
        overview=overview,
        remarks=remarks,
        time_spent=time_spent,
        confusion=_confusion,
        by_class=_by_class,
        class_name=_class_name,
    )
    return environment
