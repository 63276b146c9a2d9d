# ruff: noqa: F811
"""Status, reports and TensorBoard logs, from events and with no cores."""

import json
import math
import os
import subprocess
import sys
import time
from html.parser import HTMLParser
from pathlib import Path

import pytest
from harness import COMMAND
from hypothesis import given, settings
from hypothesis import strategies as st
from objectstore import bucket, folder  # noqa: F401
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from xlatrain.cli import main
from xlatrain.reporting import plots
from xlatrain.reporting.findings import find
from xlatrain.reporting.from_folder import read_run
from xlatrain.reporting.overview import overview
from xlatrain.reporting.pages import render_panel
from xlatrain.reporting.run_state import RunState
from xlatrain.reporting.writer import RunFiles
from xlatrain.runs.folder import RunFolder
from xlatrain.worker.events import Started, Stepped

MARKUP = '</title></pre>"><script>alert(1)</script><img src=x>{{ 7 * 7 }}'


def steps(first, last, **more):
    return [{"step": s, "epoch": 1, "train_loss": 1 / s, **more} for s in range(first, last + 1)]


def write_run(location, records, earlier=(), recipe="epochs: 1\n", warn=pytest.fail, **outcome):
    """As the caller does. With no outcome, the run is left as a kill leaves it."""
    folder = RunFolder(location)
    folder.claim()
    run = RunState(folder.location, recipe)
    files = RunFiles(folder, run, warn)
    for event in (
        Started({"resumed_from_step": len(earlier)}, list(earlier)),
        Stepped(records[-1]["step"], records),
    ):
        run.update(event)
        files(event)
    if outcome:
        run.end(**outcome)
        files.close()
    return run


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text.strip())

    def curves(self):
        return [
            [tuple(map(float, point.split(","))) for point in attributes["points"].split()]
            for tag, attributes in self.tags
            if tag == "polyline"
        ]


LIVING = """
import sys
from xlatrain.reporting.writer import published
from xlatrain.worker.events import Started, Stepped
from xlatrain.reporting.run_state import RunState
from xlatrain.runs.folder import RunFolder
from xlatrain.runs.lock import hold
folder, run = RunFolder(sys.argv[1]), RunState(sys.argv[1])
run.update(Started({"resumed_from_step": 0, "total_steps": 90}, []))
run.update(Stepped(7, [{"step": 7, "left_seconds": 600}]))
with hold(folder), published(folder, run):
    print(flush=True)
    input()
"""


def test_status_watches_a_live_run_until_it_dies_and_changes_nothing(folder):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", LIVING, folder.location], **pipes) as run:
        run.stdout.readline()
        before = folder.children("")
        with subprocess.Popen([*COMMAND, "status", folder.location, "--watch"], **pipes) as watch:
            first = [watch.stdout.readline() for _ in range(3)]
            run.kill()
            last = watch.stdout.read().split("\n\n")[-1]
    assert "running" in first[1] and f"pid {run.pid} " in first[1]
    assert first[2] == "Progress  step 7 of 90, 10 min left\n"
    assert "Status    dead" in last and "step 7 of 90\n" in last
    assert watch.returncode == 0
    assert folder.children("") == before


@pytest.mark.parametrize(("silence", "status"), [(0, "running"), (3600, "dead")])
def test_a_run_on_another_host_lives_while_it_is_heard_from(silence, status):
    write_run("run", steps(1, 3))
    holder = {"host": "far", "pid": os.getpid(), "pid_space": "", "started": 0}
    live = {"summary": {"steps": 2}, "latest": {}, "activity": "training"}
    live["holder"] = holder | {"renewed": time.time() - silence}
    Path("run/live.json").write_text(json.dumps(live))
    summary = read_run("run").summary
    assert (summary["status"], summary["steps"]) == (status, 3)


def test_a_killed_run_with_half_a_line_is_read(capsys):
    write_run("run", steps(1, 4))
    with Path("run/metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "train_lo')
    assert main(["status", "run"]) == 0
    shown = capsys.readouterr().out
    assert "dead" in shown and "step 4, epoch 1" in shown and "train_loss 0.25" in shown
    assert main(["report", "run"]) == 0
    assert len(Page(Path("run/report.html").read_text()).curves()[0]) == 4


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("status nowhere", "is not a run's folder"),
        ("report run nowhere", "is not a run's folder"),
        ("status damaged", "summary.json is damaged"),
        ("report run --output run/model.safetensors", "ends in .html"),
        ("report run --output run/recipe.yaml/x.html", "is a file"),
    ],
)
def test_mistakes_get_a_message(words, message, capsys):
    for name in ("run", "damaged"):
        write_run(name, steps(1, 2), status="finished")
    Path("damaged/summary.json").write_text("[1")
    assert main(words.split()) == 2
    assert message in capsys.readouterr().err
    assert sorted(path.name for path in Path().iterdir()) == ["damaged", "run"]


def test_users_text_stays_text_and_nothing_is_fetched():
    run = write_run(
        "<b>&run",
        steps(1, 3, **{f"train_{MARKUP}": 1.0}),
        recipe=MARKUP,
        status="failed",
        error=MARKUP,
        notes=[MARKUP],
        classes=[MARKUP, "caf\udce9"],
        confusion=[[31, 17], [0, 43]],
    )
    report = Page(Path("<b>&run/report.html").read_text())
    for page in (report, Page(render_panel(run))):
        assert MARKUP in page.texts
        for tag, attributes in page.tags:
            assert tag not in ("script", "img", "link")
            assert not attributes.keys() & {"src", "href"}
    assert "<b>&run" in report.texts
    assert f"{MARKUP} 31 17 caf? 43" in " ".join(filter(None, report.texts))
    assert f"17 {MARKUP} taken for caf?" in " ".join(filter(None, report.texts))


def test_runs_are_overlaid_on_the_same_axes():
    write_run("a/run", [{"step": 0, "train_loss": 4}, {"step": 50, "train_loss": 2}])
    falling = [{"step": 50, "train_loss": 2}, {"step": 100, "train_loss": 0}]
    write_run("b/run", falling, recipe="epochs: 1\noptimizer: {lr: 1e-3}")
    assert main(["report", "a/run", "b/run", "--output", "out/both.html"]) == 0
    page = Page(Path("out/both.html").read_text())
    middle = (plots.LEFT + plots.RIGHT) / 2, (plots.TOP + plots.BOTTOM) / 2
    assert page.curves() == [
        [(plots.LEFT, plots.TOP), middle],
        [middle, (plots.RIGHT, plots.BOTTOM)],
    ]
    assert {"a/run train", "b/run train", "optimizer.lr", "1e-3"} <= set(page.texts)
    assert "epochs" not in page.texts


def test_a_long_run_makes_a_small_page_that_keeps_its_spike():
    records = [{"step": s, "train_loss": 2 + math.sin(s), "lr": 0.1} for s in range(100_000)]
    records[54_321]["train_loss"], records[5]["train_loss"] = 10, math.nan
    run = RunState("run")
    run.add(records)
    html = render_panel(run)
    assert len(html) < 20_000
    x, y = min(Page(html).curves()[0], key=lambda point: point[1])
    assert y == plots.TOP
    assert (x - plots.LEFT) / (plots.RIGHT - plots.LEFT) == pytest.approx(0.543, abs=1e-3)


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(st.lists(st.floats().filter(plots.can_plot), min_size=1, max_size=4), st.booleans())
def test_any_values_are_drawn_inside_the_axes(values, from_zero):
    chart = plots.plot("", [plots.Curve("", "", list(enumerate(values)))], from_zero=from_zero)
    assert all(plots.TOP <= y <= plots.BOTTOM for _, y in chart.lines[0].points)
    assert 2 <= len({label for _, label in chart.y_ticks}) == len(chart.y_ticks) <= 8


def test_tensorboard_has_each_step_once_after_a_resume(folder):
    write_run(folder.location, steps(1, 8))
    write_run(folder.location, steps(6, 10), earlier=steps(1, 5), status="finished")
    (name,) = folder.files("tensorboard")
    with folder.local_copy(name) as path:
        events = list(LegacyEventFileLoader(str(path)).Load())
    losses = [
        (event.step, value.simple_value)
        for event in events
        for value in event.summary.value
        if value.tag == "train/loss"
    ]
    assert losses == [(step, pytest.approx(1 / step)) for step in range(1, 11)]


@pytest.mark.cold
def test_reporting_imports_neither_torch_nor_tensorflow():
    Path("tensorflow.py").write_text("raise SystemExit('TensorFlow would take the TPU')")
    Path("torch.py").write_text("raise SystemExit('torch takes seconds to import')")
    code = """
from xlatrain.reporting.writer import *
files = RunFiles(RunFolder("run"), RunState("run", summary={"status": "failed", "steps": 1}), exit)
files(Started({}, [{"step": 1, "train_loss": 1.0}]))
files.close()
"""
    subprocess.run([sys.executable, "-c", code], check=True)
    assert Path("run/report.html").exists() and list(Path("run/tensorboard").iterdir())


def test_a_report_that_fails_does_not_fail_the_run():
    warnings = []
    write_run("run", steps(1, 2), warn=warnings.append, status="finished", confusion="unusable")
    assert "report.html" in warnings[0]
    assert read_run("run").summary["status"] == "finished"


@pytest.mark.parametrize(
    ("summary", "kinds"),
    [
        ({"warm_seconds": {"data": 10, "device": 90}, "training_compiles": 2}, []),
        ({"warm_seconds": {"data": 0.2, "device": 0.1}}, []),
        ({"warm_seconds": {"data": 30, "device": 70, "compiling": 900}}, ["starved"]),
        ({"training_compiles": 6, "seconds": {}}, ["recompiled"]),
        ({"training_compiles": 6, "replayed": False}, ["traced"]),
    ],
)
def test_only_what_costs_time_is_a_finding(summary, kinds):
    assert [finding["kind"] for finding in find(summary)] == kinds


def test_a_tpu_run_shows_its_memory_and_its_mean_share_of_the_peak():
    memory = {"device_peak_bytes": 5 * 2**30, "device_limit_bytes": 16 * 2**30}
    records = steps(1, 2, examples_per_second=1000, peak_flops_share=0.4, **memory)
    write_run("run", records, status="finished", examples_per_second=500)
    lines = overview(read_run("run"))
    assert lines["Speed"] == "500 examples/s, 20.0% MFU"
    assert lines["Memory"] == "device peak 5.0 GiB of 16.0 GiB"
