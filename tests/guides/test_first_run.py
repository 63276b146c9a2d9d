"""The cells of docs/first-run.md run as they are written."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from harness import ROOT, summary


@pytest.mark.slow
def test_the_walk_through_trains_reports_and_predicts():
    page = (ROOT / "docs/first-run.md").read_text()
    Path("cells.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)))
    printed = subprocess.check_output([sys.executable, "cells.py"], text=True)

    found = summary("runs/first")
    assert found["metrics"]["val_accuracy"] > 0.93
    assert f"% after {found['steps']} steps" in page
    assert Path("runs/first/report.html").is_file()
    predicted, true = re.search(r"predicted: \[(.*)]\ntrue: +\[(.*)]", printed).groups()
    assert sum(a == b for a, b in zip(predicted.split(), true.split(), strict=True)) >= 8
    assert float(re.search(r"([\d.]+)% of the test digits", printed)[1]) > 90
