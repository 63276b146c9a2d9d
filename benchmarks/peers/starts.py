"""Times fresh processes, from the command to the end of their first step."""

import json
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import psutil

from benchmarks import hf_workloads, starts
from benchmarks.meters import cpu_seconds_with_children

_ROOT = Path(__file__).parents[2]


def first_step(
    program: str, layers: int, overrides: tuple[str, ...] = (), restarts: bool = False
) -> dict[str, float]:
    """`program` is a function of `starts.py`, or "command" for `xlatrain RECIPE *overrides`."""
    words = ("benchmarks.starts", program, str(layers))
    if program == "command":
        words = ("xlatrain", "llama.yaml", *overrides)
    source = _after_a_run(words, layers) if restarts else _inputs(layers)
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(source, folder, dirs_exist_ok=True)
        wall, cpu = time.perf_counter(), cpu_seconds_with_children()
        with _after_its_step(words, folder):
            return {"s": time.perf_counter() - wall, "CPU s": cpu_seconds_with_children() - cpu}


@cache
def _inputs(layers: int) -> str:
    """A folder with the recipe, and with what the twin reads."""
    folder, workload = tempfile.mkdtemp(), hf_workloads.llama(layers)
    model = {"name": "benchmarks.starts:llama", "args": {"layers": layers}}
    recipe = {"model": model, "data": "benchmarks.starts:texts", **workload.keys(), **starts.KEYS}
    # YAML is a superset of JSON.
    Path(folder, "llama.yaml").write_text(json.dumps(recipe))
    llama = workload.model()
    inputs = (
        SimpleNamespace(**llama.config.to_dict()),
        *(hf_workloads.LR, hf_workloads.CLIP_NORM),
        {name: weight.detach().numpy() for name, weight in llama.named_parameters()},
        {name: rows.numpy() for name, rows in next(workload.batches()).items()},
    )
    Path(folder, starts.TWINS_INPUTS).write_bytes(pickle.dumps(inputs))
    return folder


@cache
def _after_a_run(words: tuple[str, ...], layers: int) -> str:
    """A folder in which the program has taken its first step, and saved."""
    folder = shutil.copytree(_inputs(layers), tempfile.mkdtemp(), dirs_exist_ok=True)
    with _after_its_step(words, folder) as process:
        print(process.communicate()[0])
    return folder


@contextmanager
def _after_its_step(words: tuple[str, ...], folder: str) -> Iterator[subprocess.Popen[str]]:
    """Run a module until it has stepped. Whatever is left of it after the block is killed."""
    # Without what this process's own imports have set.
    environment = psutil.Process().environ() | {"PYTHONPATH": str(_ROOT)}
    environment |= {name: os.environ[name] for name in ("PJRT_DEVICE", "JAX_PLATFORMS")}
    environment |= {"TPU_SKIP_MDS_QUERY": "1", "TMPDIR": folder}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    with subprocess.Popen(
        [sys.executable, "-m", *words],
        cwd=folder,
        env=environment,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            if not any(starts.STEPPED in line for line in process.stdout or ()):
                raise RuntimeError(f"{' '.join(words)} ended before its first step.")
            yield process
        finally:
            for child in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    child.kill()
