import json
import subprocess
from pathlib import Path

import pytest
from harness import COMMAND, RECIPES, summary, xlatrain
from PIL import Image

GIB = 2**30
CODE = """
import random
import torch
from torch import nn

def data(rows=256, width=16):
    return torch.utils.data.TensorDataset(torch.zeros(rows, width), torch.arange(rows) % 2)

def net(width=2):
    return nn.Sequential(nn.Linear(16, width), nn.Tanh(), nn.Linear(width, 2))

def giant():
    layers = nn.Linear(16, 2**17), nn.Linear(2**17, 2**17), nn.Linear(2**17, 2)
    return nn.Sequential(*layers).bfloat16()  # A run would upcast it.

def peeking(model, batch):
    loss = model(batch[0]).mean()
    print(loss.item())
    return loss

def drawing(model, batch):
    return model(batch[0]).mean() * random.random()

def failing(model, batch):
    return 1 / 0

class Hungry(nn.Module):
    '''Sorting needs all of its input at once: 64 MiB for each example.'''
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(2))
    def forward(self, x):
        wide = (x[:, :1] + torch.arange(2**24, device=x.device).float()).view(len(x), -1, 128)
        return wide.sin().sort(dim=1).values.mean((1, 2))[:, None] * self.scale
"""


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "mine.py").write_text(CODE)
    (tmp_path / "r.yaml").write_text("model: mine:net\ndata: mine:data\nbatch_size: 8\n")


def plan(*words, status=0):
    """The plans, and what was said about progress."""
    done = subprocess.run([*COMMAND, "plan", *words, "--json"], capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()], done.stderr


@pytest.mark.needs_libtpu
def test_a_plan_needs_no_download_and_is_compiled_only_once():
    words = str(RECIPES / "fashion_mnist.yaml"), "model=mlp", "--tpu", "v5e-8"
    (first,), said = plan(*words)
    assert said.count("Compiling") == 2
    assert not Path("data").exists()
    assert (first["tpu"], first["cores"], first["fits"]) == ("v5e-8", 8, True)
    assert first["steps"] == 3 * (60_000 // 128)
    assert first["memory"]["weights"] == 4 * first["parameters"]
    assert 70_000 * 28 * 28 < first["memory"]["data"] < first["memory_bytes"]
    assert first["memory_limit_bytes"] == pytest.approx(15.75 * GIB, rel=1e-3)
    assert first["examples_per_second"] * first["step_seconds"] == pytest.approx(128)
    assert first["run_seconds"] > first["steps"] * first["step_seconds"]

    table = xlatrain("plan", *words)
    assert "Compiling" not in table
    assert f"{first['examples_per_second']:,.0f}" in table
    assert "estimated" in table


@pytest.mark.slow
@pytest.mark.needs_libtpu
def test_a_model_larger_than_this_machines_memory_is_told_not_to_fit():
    (found,), _ = plan("r.yaml", "model=mine:giant", "--tpu", "v3-8", status=1)
    assert not found["fits"]
    assert found["step_seconds"] is None
    assert found["memory_bytes"] >= 3 * 64 * GIB
    assert "at any batch size" in found["advice"][0]
    assert "adafactor" in found["advice"][1]


@pytest.mark.needs_libtpu
def test_a_step_that_reads_a_value_gets_its_line():
    said = xlatrain("plan", "r.yaml", "objective=mine:peeking", "--tpu", "v5e-1", status=2)
    assert "needs a tensor's value on the host" in said
    assert "print(loss.item())" in said
    assert "Traceback" not in said


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--tpu", "v5e-8,v9-8"], "no TPU 'v9-8'"),
        (["global_batch_size=12", "--tpu", "v4-8", "--tpu", "v5e-8"], "among 8 cores"),
    ],
)
def test_bad_requests_are_refused_before_any_work(words, cause):
    said = xlatrain("plan", "r.yaml", *words, status=2)
    assert cause in said
    assert "Tracing" not in said


@pytest.mark.slow
@pytest.mark.needs_libtpu
def test_a_users_exception_keeps_its_traceback():
    said = xlatrain("plan", "r.yaml", "objective=mine:failing", "--tpu", "v5e-1", status=1)
    assert "return 1 / 0" in said


@pytest.mark.slow
@pytest.mark.needs_libtpu
def test_a_step_that_cannot_be_replayed_is_planned_with_a_warning():
    plans, _ = plan("r.yaml", "objective=mine:drawing", "--tpu", "v2-8", "--tpu", "v5e-1")
    assert [(found["tpu"], found["cores"]) for found in plans] == [("v2-8", 8), ("v5e-1", 1)]
    assert plans[0]["communication_seconds"] > plans[1]["communication_seconds"] == 0
    assert "random generator" in plans[0]["notes"][0]


@pytest.mark.slow
@pytest.mark.needs_libtpu
def test_the_largest_batch_fits_and_twice_that_does_not():
    words = "r.yaml", "model=mine:Hungry", "data.args.rows=4096", "steps_per_execution=1"
    (found,), _ = plan(*words, "--tpu", "v5e-1", "--max-batch")
    assert found["fits"]
    assert 8 < found["max_batch_size"] == found["batch_size"] < 256
    (more,), _ = plan(*words, f"batch_size={2 * found['batch_size']}", "--tpu", "v5e-1", status=1)
    assert more["memory_bytes"] > more["memory_limit_bytes"]


@pytest.mark.slow
@pytest.mark.needs_libtpu
def test_a_plan_of_an_image_folder_counts_what_a_run_counts():
    for number in range(48):
        file = Path(f"pictures/train/{number % 3}/{number}.png")
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), (number, 0, 0)).save(file)
    keys = "model=cnn data.root=pictures data.image_size=16 data.cache=true data.val_fraction=0.25"
    keys += " batch_size=2 accumulate=2 epochs=2 schedule.warmup_steps=1 cores=4"
    words = str(RECIPES / "image_folder.yaml"), *keys.split()
    before = set(Path("pictures").rglob("*"))
    (found,), _ = plan(*words, "--tpu", "v4-8")
    assert set(Path("pictures").rglob("*")) == before
    xlatrain(*words, "output_dir=run")
    assert found["steps"] == summary("run")["steps"] == 4
    assert found["step_flops"] == summary("run")["step_flops"]


@pytest.mark.slow
@pytest.mark.needs_libtpu
def test_text_is_planned_with_neither_files_nor_a_tokenizer():
    sizes = {"num_layers": 1, "d_model": 32, "d_ff": 64, "num_heads": 1, "vocab_size": 128}
    small = [f"model.args.{key}={value}" for key, value in sizes.items()]
    (found,), _ = plan(str(RECIPES / "t5_base.yaml"), *small, "--tpu", "v3-8")
    assert found["tokens_per_second"] == pytest.approx(640 * found["examples_per_second"])
    assert found["run_seconds"] == pytest.approx(2**19 * found["step_seconds"])
    assert any("Packed rows are not counted" in note for note in found["notes"])
