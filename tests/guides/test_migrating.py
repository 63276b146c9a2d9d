"""The examples of docs/migrating.md run as they are written."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from harness import ROOT, summary, weights, xlatrain


@pytest.fixture(autouse=True)
def _examples(_in_scratch_folder):
    page = (ROOT / "docs/migrating.md").read_text()
    blocks = re.findall(r"```(?:python|yaml)\n(.*?)```", page, re.DOTALL)
    names = "one_line.py", "mine.py", "before.py", "script.py", "mine.yaml"
    for name, text in zip(names, blocks, strict=True):
        Path(name).write_text(text)


@pytest.mark.slow
def test_the_one_line_route_learns_on_8_cores():
    environment = os.environ | {"PJRT_DEVICE": "CPU", "CPU_NUM_DEVICES": "8"}
    printed = subprocess.check_output([sys.executable, "one_line.py"], env=environment, text=True)
    losses = [float(line.split()[1]) for line in printed.splitlines()]
    assert len(losses) == 5
    assert losses[-1] < 1


@pytest.mark.slow
def test_the_script_and_the_recipe_train_the_same_model():
    subprocess.run([sys.executable, "script.py"], check=True)
    (by_script,) = Path("runs").iterdir()
    xlatrain("mine.yaml", "output_dir=by_recipe")

    assert summary(by_script)["metrics"]["val_accuracy"] > 0.9
    torch.testing.assert_close(weights(by_script), weights("by_recipe"), atol=0, rtol=0)
