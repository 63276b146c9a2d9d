"""Using a run again: its best model, its checkpoints, and test-time augmentation."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from harness import summary
from reference import blobs, small_net
from torch import nn

from xlatrain import InputError, Trainer
from xlatrain.training.outputs import call_model

X, Y = blobs(64)
# Learning the training labels only gets these more wrong, so the first evaluation is the best.
WRONG = (X[:21], (Y[:21] + 1) % 3)
FRESH_PROCESS = """
import sys, torch, xlatrain
from torch import nn
net = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3))
torch.save(xlatrain.Trainer.load(sys.argv[1], model=net, cores=2).predict(torch.load("x")), "y")
"""


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    return Trainer(
        model=small_net(),
        data=((X, Y), WRONG),
        loss=nn.CrossEntropyLoss(),
        optimizer=lambda weights: torch.optim.Adam(weights, 0.05),
        checkpoint={"every_steps": 4, "keep": 2},
        epochs=4,
        batch_size=16,
        output_dir=tmp_path_factory.mktemp("run"),
    ).fit()


def test_a_fresh_process_predicts_what_the_best_model_does(result):
    torch.save(WRONG, "x")
    subprocess.run([sys.executable, "-c", FRESH_PROCESS, str(result.run_dir)], check=True)

    best, (x, y) = result.best_model, WRONG
    assert summary(result.run_dir)["best_step"] == 4
    assert F.cross_entropy(best(x), y).item() == pytest.approx(result.history[0]["val_loss"], 1e-5)
    torch.testing.assert_close(torch.load("y"), best(x).detach())


def test_any_kept_step_is_scored_on_the_data_that_is_given(result):
    trained = Trainer.load(result.run_dir, 12, model=small_net(), loss=nn.CrossEntropyLoss())
    (logged,) = (record for record in result.history if record["step"] == 12)
    assert trained.evaluate(WRONG)["val_loss"] == pytest.approx(logged["val_loss"], 1e-5)


def test_what_the_folder_cannot_hold_is_asked_for(result):
    def load(*checkpoint, **keys):
        return Trainer.load(result.run_dir, *checkpoint, model=small_net(), **keys)

    for message, attempt in {
        "model.name: this run was given Python": lambda: Trainer.load(result.run_dir),
        "loss.name: this run": lambda: load().evaluate(WRONG),
        "data.name: this run": lambda: load(loss="cross_entropy").evaluate(),
        "a step that it kept: 4, 12, 16": lambda: load(8),
        "To train on": lambda: load("last").fit(),
        "passes must be": lambda: load().predict(X, passes=0),
    }.items():
        with pytest.raises(InputError, match=message):
            attempt()


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 200

    def __getitem__(self, index):
        return torch.cat([torch.randn(1), torch.zeros(5)])


class Unchanged(nn.Sequential):
    def forward(self, x):
        return x


def shaken(batch, training):
    return batch + F.pad(torch.randn_like(batch[:, :1]), (1, 4)) if training else batch


def test_each_pass_draws_anew_on_the_host_and_on_the_device(result):
    keys = {"model": Unchanged(*small_net()), "data": {"device_transform": shaken}}
    mean = Trainer.load(result.run_dir, **keys).predict(Noisy(), passes=9)
    # The means of 9 draws, and of 8 with one plain pass.
    assert mean.std(0)[:3].tolist() == pytest.approx([1 / 3, 8**0.5 / 9, 0], abs=0.06)


def test_a_model_is_not_handed_targets_that_it_does_not_take():
    model = nn.Linear(6, 3)
    for batch in ((X, Y), {"input": X, "labels": Y}):
        assert call_model(model, batch, None).equal(model(X))


def test_a_run_of_the_first_format_loads():
    run = Path(__file__).parents[1] / "stored" / "format-1" / "run"
    with pytest.raises(InputError, match="a step that it kept: 8"):
        Trainer.load(run, 3)
