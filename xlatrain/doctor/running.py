"""Training as a user would, in a process of its own."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xlatrain.errors import RunError

_LINES_SHOWN = 12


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
            last_words = done.stdout.splitlines()[-_LINES_SHOWN:]
            raise RunError("\n".join([f"A run on {self} failed.", *last_words]))
        summary = json.loads((self.folder / name / "summary.json").read_text())
        return summary | {"printed": done.stdout.splitlines()}

    def weights(self, name: str) -> dict[str, Any]:
        """As NumPy arrays, since the quick checks import no torch."""
        from safetensors.numpy import load_file

        return load_file(self.folder / name / "model.safetensors")
