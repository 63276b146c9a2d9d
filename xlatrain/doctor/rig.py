"""Trial runs, each in a process of its own, and the quickest: one step with an all-reduce."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xlatrain.doctor.verdicts import Verdict
from xlatrain.errors import RunError
from xlatrain.tpu.runtimes import INTERNALS_MOVED

_LINES_SHOWN = 12
# A run's own watchdog allows six times this for starting and compiling.
_TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class Rig:
    """The cores under trial, and a scratch folder for their runs."""

    backend: str
    device: str
    cores: int
    folder: Path

    def __str__(self) -> str:
        return f"{self.cores} {self.device.upper()} core{'s' * (self.cores > 1)}"

    def train(self, name: str, recipe: dict[str, Any]) -> dict[str, Any]:
        """Start or resume the run `name`. Gives its summary, and the lines that it `printed`."""
        where = {"backend": self.backend, "device": self.device, "cores": self.cores}
        keys = recipe | where | {"output_dir": name}
        (self.folder / f"{name}.yaml").write_text(json.dumps(keys))
        done = subprocess.run(
            [sys.executable, "-m", "xlatrain", f"{name}.yaml"],
            cwd=self.folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        if done.returncode:
            last_lines = done.stdout.splitlines()[-_LINES_SHOWN:]
            raise RunError("\n".join([f"A run on {self} failed.", *last_lines]))
        summary = json.loads((self.folder / name / "summary.json").read_text())
        return summary | {"printed": done.stdout.splitlines()}

    def weights(self, name: str) -> dict[str, Any]:
        """As NumPy arrays, since the quick checks import no torch."""
        from safetensors.numpy import load_file

        return load_file(self.folder / name / "model.safetensors")


def try_all_reduce(rig: Rig) -> Verdict:
    """Take one step on all cores, whose result is right only if the all-reduce is."""
    recipe = {
        "model": {"name": "xlatrain.doctor.samples:Tally", "args": {"cores": rig.cores}},
        "data": {"name": "xlatrain.doctor.samples:one_hot_rows", "args": {"cores": rig.cores}},
        "objective": "xlatrain.doctor.samples:tally_objective",
        "optimizer": {"name": "sgd", "lr": rig.cores},
        "batch_size": 1,
        "max_steps": 1,
        "timeout": _TIMEOUT_SECONDS,
    }
    printed = rig.train("tally", recipe)["printed"]
    verdict = judge(rig.weights("tally")["weight"].tolist(), str(rig))
    return verdict.with_warnings([line for line in printed if INTERNALS_MOVED in line])


def judge(weights: list[float], where: str) -> Verdict:
    if all(abs(weight - 1) < 1e-4 for weight in weights):
        return Verdict("ok", f"A training step on {where} gave the right answer.")
    text = f"A training step on {where} gave {weights}, where each should be 1. Do not train here."
    return Verdict("error", text)
