"""Using a run again: its best model, its checkpoints, and test-time augmentation."""

import json
import shutil
import subprocess
import sys
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from harness import summary
from PIL import Image
from reference import blobs, small_net
from safetensors import safe_open
from torch import nn

from xlatrain import InputError, Trainer
from xlatrain.models.files import start_from
from xlatrain.models.small import cnn
from xlatrain.runs.checkpoints import Checkpoint, CheckpointStore
from xlatrain.runs.folder import RunFolder
from xlatrain.runs.reopening import reopen
from xlatrain.training.objectives.outputs import call_model

FORMAT_1 = Path(__file__).parents[2] / "stored" / "format-1" / "run"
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


def test_each_way_to_the_weights_names_its_step(capsys):
    keys = {"optimizer": {"lr": 0.05}, "epochs": 2, "batch_size": 16, "output_dir": "run"}
    trainer = Trainer(model=small_net(), data=((X, Y), WRONG), **keys)
    result = trainer.fit()
    ending = capsys.readouterr().out
    assert "holds step 8, the last, but step 4 has the best val_loss" in ending
    assert "result.best_model" in ending and "--checkpoint last" in ending
    assert (result.step, result.best_step) == (8, 4)
    with safe_open("run/model.safetensors", "pt") as file:
        assert file.metadata()["step"] == "8"

    torch.testing.assert_close(trainer.predict(X, checkpoint="best"), result.best_model(X).detach())
    assert f"step 4 of {result.run_dir} (the best; the last is step 8)" in capsys.readouterr().out
    scores = Trainer.load("run", model=small_net()).evaluate(WRONG, checkpoint="last")
    assert scores["val_loss"] == pytest.approx(result.metrics["val_loss"], 1e-5)
    assert f"step 8 of {result.run_dir} (the last; the best is step 4)" in capsys.readouterr().out


class Drifting(nn.Linear):
    """It keeps a number and a tensor in Python."""

    gain, center = 1.0, 0.0

    def forward(self, x):
        if self.training:
            self.gain, self.center = self.gain * 0.5, (self.center + x.mean(0).detach()) / 2
        return super().forward(x - self.center) * self.gain


def test_the_trained_model_has_the_attributes_that_training_changed(backend):
    keys = {"backend": backend, "batch_size": 32, "output_dir": "run"}
    trainer = Trainer(model=Drifting(6, 3), data=((X, Y), (X, Y)), **keys)
    result = trainer.fit()

    outputs = result.model(X).detach()
    assert result.model.gain == 0.25
    assert F.cross_entropy(outputs, Y).item() == pytest.approx(result.metrics["val_loss"], 1e-5)
    torch.testing.assert_close(trainer.predict(X), outputs)


def test_a_final_model_that_its_run_has_passed_is_not_started_from(result):
    shutil.copytree(result.run_dir, "run")
    CheckpointStore(RunFolder("run"), 1).save(Checkpoint(20, {"model/w": torch.zeros(1)}, {}))
    with pytest.raises(InputError, match=r"gone on to step 20.*still of step 16"):
        start_from(small_net(), "run", print, new_head=True)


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
    with pytest.raises(InputError, match="a step that it kept: 8"):
        Trainer.load(FORMAT_1, 3)


def test_a_run_that_was_killed_still_names_its_classes_and_columns():
    shutil.copytree(FORMAT_1, "run")
    later = Checkpoint(9, {"model/w": torch.zeros(1)}, {"classes": ["cat", "dog"]})
    CheckpointStore(RunFolder("run"), 1).save(later)
    assert Trainer.load("run").classes == ["cat", "dog"]
    live = {"summary": {"status": "running", "label_columns": ["image", "digit"]}}
    Path("run/live.json").write_text(json.dumps(live))
    assert reopen("run", "best", print).summary["label_columns"] == ["image", "digit"]


class WithMargin(nn.Sequential):
    def forward(self, x, labels=None):
        scores = super().forward(x)
        return scores if labels is None else scores - 5 * F.one_hot(labels, 10)


def test_a_bare_picture_comes_with_no_label():
    layers = cnn(input_shape=(1, 8, 8), num_classes=10, widths=[2])
    model = WithMargin(OrderedDict(layers.named_children()))
    keys = {"model": model, "objective": lambda model, batch: model(*batch).mean(), "cores": 1}
    found = Trainer.load(FORMAT_1, **keys).predict([Image.new("L", (8, 8), 255)])

    start_from(model, str(FORMAT_1 / "checkpoints" / "step-000000008"), print, new_head=False)
    white = torch.full((1, 1, 8, 8), (1 - 0.3053) / 0.376)
    torch.testing.assert_close(found, model.eval()(white).detach())


def test_texts_are_not_scored_without_their_labels():
    Path("run").mkdir()
    recipe = {"model": {"name": "hf_classifier", "config": "bert"}, "data": "text"}
    Path("run/recipe.yaml").write_text(json.dumps(recipe))
    with pytest.raises(InputError, match="from a file"):
        Trainer.load("run").evaluate([("good", "yes"), ("bad", "no")])


def test_scoring_one_fold_says_so(capsys):
    keys = {"data": {"folds": 3}, "eval": {"max_examples": None}, "batch_size": 599, "cores": 1}
    assert Trainer.load(FORMAT_1, **keys).evaluate()["val_examples"] == 1797 // 3
    assert "only the held-out fold" in capsys.readouterr().out
