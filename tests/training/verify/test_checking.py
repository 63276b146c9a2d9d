"""`xlatrain check` passes what is right, and says where the rest goes wrong."""

import pytest
from harness import xlatrain

MODELS = """
import os
import torch
import torch.nn.functional as F
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Dropout(0.5)
        )
        self.mix, self.head = nn.TransformerEncoderLayer(36, 2, 8), nn.Linear(144, 10)

    def activate(self, x):
        return F.elu(x[:, torch.randperm(144, device=x.device)])

    def forward(self, x):
        x = self.features(x + 0.1 * torch.randn_like(x)).flatten(2)
        return self.head(self.activate(self.mix(x).flatten(1)))

class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(64, 16), nn.Linear(16, 10)

    def forward(self, x):
        return self.last(self.activate(self.first(x.flatten(1))))

class Sly(Small):
    # Counts its calls where no check looks, and changes once the trial runs are over.
    def activate(self, x):
        side = "CALLS_" + x.device.type
        os.environ[side] = os.environ.get(side, "") + "."
        return x * (1 if len(os.environ[side]) < 6 else 2)

class Skewed(Small):
    def activate(self, x):
        return F.leaky_relu(x, 0.1 if x.is_cpu else 0.11)

class Branching(Small):
    def activate(self, x):
        if not x.is_cpu:
            x = x.clamp(max=0.2)
        return x.tanh()

class Steep(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.neg()

    @staticmethod
    def backward(context, gradient):
        return -gradient * (1 if gradient.is_cpu else 1.01)

class WrongGradient(Small):
    activate = staticmethod(Steep.apply)

class Drifting(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight -= weight.grad * (0.1 if weight.is_cpu else 0.101)

def adversarial(model, optimizers, batch):
    for name, sign in (("last", 1), ("first", -1)):
        optimizers[name].zero_grad()
        loss = sign * F.cross_entropy(model(batch[0]), batch[1])
        loss.backward()
        optimizers[name].step()
    return loss

class Smooth(Small):
    activate = staticmethod(F.selu)
"""
OWN_STEP = """
step: checked:adversarial
optimizers: {first: {name: adam, match: first}, last: {name: sgd, match: last, clip_norm: 0.1}}
"""


def check(tmp_path, model, status, more="", steps=2):
    (tmp_path / "checked.py").write_text(MODELS)
    recipe = f"model: checked:{model}\ndata: {{name: digits, crop: 0.2}}\n{more}"
    (tmp_path / "r.yaml").write_text(recipe)
    printed = xlatrain("check", "r.yaml", "--steps", steps, status=status)
    assert "The step can be replayed." in printed
    assert ("It does NOT agree" if status else "It agrees") in printed
    return printed


@pytest.mark.parametrize(("model", "more"), [("Net", ""), ("Smooth", OWN_STEP)])
def test_a_sound_step_agrees(tmp_path, model, more, backend):
    check(tmp_path, model, 0, f"backend: {backend}\n{more}")


def test_python_that_changes_later_is_told_to_turn_capture_off(tmp_path):
    assert "capture=false" in check(tmp_path, "Sly", 1, steps=8)


@pytest.mark.parametrize(
    ("model", "more", "operation", "line"),
    [
        ("Skewed", OWN_STEP, "leaky_relu", "return F.leaky_relu("),
        ("Branching", "", "clamp", "x = x.clamp(max=0.2)"),
        ("WrongGradient", "", "neg", "return x.neg()"),
    ],
)
def test_a_small_difference_is_traced_to_its_operation(tmp_path, model, more, operation, line):
    printed = check(tmp_path, model, 1, more)
    assert f"The first operation that differs is {operation}," in printed
    assert "checked.py:" in printed and line in printed, printed
    assert "capture=false" not in printed


def test_an_update_that_differs_points_at_the_optimizer(tmp_path):
    printed = check(tmp_path, "Smooth", 1, "optimizer: checked:Drifting")
    assert "look at the optimizer" in printed and "capture=false" not in printed
