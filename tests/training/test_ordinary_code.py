"""Code that plain PyTorch runs one way is read the same way by the trainer."""

import copy
import typing
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from reference import assert_same_weights, blobs, global_batches, small_net, train
from torch import nn, optim
from torch.optim import lr_scheduler

from xlatrain import InputError, Trainer
from xlatrain.compiled.transforms.optimizer_settings import Setting
from xlatrain.optim.schedules import build_schedule
from xlatrain.recipe.schema import Schedule
from xlatrain.training.objectives.metrics import is_higher_better

X, Y = blobs(64)


class Merging(nn.Linear):
    """As loralib's layers do, it adds its adapter to its weight for as long as it is evaluated."""

    kind, other = list[int], typing.Callable[[int], int]

    def __init__(self):
        super().__init__(6, 3)
        self.adapter, self.merged = nn.Parameter(torch.zeros(3, 6)), False
        self.weight.requires_grad_(False)

    def train(self, mode=True):
        if mode == self.merged:
            self.weight.data += -self.adapter if mode else self.adapter
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else F.linear(x, self.adapter))


class Distilling(nn.Module):
    def __init__(self):
        super().__init__()
        self.teacher = small_net(nn.BatchNorm1d(16), nn.Dropout(0.5)).requires_grad_(False)
        self.norm, self.student = nn.BatchNorm1d(6), Merging()
        self.register_buffer("queue", torch.zeros(6))

    def forward(self, x):
        if self.training:
            self.queue.copy_(x[0])
        return self.student(self.norm(x)) + self.teacher(x)

    def training_step(self, batch, index):
        raise NotImplementedError


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.ones(()))

    def forward(self, output, target):
        loss = F.cross_entropy(output * self.temperature, target)
        return {"loss": loss, "training": float(self.training), "f1": 2 - loss}


def test_modes_buffers_rates_and_the_metrics_direction(capsys):
    torch.manual_seed(0)
    model, schedule = Distilling().eval(), partial(lr_scheduler.StepLR, step_size=1, gamma=0.7)
    trainer = Trainer(
        model={"name": model, "keep_eval": "norm"},
        data=((X, Y), (X, Y)),
        loss=Tempered().requires_grad_(False),
        optimizer=lambda params: optim.SGD(params, lr=np.logspace(-0.5, -3, 3)[0]),
        schedule={"name": schedule, "interval": "step"},
        eval={"metric": "val_f1"},
        cores=2,
        batch_size=8,
        epochs=2,
        capture=True,
    )
    result = trainer.fit()

    def objective(net, batch):
        net.teacher.eval(), net.norm.eval()
        return F.cross_entropy(net(batch[0]), batch[1])

    sgd = partial(optim.SGD, lr=10**-0.5)
    expected, _ = train(copy.deepcopy(model), (X, Y), 8, 16, sgd, schedule, objective=objective)
    assert_same_weights(result.model, expected.eval())
    last = next(rows for step, rows in enumerate(global_batches(64, 16)) if step == 7)
    assert result.model.queue.equal(X[last[0]])
    assert result.metrics["val_loss"] == pytest.approx(F.cross_entropy(expected(X), Y).item(), 1e-4)
    assert (result.metrics["train_training"], result.metrics["val_training"]) == (1, 0)
    torch.testing.assert_close(trainer.predict(X), expected(X).detach(), atol=1e-4, rtol=0)
    printed = capsys.readouterr().out
    for line in (
        "Kept in evaluation mode: teacher, norm.",
        "Switched from evaluation to training mode: the whole model.",
        "The best checkpoint has the highest val_f1.",
        "The model's training_step will not be called",
    ):
        assert line in printed


SUSPECT = {
    r"parameters \(temperature\) that would not be trained": {"loss": Tempered},
    "seems sized for its 2 epochs": {"schedule": partial(lr_scheduler.CosineAnnealingLR, T_max=2)},
    "val_score does not tell which way": {"eval": {"metric": "val_score"}},
}


@pytest.mark.parametrize("cause", SUSPECT)
def test_a_run_does_not_start_on_a_guess(cause):
    with pytest.raises(InputError, match=cause):
        Trainer(model=small_net(), data=(X, Y), batch_size=8, epochs=2, **SUSPECT[cause]).fit()


def rates(scheduler, lr=0.1, **keys):
    notes, section = [], Schedule(name=scheduler, **keys)
    curves = build_schedule(section, [{"lr": lr, "params": []}], 200, 20, notes.append)
    return curves[Setting(0, "lr")](np.arange(200)), notes


@pytest.mark.parametrize("lr", [0.5, np.float32(0.5), np.float64(0.5), torch.tensor(0.5)], ids=repr)
def test_a_rate_of_any_type_follows_its_scheduler(lr):
    found, notes = rates(partial(lr_scheduler.StepLR, step_size=50, gamma=0.5), lr)
    assert found.tolist() == [0.5 / 2 ** (step // 50) for step in range(200)]
    assert (float(lr), notes) == (0.5, [])


@pytest.mark.parametrize(
    "scheduler",
    [
        partial(lr_scheduler.CosineAnnealingLR, T_max=10),
        partial(lr_scheduler.MultiStepLR, milestones=[5, 8]),
        partial(lr_scheduler.ExponentialLR, gamma=0.9),
        partial(lr_scheduler.LambdaLR, lr_lambda=lambda epoch: max(1 - epoch / 10, 0)),
    ],
)
def test_a_scheduler_sized_in_epochs_is_doubted_and_can_be_stepped_by_epoch(scheduler):
    by_step, notes = rates(scheduler)
    assert "schedule.interval" in notes[0]

    by_epoch, notes = rates(scheduler, interval="epoch")
    assert (by_epoch.tolist(), notes) == (by_step[:10].repeat(20).tolist(), [])


def test_a_metrics_name_tells_which_way_is_better():
    higher = "accuracy", "top5_accuracy", "f1", "macro_F1", "dice", "mIoU", "auc", "r2", "rougeL"
    lower = "loss", "dice_loss", "rmse", "mae", "top1_error", "perplexity", "wer"
    assert all(is_higher_better(f"val_{name}") for name in higher)
    assert is_higher_better("val_reward/edit_distance")
    assert {is_higher_better(f"val_{name}") for name in lower} == {False}
    assert {is_higher_better(f"val_{name}") for name in ("score", "negative_elbo")} == {None}
