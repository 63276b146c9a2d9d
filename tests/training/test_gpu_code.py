"""A `Trainer` replays code that was written for a GPU or the CPU, and learns what PyTorch does."""

from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from harness import xlatrain
from reference import assert_same_weights, blobs, small_net, train
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

from xlatrain import InputError, Trainer

DATA = blobs(64)
CHECKED = """
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

def net():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 16), nn.Dropout(0.5), nn.Linear(16, 10))

def objective(model, batch):
    x, y = batch
    with torch.autocast("cuda"):
        logits = checkpoint(model, x + torch.randn(x.shape), use_reentrant=False)
    return nn.functional.cross_entropy(logits + torch.arange(10), y, reduction="none")[y > 2].mean()
"""


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.offsets = small_net(), torch.linspace(0, 1, 3)

    def forward(self, x):
        x = x + 0 * torch.randn(x.shape) + (x > 0).type(x.type())
        return checkpoint(self.body, x, use_reentrant=False) + self.offsets


def masked_mean(model, batch):
    x, y = batch
    return F.cross_entropy(model(x), y, reduction="none")[x[:, 0] > 0].mean()


def test_a_masked_mean_is_that_of_all_cores_examples(where):
    model, keys = Net(), {"optimizer": {"name": "sgd", "lr": 0.3}, "global_batch_size": 32}
    keys |= where | {"cores": min(where["cores"], 2), "max_steps": 4, "capture": True}
    result = Trainer(model=model, data=DATA, objective=masked_mean, **keys).fit()

    expected, _ = train(model, DATA, 4, 32, partial(optim.SGD, lr=0.3), objective=masked_mean)
    assert_same_weights(result.model, expected)


@pytest.mark.slow
def test_check_finds_no_difference():
    Path("checked.py").write_text(CHECKED)
    Path("r.yaml").write_text("model: checked:net\nobjective: checked:objective\ndata: digits")
    printed = xlatrain("check", "r.yaml", "--steps", 2)
    assert "The step can be replayed." in printed
    assert "It agrees" in printed


@pytest.mark.slow
def test_a_step_with_cudas_scaler():
    scaler, model = torch.amp.GradScaler("cuda"), small_net()

    def step(model, optimizers, batch):
        optimizer = optimizers["main"]
        optimizer.zero_grad()
        loss = F.cross_entropy(model(batch[0]), batch[1])
        ((scaler.scale(loss) + loss * scaler.get_scale()) / 2).backward()
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        return loss

    keys = {"optimizers": {"main": {"name": "sgd", "lr": 0.3}}, "batch_size": 16, "max_steps": 4}
    result = Trainer(model=model, data=DATA, step=step, cores=2, **keys).fit()
    assert_same_weights(result.model, train(model, DATA, 4, 32, partial(optim.SGD, lr=0.3))[0])


@pytest.mark.slow
def test_an_optimizer_whose_state_starts_from_zeros_as_advised_is_replayed():
    class Averaging(optim.Optimizer):
        def __init__(self, params, start):
            super().__init__(params, {"lr": 0.1})
            self.start = start

        @torch.no_grad()
        def step(self):
            for p in self.param_groups[0]["params"]:
                mean = self.state[p].setdefault("mean", self.start(p.grad))
                p.sub_(0.1 * mean.lerp_(p.grad, 0.5))

    def fit(start):
        keys = {"data": DATA, "max_steps": 2, "cores": 1, "batch_size": 32, "capture": True}
        return Trainer(model=model, optimizer=partial(Averaging, start=start), **keys).fit()

    model = small_net()
    with pytest.raises(InputError, match="such as zeros"):
        fit(torch.clone)
    expected, _ = train(model, DATA, 2, 32, partial(Averaging, start=torch.zeros_like))
    assert_same_weights(fit(torch.zeros_like).model, expected)
