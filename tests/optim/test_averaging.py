"""Stacked optimizers inside the compiled step, against torch's own averaging."""

import copy

import pytest
import torch
import torch.nn.functional as F
from harness import RECIPES, summary, xlatrain
from reference import assert_same_weights, blobs, global_batches, small_net
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn, update_bn

from xlatrain import Trainer

X, Y = blobs(320)


def normed_net():
    """BatchNorm comes first and apart, so that its batch does not change the gradients."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.norm = small_net(), nn.BatchNorm1d(3, affine=False)

        def forward(self, x):
            output = self.body(x)
            self.norm(output.detach())
            return output

    return Net()


@pytest.mark.parametrize("kind", ["swa", "ema"])
def test_adamw_inside_an_average_inside_lookahead(kind, where, tmp_path):
    model = normed_net()
    averaging = {"swa": {"start_step": 6, "every_steps": 3}, "ema": {"decay": 0.9}}[kind]
    keys = {
        "model": model,
        "data": ((X, Y), blobs(50, seed=1)),
        "optimizer": {"name": "adamw", "lr": 0.02, kind: averaging, "lookahead": True},
        "global_batch_size": 32,
        **where,
        "steps_per_execution": 4,
        "capture": True,
        "output_dir": tmp_path,
    }
    if kind == "swa":
        Trainer(**keys, max_steps=11).fit()
    result = Trainer(**keys, max_steps=23).fit()

    live = copy.deepcopy(model)
    slow = copy.deepcopy(live)
    average = AveragedModel(live, multi_avg_fn=get_ema_multi_avg_fn(0.9) if kind == "ema" else None)
    optimizer = torch.optim.AdamW(live.parameters(), lr=0.02)
    for step, rows in zip(range(1, 24), global_batches(320, 32), strict=False):
        optimizer.zero_grad()
        F.cross_entropy(live(X[rows]), Y[rows]).backward()
        optimizer.step()
        if kind == "ema" or (step > 6 and step % 3 == 0):
            average.update_parameters(live)
        if step % 5 == 0:
            with torch.no_grad():
                for fast, kept in zip(live.parameters(), slow.parameters(), strict=True):
                    fast.copy_(kept.lerp_(fast, 0.5))
    first_epoch = [rows for _, rows in zip(range(10), global_batches(320, 32), strict=False)]
    cores = where["cores"]
    update_bn([X[rows[core::cores]] for rows in first_epoch for core in range(cores)], average)

    average.module.norm.num_batches_tracked.fill_(23)
    assert_same_weights(result.model, average.module)
    x, y = blobs(50, seed=1)
    loss = F.cross_entropy(average.eval()(x), y).item()
    assert result.metrics["val_loss"] == pytest.approx(loss, abs=1e-4)


def test_mixup_blends_inputs_and_labels_by_one_share_from_its_beta():
    """With one-hot inputs and a constant guess, the inputs reveal the share that the loss used."""

    class Probe(nn.Module):
        def __init__(self):
            super().__init__()
            self.bias = nn.Parameter(torch.zeros(()))
            self.register_buffer("shares", torch.zeros(400))

        def forward(self, x):
            self.shares.copy_(torch.cat([self.shares[1:], x[0].max()[None]]))
            return x + self.bias

    result = Trainer(
        model=Probe(),
        data={"name": (torch.eye(2), torch.arange(2)), "mixup": 2.0},
        batch_size=2,
        max_steps=400,
        log_every=1,
        capture=True,
    ).fit()

    share = result.model.shares
    assert share.mean() == pytest.approx(11 / 16, abs=0.02)  # Of max(s, 1 - s) under Beta(2, 2).
    mixed = torch.stack([share, 1 - share], dim=1)
    losses = torch.tensor([record["train_loss"] for record in result.history])
    torch.testing.assert_close(losses, F.cross_entropy(mixed, mixed, reduction="none"))


@pytest.mark.slow
def test_the_stacked_recipe_learns():
    xlatrain(RECIPES / "stacked_optimizers.yaml", "cores=8", "capture=true", "output_dir=run")
    assert summary("run")["metrics"]["val_accuracy"] > 0.95
