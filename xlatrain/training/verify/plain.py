"""The step in plain PyTorch, on the CPU."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from xlatrain.models.frozen import in_fp32
from xlatrain.optim.building import build_optimizer
from xlatrain.seeding import seeded
from xlatrain.training.objectives.metrics import Scores, weigh
from xlatrain.training.step.batches import Batch
from xlatrain.training.step.forward import Forward
from xlatrain.training.step.update import ScheduledOptimizer, Update
from xlatrain.training.verify.fixed_randomness import FixedRandomness
from xlatrain.trees import Named

_LOSS_GAP, _UPDATE_GAP = 2e-4, 1e-3
# One ReLU that rounding turns the other way moves a deep net's gradients by a hundredth. Smaller
# faults show when the operations are compared one by one.
_GRADIENT_GAP = 5e-2


class DeviceStep(NamedTuple):
    """What one step did on the device, copied to the host."""

    batch: Batch
    loss: float
    # Those that each call of an optimizer's `step()` was given.
    gradients: list[Named]
    weights_after: Named


class Comparison(NamedTuple):
    """How far a step on the device was from PyTorch's. A gap is a share of the longer vector."""

    loss: float
    plain_loss: float
    gradient_gap: float
    update_gap: float

    @property
    def agrees(self) -> bool:
        return (
            abs(self.loss - self.plain_loss) <= _LOSS_GAP * abs(self.plain_loss) + 1e-6
            and self.gradient_gap <= _GRADIENT_GAP
            and self.update_gap <= _UPDATE_GAP
        )


def run_users_code(
    forward: Forward, model: nn.Module, optimizers: dict[Any, Any], batch: Batch, step: torch.Tensor
) -> torch.Tensor:
    """Take a step with `optimizers`, on either side. Gives the loss's total and its normalizer."""
    examples, indices = batch["examples"], batch["indices"]
    for transform in forward.transforms:
        examples = transform(examples, True)
    if forward.own_step:
        returned = forward.own_step.call(model, optimizers, examples, step=step, indices=indices)
        return weigh(Scores.of(returned, "A step"), len(indices))[1]["loss"]
    assert forward.objective is not None
    loss, sums = weigh(forward.objective(model, examples, step=step, indices=indices), len(indices))
    loss.backward()
    for optimizer in optimizers.values():
        optimizer.step()
    return sums["loss"]


class PlainStep:
    """Repeats the device's steps on the CPU, each from the device's weights and gradients."""

    def __init__(self, forward: Forward, update: Update, trained: Iterable[str]) -> None:
        """`forward` must be its own, so that the device's steps leave its objective untouched."""
        self.forward, self._model = forward, in_fp32(forward.model.cpu_model)
        self._weights: Named = dict(self._model.named_parameters())
        self._optimizers = {o.name: _Optimizer(o, self._weights) for o in update.optimizers}
        # Rows that the device leaves alone on purpose would move here.
        rowwise = {name for ours in update.optimizers for name in ours.rowwise}
        self._compared = [name for name in trained if name not in rowwise]

    def compare(self, number: int, on_device: DeviceStep) -> Comparison:
        before = {name: weight.detach().clone() for name, weight in self._weights.items()}
        given, pairs = iter(on_device.gradients), list[tuple[torch.Tensor, torch.Tensor]]()
        for optimizer in self._optimizers.values():
            optimizer.start_step(number, given, pairs)
        self._model.zero_grad()
        with seeded(number), FixedRandomness(on_host=True):
            arguments = self._model, self._optimizers, on_device.batch, torch.tensor(number)
            total, normalizer = run_users_code(self.forward, *arguments).tolist()

        with torch.no_grad():
            after = on_device.weights_after
            moves = [(after[n] - before[n], self._weights[n] - before[n]) for n in self._compared]
            # A small update is rounded when it is added to its weight.
            rounding = torch.finfo(torch.float32).eps * _length(before[n] for n in self._compared)
            for name, value in after.items():
                self._weights[name].copy_(value)
        plain_loss = total / (normalizer or 1)
        return Comparison(on_device.loss, plain_loss, _gap(pairs), _gap(moves, rounding))


class _Optimizer:
    """One of the recipe's optimizers, as PyTorch builds it."""

    def __init__(self, ours: ScheduledOptimizer, weights: Named) -> None:
        self._ours, self._weights = ours, {name: weights[name] for name in ours.weights}
        self._optimizer = build_optimizer(ours.section, self._weights)
        self.param_groups, self.state = self._optimizer.param_groups, self._optimizer.state
        self.zero_grad = self._optimizer.zero_grad

    def start_step(self, number: int, given: Iterator[Named], pairs: list[Any]) -> None:
        """`step()` will take its gradients from `given`, and add them and its own to `pairs`."""
        self._given, self._pairs = given, pairs
        for setting, curve in self._ours.curves.items():
            setting.set(self.param_groups, float(curve(np.array([number]))[0]))

    def step(self) -> None:
        given = next(self._given, {})
        for name, weight in self._weights.items():
            own = torch.zeros(()) if weight.grad is None else weight.grad.to_dense()
            self._pairs.append((given.get(name, torch.zeros(())), own))
            weight.grad = given[name].clone() if name in given else None
        if self._ours.section.clip_norm is not None:
            nn.utils.clip_grad_norm_(self._weights.values(), self._ours.section.clip_norm)
        self._optimizer.step()


def _gap(pairs: list[tuple[torch.Tensor, torch.Tensor]], rounding: float = 0) -> float:
    longer = max(_length(a for a, _ in pairs), _length(b for _, b in pairs), 1e-30)
    return max(_length(a - b for a, b in pairs) - rounding, 0) / longer


def _length(tensors: Iterable[torch.Tensor]) -> float:
    return sum(float(tensor.abs().double().square().sum()) for tensor in tensors) ** 0.5
