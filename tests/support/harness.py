"""Running xlatrain as users do, and reading what it leaves."""

import json
import subprocess
import sys
from pathlib import Path

from safetensors.torch import load_file

SUPPORT = Path(__file__).parent
ROOT = SUPPORT.parents[1]
RECIPES = ROOT / "recipes"
COMMAND = [sys.executable, "-m", "xlatrain"]


def xlatrain(*words, status=0, **options):
    """Run the command, require its exit status, and give all that it printed."""
    done = subprocess.run(
        [*COMMAND, *map(str, words)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **options,
    )
    assert done.returncode == status, done.stdout
    return done.stdout


def summary(run_dir):
    return json.loads((Path(run_dir) / "summary.json").read_text())


def records(run_dir):
    return [json.loads(line) for line in (Path(run_dir) / "metrics.jsonl").read_text().splitlines()]


def weights(run_dir):
    return load_file(Path(run_dir) / "model.safetensors")
