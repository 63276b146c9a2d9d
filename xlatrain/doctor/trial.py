"""One real training step on all cores, whose result is right only if the all-reduce is."""

import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from xlatrain.doctor.checks import Check

# A run's own watchdog allows six times this for starting and compiling.
_TIMEOUT_SECONDS = 30
_LINES_SHOWN = 12


def try_all_reduce(device: str, cores: int) -> Check:
    from safetensors.numpy import load_file

    with TemporaryDirectory(prefix="xlatrain-doctor-") as folder:
        (Path(folder) / "tally.yaml").write_text(json.dumps(_recipe(device, cores)))
        done = subprocess.run(
            [sys.executable, "-m", "xlatrain", "tally.yaml"],
            cwd=folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        if done.returncode:
            last_words = done.stdout.splitlines()[-_LINES_SHOWN:]
            return Check("all-reduce", "error", "\n".join(["A one-step run failed.", *last_words]))
        return judge(load_file(Path(folder) / "run/model.safetensors")["weight"].tolist(), device)


def judge(weights: list[float], device: str) -> Check:
    where = f"{len(weights)} {device.upper()} cores"
    if all(abs(weight - 1) < 1e-4 for weight in weights):
        return Check("all-reduce", "ok", f"A training step on {where} gave the right answer.")
    text = f"A training step on {where} gave {weights}, where each should be 1. Do not train here."
    return Check("all-reduce", "error", text)


def _recipe(device: str, cores: int) -> dict[str, object]:
    return {
        "model": {"name": "xlatrain.doctor.tally:Tally", "args": {"cores": cores}},
        "data": {"name": "xlatrain.doctor.tally:examples", "args": {"cores": cores}},
        "objective": "xlatrain.doctor.tally:objective",
        "optimizer": {"name": "sgd", "lr": cores},
        "batch_size": 1,
        "max_steps": 1,
        "device": device,
        "cores": cores,
        "timeout": _TIMEOUT_SECONDS,
        "output_dir": "run",
    }
