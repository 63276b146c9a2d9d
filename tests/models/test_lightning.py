"""A LightningModule trains as Lightning trains it, or is refused by name."""

import copy
from functools import partial
from itertools import islice
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from reference import assert_same_weights, blobs, global_batches, small_net
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

from xlatrain import InputError, Trainer
from xlatrain.models.lightning.adapting import keys_from_model
from xlatrain.models.lightning.steps import objective
from xlatrain.recipe.loading import load_recipe, make_recipe
from xlatrain.recipe.writing import to_yaml

L, torchmetrics = map(pytest.importorskip, ("lightning", "torchmetrics"))
X, Y = blobs(32)


class Net(L.LightningModule):
    def __init__(self, lr=0.05):
        super().__init__()
        self.save_hyperparameters()
        self.layers = small_net(nn.Linear(16, 16))
        self.layers[0].bias.requires_grad_(False)

    def forward(self, x):
        return self.layers(x + torch.ones(6, device=self.device))

    def training_step(self, batch, batch_idx):
        x, y = batch
        weight = 1 + self.global_step / 4
        loss = F.l1_loss(self(x), F.one_hot(y, 3).float()) * weight
        self.log("train_loss", loss, prog_bar=True)
        self.log("weight", weight)
        return {"loss": loss, "inputs": x}

    def validation_step(self, batch, batch_idx):
        x, y = batch
        scores = self(x)
        accuracy = (scores.argmax(1) == y).float().mean()
        self.log_dict({"val_loss": F.cross_entropy(scores, y), "val_acc": accuracy})

    def configure_optimizers(self):
        groups = [{"params": self.layers[0].parameters(), "lr": 0.01}]
        groups += [{"params": self.layers[3].parameters()}]
        optimizer = optim.SGD(groups, self.hparams.lr, momentum=0.9)
        return [optimizer], [lr_scheduler.StepLR(optimizer, 1, 0.5)]


class Cycling(Net):
    def configure_optimizers(self):
        optimizer = optim.AdamW(self.parameters())
        steps = self.trainer.estimated_stepping_batches
        scheduler = lr_scheduler.OneCycleLR(optimizer, self.hparams.lr, total_steps=steps)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }


class Plateauing(Net):
    def configure_optimizers(self):
        optimizer = optim.Adam(self.parameters(), self.hparams.lr)
        scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "val_loss"}


class Batches:
    """The global batches that xlatrain takes in the epoch where Lightning's `trainer` stands."""

    def __init__(self, trainer):
        self.trainer = trainer

    def __len__(self):
        return 2

    def __iter__(self):
        first = 2 * self.trainer.current_epoch
        return ((X[rows], Y[rows]) for rows in islice(global_batches(32, 16), first, first + 2))


@pytest.mark.parametrize(
    "kind", [Net, *(pytest.param(kind, marks=pytest.mark.slow) for kind in (Cycling, Plateauing))]
)
def test_it_trains_as_under_lightnings_trainer(kind, backend, monkeypatch):
    # Lightning would ask torch_xla, and that a cloud's metadata server, whether there is a TPU.
    monkeypatch.setattr(L.pytorch.accelerators.XLAAccelerator, "is_available", lambda *_: False)
    model, quiet = kind(), {"logger": False, "enable_checkpointing": False}
    theirs = L.Trainer(accelerator="cpu", max_epochs=3, gradient_clip_val=0.5, **quiet)
    expected = copy.deepcopy(model)
    theirs.fit(expected, Batches(theirs), DataLoader([(X, Y)], None))
    result = Trainer(
        model=model,
        data=((X, Y), (X, Y)),
        optimizer={"clip_norm": 0.5},
        global_batch_size=16,
        epochs=3,
        cores=1 if backend == "torch_tpu" else 2,
        capture=True,
        backend=backend,
    ).fit()
    assert_same_weights(result.model, expected)
    for name in "val_loss", "val_acc":
        assert result.metrics[name] == pytest.approx(theirs.callback_metrics[name].item(), 1e-4)
    assert result.metrics["train_logged_weight"] == pytest.approx(1 + 2.5 / 4)


@pytest.mark.slow
def test_its_run_is_loaded_and_resumed_by_the_same_methods():
    keys = {"model": Cycling, "data": ((X, Y), (X, Y)), "batch_size": 16, "output_dir": "run"}
    result = Trainer(**keys, epochs=2).fit()
    loaded = Trainer.load("run", "last", model=Cycling, data=keys["data"])
    assert loaded.evaluate()["val_acc"] == result.metrics["val_acc"]
    torch.testing.assert_close(loaded.predict(X), result.model(X).detach())
    assert Trainer(**keys, epochs=2).fit().metrics["val_loss"] == result.metrics["val_loss"]
    with pytest.raises(InputError, match="another recipe"):
        Trainer(**keys, epochs=2, loss="cross_entropy").fit()


@pytest.mark.slow
def test_with_a_loss_and_an_optimizer_it_is_a_plain_module():
    model = changed(on_train_start=lambda self: None)
    trainer = Trainer(model=model, data=(X, Y), loss="cross_entropy", optimizer="sgd")
    result = trainer.fit()
    assert result.metrics["train_loss"] == pytest.approx(F.cross_entropy(model(X), Y).item(), 1e-4)
    torch.testing.assert_close(trainer.predict(X), result.model(X).detach())


def replaced(model, **keys):
    recipe = make_recipe(model="nets:Net", data="digits", **keys)
    Path("recipe.yaml").write_text(to_yaml(recipe))
    given, stored = (
        set(keys_from_model(each, model, True, 10, print))
        for each in (recipe, load_recipe("recipe.yaml"))
    )
    assert given == stored
    return given


def test_what_the_recipe_names_wins_even_if_it_is_the_default():
    loss, optimizer = {"loss", "objective"}, {"optimizer", "schedule"}
    assert replaced(Net()) == loss | optimizer
    assert replaced(Net(), loss="cross_entropy") == optimizer
    assert replaced(Net(), optimizer="adam") == replaced(Net(), optimizer={"lr": 0.1}) == loss
    assert replaced(small_net()) == replaced(L.LightningModule()) == set()


def changed(**members):
    return type("Changed", (Net,), members)()


def scheduled(**configuration):
    def configure_optimizers(self):
        optimizer = optim.SGD(self.parameters())
        scheduler = {"scheduler": lr_scheduler.StepLR(optimizer, 1), **configuration}
        return [{"optimizer": optimizer, "lr_scheduler": scheduler}]

    return changed(configure_optimizers=configure_optimizers)


def two_optimizers(self):
    return [optim.SGD(self.layers[i].parameters()) for i in (0, 3)]


REFUSED = {
    "automatic_optimization": (partial(changed, automatic_optimization=False), {}),
    "on_train_epoch_start": (partial(changed, on_train_epoch_start=lambda self: None), {}),
    "optimizer_step": (partial(changed, optimizer_step=lambda self, *_: None), {}),
    "one optimizer": (partial(changed, configure_optimizers=two_optimizers), {}),
    "`datamodule`": (partial(changed, configure_optimizers=lambda s: s.trainer.datamodule), {}),
    "frequency of 2": (partial(scheduled, frequency=2), {}),
    "so does the recipe": (scheduled, {"schedule": "cosine"}),
    "monitors 'val_loss'": (Plateauing, {"eval": {"metric": "val_acc"}}),
    "eval.every_steps": (Plateauing, {"eval": {"every_steps": 3}}),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_honoured_is_refused(cause):
    make, keys = REFUSED[cause]
    with pytest.raises(InputError, match=cause):
        replaced(make(), **keys)


REFUSED_STEPS = {
    "batch_idx": lambda self, batch, index: index % 2,
    "`current_epoch`": lambda self, batch, _: self.current_epoch,
    "`logger`": lambda self, batch, _: self.logger.experiment,
    "torchmetrics": lambda self, batch, _: self.accuracy(self(batch[0]), batch[1]),
    "reduce_fx": lambda self, batch, _: self.log("most", 1.0, reduce_fx="max"),
    "skip a batch": lambda self, batch, _: None,
}


@pytest.mark.parametrize("cause", REFUSED_STEPS)
def test_a_step_that_needs_lightnings_trainer_is_refused(cause):
    model = changed(training_step=REFUSED_STEPS[cause])
    model.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
    with pytest.raises(InputError, match=cause):
        objective(model, (X, Y), torch.tensor(0))


def test_the_training_step_gives_the_loss_that_validation_does_not():
    def validation_step(self, batch):
        self.log("val_largest", batch[0].max())
        return self(batch[0])

    model = changed(validation_step=validation_step).eval()
    expected = {"largest": X.max(), "loss": F.l1_loss(model(X), F.one_hot(Y).float())}
    torch.testing.assert_close(objective(model, (X, Y), torch.tensor(0)), expected)
