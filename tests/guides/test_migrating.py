"""The examples of docs/migrating.md run as they are written."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from harness import ROOT, summary, weights, xlatrain


@pytest.mark.slow
def test_the_script_and_the_recipe_train_the_same_model():
    page = (ROOT / "docs/migrating.md").read_text()
    module, _, script, recipe = re.findall(r"```(?:python|yaml)\n(.*?)```", page, re.DOTALL)
    for name, text in {"mine.py": module, "script.py": script, "mine.yaml": recipe}.items():
        Path(name).write_text(text)

    subprocess.run([sys.executable, "script.py"], check=True)
    (by_script,) = Path("runs").iterdir()
    xlatrain("mine.yaml", "output_dir=by_recipe")

    assert summary(by_script)["metrics"]["val_accuracy"] > 0.9
    torch.testing.assert_close(weights(by_script), weights("by_recipe"), atol=0, rtol=0)
