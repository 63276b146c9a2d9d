"""What a real run measures about itself."""

import subprocess
import sys
from pathlib import Path

import pytest
from harness import records, summary, xlatrain

# A plain script, with no `if __name__` guard.
SLOW_SCRIPT = """
import subprocess, sys, time, torch
from xlatrain import Trainer

print("top of the script")

class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 4000

    def __getitem__(self, index):
        time.sleep(0.1)
        return torch.full((4,), index % 2.0), index % 2

class FallsBack(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x + torch.histc(x, bins=4) / 100)

def watch(record, seen=[]):
    seen.append(record)
    if "val_loss" in record or sum(r.get("data_share", 0) > 0.8 for r in seen) < 6:
        return False
    command, shown = [sys.executable, "-m", "xlatrain", "status", "run"], ""
    while "examples/s" not in shown:
        shown = subprocess.check_output(command, text=True)
    print(shown)
    return True

Trainer(
    model=FallsBack(4, 2), data=(Slow(), torch.utils.data.Subset(Slow(), range(8))),
    batch_size=8, num_workers=1, steps_per_execution=1,
    max_steps=150, log_every=1, output_dir="run", callbacks=[watch],
).fit()
"""


def run_script(source):
    Path("script.py").write_text(source)
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_slow_script_is_watched_and_then_told_why_it_was_slow():
    printed = run_script(SLOW_SCRIPT)
    assert printed.count("top of the script") == 1
    assert "Status    running" in printed

    findings = {finding["kind"]: finding["text"] for finding in summary("run")["findings"]}
    assert findings.keys() == {"starved", "fallback", "traced"}
    assert "aten::histc" in findings["fallback"]
    status, page = xlatrain("status", "run"), Path("run/report.html").read_text()
    assert "Status    finished" in status
    for text in findings.values():
        assert text in printed and text in status and text in page
    assert any("cannot be replayed" in note for note in summary("run")["notes"])
    assert not Path("run/live.json").exists()

    # The evaluation after the callback's stop joins the last step's record.
    assert [r["step"] for r in records("run")] == list(range(1, summary("run")["steps"] + 1))
    assert records("run")[-1].keys() >= {"train_loss", "val_loss"}
    last = [record for record in records("run") if "data_share" in record][-1]
    shares = [last[f"{name}_share"] for name in ("data", "host", "device", "compiling")]
    assert sum(shares) == pytest.approx(1, abs=1e-3)
    left = (150 - last["step"]) * 8 / last["examples_per_second"]
    assert last["left_seconds"] == pytest.approx(left, abs=0.06)
    assert last["host_memory_bytes"] > 100 * 2**20
    assert not last.keys() & {"peak_flops_share", "device_memory_bytes"}


@pytest.mark.slow
def test_flops_are_those_that_pytorch_counts():
    printed = run_script("""
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from xlatrain import Trainer

model = nn.Sequential(
    nn.Conv2d(3, 8, 3, 2, 1), nn.Conv2d(8, 8, 3, 2, 1), nn.Flatten(2),
    nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), nn.Flatten(), nn.Linear(128, 5),
)
data = torch.randn(48, 3, 16, 16), torch.arange(48) % 5
Trainer(
    model=model, data=data, batch_size=4, cores=2, accumulate=3, epochs=2, output_dir="run"
).fit()
with FlopCounterMode(display=False) as counter:
    model(data[0][:24]).sum().backward()
print(counter.get_total_flops())
""")
    assert summary("run")["step_flops"] == int(printed.split()[-1])


@pytest.mark.slow
def test_batches_of_many_shapes_are_found_to_recompile():
    run_script("""
import torch
from xlatrain import Trainer

class Growing(torch.utils.data.IterableDataset):
    def __iter__(self):
        for index in range(24):
            yield torch.ones(1 + index // 4, 3)

Trainer(
    model=torch.nn.Linear(3, 1), data=Growing(), objective=lambda m, x: m(x).square().mean(),
    batch_size=4, max_steps=6, steps_per_execution=1, output_dir="run",
).fit()
""")
    (finding,) = summary("run")["findings"]
    assert "training needed 6 programs" in finding["text"]
