"""`preload` starts the next job's process early, and the job cannot tell."""

import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from harness import ROOT

from xlatrain.tpu.environment import settings_to_add

COLD = [pytest.mark.cold, pytest.mark.slow]
# The launcher adds its process id to `starts` each time that it starts Python.
COUNT_STARTS = """
import os, sys
if "xlatrain.launcher" in " ".join(sys.orig_argv):
    with open("starts", "a") as file:
        print(os.getpid(), file=file)
"""
PARTS = """
import json, os, pathlib, sys, torch, xlatrain
is_on_a_core = "xlatrain.launcher" in " ".join(sys.orig_argv)
if is_on_a_core:
    xlatrain.preload()  # It must start nothing.

def model():
    seen = {"setting": os.getenv("MY_SETTING"), "umask": os.umask(0o22)}
    if is_on_a_core:
        pathlib.Path("seen.json").write_text(json.dumps(seen))
    return torch.nn.Linear(2, 2)

def data():
    return torch.eye(2).repeat(4, 1), torch.arange(2).repeat(4)
"""
SCRIPT = """
import importlib.util, os, psutil, xlatrain
os.umask(0o22)
xlatrain.preload()
xlatrain.preload()
found = []
while not found:  # A process has no command line for a moment after it has started.
    found = [p for p in psutil.Process().children() if "launcher" in str(p.cmdline())]
(waiting,) = found
print(waiting.pid, flush=True)
{between}
cores = 2 if importlib.util.find_spec("torch_xla") else 1  # More would need another back end.
keys = dict(model="parts:model", data="parts:data", batch_size=2, max_steps=2, cores=cores)
assert xlatrain.Trainer(**keys).fit().step == 2
"""


def run(script, monkeypatch):
    """Gives the process id that the script prints first."""
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(COUNT_STARTS)
    Path("parts.py").write_text(PARTS)
    monkeypatch.setenv("PYTHONPATH", f"{Path('site').absolute()}:{ROOT}")
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return int(done.stdout.split()[0])


@pytest.mark.parametrize(
    ("between", "starts", "seen"),
    [
        pytest.param("import torch", ["same"], {}, marks=COLD),
        ("", ["same"], {}),
        pytest.param(
            "os.environ['MY_SETTING'] = 'late'",
            ["same", "same"],
            {"setting": "late"},
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "os.utime('site/sitecustomize.py', (2**32, 2**32))",
            ["same", "same"],
            {},
            marks=pytest.mark.slow,
        ),
        pytest.param("os.umask(0o77)", ["new"], {"umask": 0o77}, marks=COLD),
        ("waiting.kill(); os.waitid(os.P_PID, waiting.pid, os.WEXITED | os.WNOWAIT)", ["new"], {}),
    ],
    ids=["real imports", "no change", "a variable", "an imported file", "the umask", "killed"],
)
def test_a_job_runs_in_the_preloaded_process_if_that_is_as_a_new_one(
    between, starts, seen, monkeypatch
):
    waiting = run(SCRIPT.format(between=between), monkeypatch)
    pids = list(map(int, Path("starts").read_text().split()))
    if starts == ["new"]:
        pids = [pid for pid in pids if pid != waiting]  # It may have been ended before it wrote.
    assert ["same" if pid == waiting else "new" for pid in pids] == starts
    assert json.loads(Path("seen.json").read_text()) == {"setting": None, "umask": 0o22} | seen


@pytest.mark.parametrize("ending", ["raise SystemExit", "os._exit(0)"])
@pytest.mark.slow
def test_an_unused_process_ends_with_the_caller(ending, monkeypatch):
    waiting = run(SCRIPT.format(between=ending), monkeypatch)
    # `run` has waited for all that hold the script's output.
    with suppress(psutil.NoSuchProcess):
        assert not psutil.Process(waiting).cmdline()


def test_only_settings_that_no_import_reads_may_come_late():
    started = {"XLA_FLAGS": "--ours", "CPU_NUM_DEVICES": "1", "HF_HOME": "/a"}
    current = started | {"XLA_FLAGS": "--ours --theirs", "BY_IMPORT": "1"}

    def given(**changes):
        wanted = {name: value for name, value in (started | changes).items() if value}
        return settings_to_add(started, current, wanted)

    assert given() == given(XLA_FLAGS="--theirs  --ours", BY_IMPORT="1") == {}
    assert given(CPU_NUM_DEVICES="8") == {"CPU_NUM_DEVICES": "8"}
    for changes in {"HF_HOME": "/b"}, {"HF_HOME": None}, {"XLA_FLAGS": "--mine"}, {"NEW": "1"}:
        assert given(**changes) is None
