"""Validation counts each example once, and a saved model can be used again."""

import json
import subprocess

import pytest
import torch
import torch.nn.functional as F
from harness import COMMAND, SUPPORT, summary, weights, xlatrain
from reference import blobs, small_net
from torch import nn
from torch.utils.data import IterableDataset

from xlatrain import Trainer

RECIPE = """
model: parts:net
data: {name: "parts:data", args: {held_out: 1003}}
optimizer: {name: adam, lr: 0.02}
epochs: 1
batch_size: 8
cores: 8
"""
PARTS = """
from reference import blobs, small_net
from torch import nn

def net(classes=3):
    model = small_net(nn.BatchNorm1d(16), nn.Dropout(0.2))
    model[-1] = nn.Linear(16, classes)
    return model

def data(held_out):
    return blobs(640), blobs(held_out, seed=1)

def unseen(held_out):
    return blobs(held_out, seed=1)
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("evaluation")
    (folder / "recipe.yaml").write_text(RECIPE)
    tests = str(SUPPORT)
    (folder / "parts.py").write_text(f"import sys; sys.path.append({tests!r})\n{PARTS}")
    xlatrain(folder / "recipe.yaml", f"output_dir={folder / 'run'}")
    return folder / "run"


def plain_scores(run, examples):
    model = small_net(nn.BatchNorm1d(16), nn.Dropout(0.2)).eval()
    model.load_state_dict(weights(run), strict=True)
    x, y = blobs(examples, seed=1)
    output = model(x).detach()
    return {
        "val_loss": pytest.approx(F.cross_entropy(output, y).item(), abs=1e-5),
        "val_accuracy": (output.argmax(1) == y).sum().item() / examples,
        "val_examples": examples,
    }


@pytest.mark.xdist_group("evaluation")
def test_1003_examples_on_8_cores_score_as_in_plain_pytorch(run):
    scores = {k: v for k, v in summary(run)["metrics"].items() if k.startswith("val_")}
    assert scores == plain_scores(run, 1003)
    confusion = torch.tensor(summary(run)["confusion"])
    assert confusion.sum(1).tolist() == blobs(1003, seed=1)[1].bincount().tolist()
    assert confusion.trace().item() / 1003 == scores["val_accuracy"]


@pytest.mark.xdist_group("evaluation")
def test_eval_scores_a_saved_run_on_fewer_examples_than_cores(run):
    printed = xlatrain("eval", run, "data.args.held_out=5", "batch_size=2")
    assert json.loads(printed.splitlines()[-1]) == plain_scores(run, 5)


@pytest.mark.slow
@pytest.mark.xdist_group("evaluation")
def test_eval_says_that_it_scores_a_share_and_keeps_that_out_of_a_pipe(run):
    keys = "data.name=parts:unseen", "data.val_fraction=0.1", "cores=1"
    done = subprocess.run([*COMMAND, "eval", run, *keys], capture_output=True, text=True)
    assert json.loads(done.stdout)["val_examples"] == 100
    assert "--whole" in done.stderr


@pytest.mark.xdist_group("evaluation")
def test_eval_whole_scores_all_of_data_that_has_no_validation_split(run):
    keys = "data.name=parts:unseen", "data.val_fraction=0.1", "cores=1"
    printed = xlatrain("eval", run, *keys, "--whole")
    assert json.loads(printed.splitlines()[-1]) == plain_scores(run, 1003)


@pytest.mark.xdist_group("evaluation")
def test_a_longer_run_compiles_nothing_more(run):
    xlatrain(run / "recipe.yaml", "epochs=5", "schedule=cosine", "output_dir=longer")
    assert summary("longer")["steps"] == 50
    assert summary("longer")["compiles"] == summary(run)["compiles"] == 3


@pytest.mark.xdist_group("evaluation")
def test_init_from_takes_a_runs_weights_under_a_new_head(run):
    keys = "model.args.classes=5", "model.freeze=[0]", "cores=1", "output_dir=tuned"
    printed = xlatrain(run / "recipe.yaml", f"init_from={run}", *keys)

    assert "4 has another shape" in printed
    assert weights("tuned")["0.weight"].equal(weights(run)["0.weight"])
    assert weights("tuned")["4.weight"].shape == (5, 16)


def test_streams_are_validated_once_and_predictions_keep_their_order(where):
    class Stream(IterableDataset):
        def __init__(self, x, y):
            self.x, self.y = x, y

        def __iter__(self):
            return zip(self.x, self.y, strict=True)

    x, y = blobs(77, seed=1)
    trainer = Trainer(
        model=small_net(),
        data=(Stream(*blobs(100)), Stream(x, y)),
        global_batch_size=32,
        epochs=2,
        **where,
    )
    result = trainer.fit()

    output = result.model(x).detach()
    assert [record["step"] for record in result.history] == [3, 6]
    assert result.metrics["val_examples"] == 77
    assert result.metrics["val_loss"] == pytest.approx(F.cross_entropy(output, y).item(), abs=1e-5)
    torch.testing.assert_close(trainer.predict(x.numpy()), output)


def test_early_stopping_keeps_the_best_checkpoint():
    x, y = blobs(64)
    result = Trainer(
        model=small_net(),
        data=((x, y), (x, (y + 1) % 3)),  # The better it trains, the worse it validates.
        optimizer={"name": "adam", "lr": 0.05},
        epochs=50,
        cores=2,
        early_stopping={"patience": 2},
        checkpoint={"every_steps": 1, "keep": 1},
    ).fit()

    assert [record["step"] for record in result.history] == [1, 2, 3]
    assert summary(result.run_dir)["best_step"] == 1
    kept = sorted(path.name for path in (result.run_dir / "checkpoints").iterdir())
    assert kept == ["step-000000001", "step-000000003"]
