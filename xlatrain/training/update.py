"""The optimizer's half of a step: from averaged gradients to new weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

from xlatrain.backends.xla.transfer import placeholder
from xlatrain.compiled.safety.python_state import PythonState
from xlatrain.optim import averaging
from xlatrain.optim.building import build_optimizer
from xlatrain.optim.priming import initial_state
from xlatrain.optim.schedules import Steps, Values, build_schedule
from xlatrain.optim.tensor_settings import TensorSettings
from xlatrain.patterns import matching
from xlatrain.recipe.lookup import is_builtin
from xlatrain.recipe.schema import Recipe
from xlatrain.seeding import seeded
from xlatrain.training.layout import Groups
from xlatrain.training.model import DeviceModel, tensors_of
from xlatrain.training.progress import Timetable
from xlatrain.trees import Named
from xlatrain.worker.identity import once_per_process


class Update:
    def __init__(
        self, recipe: Recipe, host: nn.Module, model: DeviceModel, timetable: Timetable
    ) -> None:
        section = recipe.optimizer
        total_steps, steps_per_epoch = timetable.total_steps, timetable.steps_per_epoch
        self._model, self._clip_norm = model, section.clip_norm
        host_weights: Named = dict(host.named_parameters())
        with seeded(recipe.seed):
            primed = once_per_process("primed", lambda: initial_state(section, host_weights))
            # A user's optimizer may copy the weights when it is built.
            values = {} if is_builtin(section.name) else tensors_of(host)["weights"]
            with model.bound({"weights": model.placement.upload(values)}):
                self.optimizer = build_optimizer(section, model.weights)
            groups = self.optimizer.param_groups
            self.curves = build_schedule(recipe.schedule, groups, total_steps, steps_per_epoch)
        for group in groups:
            if "capturable" in group:  # Keeps the step count on the device.
                group["capturable"] = True
            group.update({key: False for key in ("foreach", "fused") if key in group})

        self._rates = averaging.rates(section)
        self.rowwise = _rowwise(host, section.rowwise)
        self._always_positive = [
            setting.key == "momentum" and bool((curve(np.arange(total_steps or 1)) > 0).all())
            for setting, curve in self.curves.items()
        ]
        self.initial_slots: Named = {}
        # Where each slot lives in the optimizer: the parameter's name and the key.
        self._places: dict[str, tuple[str, str]] = {}
        for name, weight in model.weights.items():
            if weight.requires_grad:
                self._add_slots(name, (primed or {}).get(name, {}), host_weights[name])
        managed = model.names_by_id() | {id(t): slot for slot, t in self._slots().items()}
        self.python_state = PythonState({"optimizer": self.optimizer}, managed)
        self.is_primed = primed is not None

    def scheduled(self, steps: Steps) -> Values:
        """For each step, a row of all the numbers that change as the run goes on."""
        curves = (*self.curves.values(), *self._rates.values())
        return np.stack([curve(steps) for curve in curves] or [np.zeros(len(steps))], axis=1)

    def learning_rate(self, step: int) -> float | None:
        rates = (curve for setting, curve in self.curves.items() if setting.key == "lr")
        curve = next(rates, None)
        return None if curve is None else float(curve(np.array([step]))[0])

    def __call__(
        self,
        groups: Groups,
        gradients: Named,
        weight: torch.Tensor,
        scheduled: torch.Tensor,
        on_host: Values | None = None,
    ) -> tuple[Groups, None]:
        """`gradients` are sums weighted by `weight` in all. An update that is traced at each
        step gets its settings `on_host` too, as the Python numbers that any optimizer takes."""
        model, values = self._model, list(scheduled.unbind())
        settings = values if on_host is None else on_host.tolist()
        scale = torch.where(weight > 0, 1 / weight, 0)
        with model.bound({"weights": groups["weights"]}), self._bound(groups["slots"], settings):
            for name, gradient in gradients.items():
                target = model.weights[name]
                target.grad = (gradient.float() * scale).to(target.dtype)
            if self._clip_norm is not None:
                nn.utils.clip_grad_norm_(model.weights.values(), self._clip_norm)
            positive = (v for v, is_so in zip(values, self._always_positive, strict=False) if is_so)
            with TensorSettings(positive):
                self.optimizer.step()
            weights = model.current_weights()
            slots = groups["slots"] | {key: t.detach().clone() for key, t in self._slots().items()}
        for name in self.rowwise:
            if name in gradients:
                self._keep_unused_rows(name, gradients[name], groups, weights, slots)
        rates = dict(zip(self._rates, values[len(self.curves) :], strict=False))
        averaging.follow(weights, slots, rates)
        return {"weights": model.placement.pin(weights), "slots": model.placement.pin(slots)}, None

    def _add_slots(self, name: str, entry: dict[str, object], host_weight: torch.Tensor) -> None:
        state = self.optimizer.state[self._model.weights[name]]
        for key, value in entry.items():
            state[key] = value
            if isinstance(value, torch.Tensor):
                state[key] = placeholder(value)
                self.initial_slots[f"{name}/{key}"] = value
                self._places[f"{name}/{key}"] = name, key
        for kind in self._rates:
            self.initial_slots[averaging.slot(kind, name)] = host_weight.detach()

    def _slots(self) -> Named:
        state, weights = self.optimizer.state, self._model.weights
        return {slot: state[weights[name]][key] for slot, (name, key) in self._places.items()}

    def _put_slots(self, slots: Named) -> None:
        for slot, (name, key) in self._places.items():
            self.optimizer.state[self._model.weights[name]][key] = slots[slot]

    @contextmanager
    def _bound(self, slots: Named, settings: Sequence[object]) -> Iterator[None]:
        groups = self.optimizer.param_groups
        shells, resting = self._slots(), [setting.get(groups) for setting in self.curves]
        self._put_slots({slot: slots[slot].clone() for slot in self._places})
        for setting, value in zip(self.curves, settings, strict=False):
            setting.set(groups, value)
        try:
            yield
        finally:
            self._put_slots(shells)
            for setting, value in zip(self.curves, resting, strict=True):
                setting.set(groups, value)

    def _keep_unused_rows(
        self, name: str, gradient: torch.Tensor, old: Groups, weights: Named, slots: Named
    ) -> None:
        used = (gradient != 0).reshape(len(gradient), -1).any(1)
        used = used.view(-1, *[1] * (gradient.ndim - 1))
        weights[name] = torch.where(used, weights[name], old["weights"][name])
        for slot, (owner, _) in self._places.items():
            if owner == name and slots[slot].shape == gradient.shape:
                slots[slot] = torch.where(used, slots[slot], old["slots"][slot])


def initial_groups(host: nn.Module, update: Update) -> Groups:
    """A run's state before its first step, on the host."""
    return tensors_of(host) | {"slots": update.initial_slots}


def _rowwise(host: nn.Module, patterns: list[str]) -> list[str]:
    weights = dict(host.named_parameters())
    sparse = {id(m.weight) for m in host.modules() if isinstance(m, nn.Embedding) and m.sparse}
    named = matching(weights, patterns, "optimizer.rowwise")
    return [n for n, w in weights.items() if w.ndim > 0 and (n in named or id(w) in sparse)]
