"""docs/architecture.md describes the code as it is, and its example of a rewrite works."""

import re
from typing import Any

import torch
import torch.nn.functional as F
from harness import ROOT

from xlatrain.compiled import context
from xlatrain.compiled.rewrite import Call, Rewrite

PAGE = (ROOT / "docs/architecture.md").read_text()


def test_the_files_and_folders_that_it_names_exist():
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", PAGE)
    assert "training/loop.py" in paths
    roots = ROOT, ROOT / "xlatrain"
    assert [path for path in paths if not any((root / path).exists() for root in roots)] == []


def test_it_lists_the_rewrites_in_their_order():
    table = PAGE[PAGE.index("| Rewrite |") :].partition("\n\n")[0]
    listed = re.findall(r"^\| `(\w+)`", table, re.MULTILINE)
    assert listed == [rewrite.name for rewrite in context.REWRITES]


def test_its_rewrite_does_what_it_says(monkeypatch):
    section = PAGE[PAGE.index("### Adding a rewrite") :]
    handler, row, trial = re.findall(r"```\w*\n(.*?)```", section, re.DOTALL)[:3]
    names = {"Any": Any, "Call": Call, "Rewrite": Rewrite, "torch": torch, "F": F}
    names["step_context"] = context.step_context
    exec(handler, names)
    rows = eval(row.replace("corrections.", ""), names)
    monkeypatch.setattr(context, "REWRITES", [*rows, *context.REWRITES])
    exec(trial, names)
