"""The optimizers' half of a step: from averaged gradients to new weights."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from xlatrain.compiled.capture.python_state import PythonState
from xlatrain.compiled.state import NamedState, TrainState
from xlatrain.compiled.transforms.optimizer_settings import TensorSettings, applied, traceable_flags
from xlatrain.errors import InputError, first_few
from xlatrain.optim import averaging
from xlatrain.optim.building import build_optimizer
from xlatrain.optim.plateau import Plateau
from xlatrain.optim.priming import initial_state
from xlatrain.optim.schedules import Steps, Values, build_schedule
from xlatrain.patterns import matching
from xlatrain.recipe.lookup import is_builtin, resolve
from xlatrain.recipe.schema import NamedOptimizer, Recipe
from xlatrain.seeding import seeded
from xlatrain.training.objectives.metrics import Sums
from xlatrain.training.progress import RunSchedule
from xlatrain.training.state import DeviceModel
from xlatrain.trees import Named
from xlatrain.worker.identity import Worker


class ScheduledOptimizer:
    """One torch optimizer over the device model, whose state and settings are a step's inputs.

    `name` is its key in the recipe's `optimizers`, or None for the recipe's `optimizer`.
    """

    def __init__(
        self,
        name: str | None,
        section: NamedOptimizer,
        model: DeviceModel,
        schedule: RunSchedule,
        worker: Worker,
        notice: Callable[[str], None],
        logs_norm: bool | str,
    ) -> None:
        self.name, self.section, cpu_model = name, section, model.cpu_model
        self._logs_norm = section.clip_norm is not None if logs_norm == "auto" else logs_norm
        self.key = "optimizer" if name is None else f"optimizers.{name}"
        cpu_weights = _matched(cpu_model, section.match, f"{self.key}.match")
        self.weights = {name: model.weights[name] for name in cpu_weights}
        trained = {name: weight for name, weight in cpu_weights.items() if weight.requires_grad}
        # The others count only for their names, and must not be copied.
        named = {name: trained.get(name, torch.empty(0)) for name in cpu_weights}
        primed = worker.once(lambda: initial_state(section, named))
        # A user's optimizer may copy the weights when it is built. PyTorch's own do not.
        values = {} if _is_stock(section.name) else trained
        with model.bound(TrainState(model.placement.upload(values), {}, {}, {})):
            self.optimizer = build_optimizer(section, self.weights)
        groups, total = self.optimizer.param_groups, schedule.total_steps
        assert section.schedule is not None
        self.curves = build_schedule(
            section.schedule,
            groups,
            total,
            schedule.steps_per_epoch,
            notice,
            schedule.metric_rises,
        )
        for flag, value in traceable_flags(groups).items():
            flag.set(groups, value)
        # Whether a state exists that makes its first step like any other.
        self.is_primed = primed is not None
        self.rowwise = _rowwise(cpu_model, cpu_weights, section.rowwise, f"{self.key}.rowwise")
        self._rates = averaging.rates(section)
        self._is_positive = [
            setting.key == "momentum" and bool((curve(np.arange(total or 1)) > 0).all())
            for setting, curve in self.curves.items()
        ]
        self._positive: list[Any] = []

        self.initial_state: Named = {}
        # Where each of the state's tensors lives in the optimizer: a parameter's name and a key.
        self._places: dict[str, tuple[str, str]] = {}
        prefix = "" if name is None else f"{name}."
        for owner, weight in self.weights.items():
            if not weight.requires_grad:
                continue
            entry = self.optimizer.state[weight]
            for key, value in (primed or {}).get(owner, {}).items():
                entry[key] = value
                if isinstance(value, torch.Tensor):
                    entry[key] = worker.backend.placeholder(value)
                    self.initial_state[f"{owner}/{prefix}{key}"] = value
                    self._places[f"{owner}/{prefix}{key}"] = owner, key
            for kind in self._rates:
                self.initial_state[averaging.slot(kind, owner)] = cpu_weights[owner].detach()

    @property
    def width(self) -> int:
        """How many scheduled numbers it takes at each step."""
        return len(self.curves) + len(self._rates)

    def scheduled(self, steps: Steps) -> list[Values]:
        settings = [setting.as_input(curve(steps)) for setting, curve in self.curves.items()]
        return settings + [rate(steps) for rate in self._rates.values()]

    def learning_rate(self, step: int) -> float | None:
        curve = next((curve for setting, curve in self.curves.items() if setting.key == "lr"), None)
        return None if curve is None else float(curve(np.array([step]))[0])

    def state(self) -> Named:
        """The tensors that the optimizer holds now."""
        held = self.optimizer.state
        return {slot: held[self.weights[name]][key] for slot, (name, key) in self._places.items()}

    @contextmanager
    def bound(self, state: Named, settings: list[Any]) -> Iterator[None]:
        """Have the optimizer hold its part of `state`, and this step's settings."""
        placeholders = self.state()
        self._hold({slot: state[slot].clone() for slot in self._places})
        pairs = zip(settings, self._is_positive, strict=False)
        self._positive = [setting for setting, is_positive in pairs if is_positive]
        try:
            with applied(
                self.optimizer.param_groups, dict(zip(self.curves, settings, strict=False))
            ):
                yield
        finally:
            self._hold(placeholders)

    def step(self, gradients: Named) -> Sums:
        """Clip the averaged `gradients` and update the bound weights. Gives the norm to log."""
        for name, gradient in gradients.items():
            self.weights[name].grad = gradient.to(self.weights[name].dtype)
        norm = None
        if self.section.clip_norm is not None:
            norm = nn.utils.clip_grad_norm_(self.weights.values(), self.section.clip_norm)
        elif self._logs_norm:
            norm = nn.utils.get_total_norm([_upcast(g) for g in gradients.values()])
        rowwise = [name for name in self.rowwise if name in gradients]
        before = {name: [t.detach().clone() for t in self._by_row(name)] for name in rowwise}
        with TensorSettings(self._positive):
            self.optimizer.step()
        for name in rowwise:
            gradient = gradients[name]
            used = (gradient != 0).reshape(len(gradient), -1).any(1)
            used = used.view(-1, *[1] * (gradient.ndim - 1))
            for new, old in zip(self._by_row(name), before[name], strict=True):
                new.detach().copy_(torch.where(used, new.detach(), old))
        if norm is None or not (gradients and self._logs_norm):
            return {}
        name = "grad_norm" if self.name is None else f"grad_norm_{self.name}"
        return {name: torch.stack([norm.float(), torch.ones_like(norm, dtype=torch.float32)])}

    def average(self, weights: Named, state: Named, scheduled: list[torch.Tensor]) -> None:
        """Move the averaged and the slow weights, once the step is over."""
        rates = dict(zip(self._rates, scheduled[len(self.curves) :], strict=True))
        averaging.follow([name for name in self.weights if name in weights], weights, state, rates)

    def _hold(self, state: Named) -> None:
        for slot, (name, key) in self._places.items():
            self.optimizer.state[self.weights[name]][key] = state[slot]

    def _by_row(self, name: str) -> list[torch.Tensor]:
        """A parameter, and its state of the same shape."""
        weight, state = self.weights[name], self.state()
        own = (state[slot] for slot, (owner, _) in self._places.items() if owner == name)
        return [weight, *(tensor for tensor in own if tensor.shape == weight.shape)]


class IdleOptimizer:
    """Has `ours`' settings for a copy of the model, and moves no weight. `step` calls `on_step`."""

    def __init__(
        self,
        ours: ScheduledOptimizer,
        model: nn.Module,
        on_step: Callable[[list[Any]], None] = lambda _: None,
    ) -> None:
        weights = dict(model.named_parameters())
        own = {id(weight): weights[name] for name, weight in ours.weights.items()}
        self.param_groups = [
            group | {"params": [own[id(weight)] for weight in group["params"]]}
            for group in ours.optimizer.param_groups
        ]
        self.state: dict[Any, Any] = {}
        self._weights, self._on_step = list(own.values()), on_step

    def zero_grad(self, set_to_none: bool = True) -> None:
        for weight in self._weights:
            weight.grad = None

    def step(self) -> None:
        self._on_step(self._weights)


class Update:
    """All of a run's optimizers. Called, it is a function of the state that steps each of them."""

    def __init__(
        self,
        recipe: Recipe,
        model: DeviceModel,
        schedule: RunSchedule,
        worker: Worker,
        notice: Callable[[str], None],
    ) -> None:
        self._model, self.schedule = model, schedule
        self.optimizers: list[ScheduledOptimizer] = []
        for name, section in recipe.all_optimizers().items():
            with seeded(recipe.seed):
                made = ScheduledOptimizer(
                    name, section, model, schedule, worker, notice, recipe.log_grad_norm
                )
            self.optimizers.append(made)
        self.initial_state: Named = {}
        for optimizer in self.optimizers:
            if shared := self.initial_state.keys() & optimizer.initial_state.keys():
                weight = min(shared).rpartition("/")[0]
                raise InputError(f"{optimizer.key}: another optimizer already averages {weight}.")
            self.initial_state |= optimizer.initial_state
        self._tell_of_unmatched(worker)
        held = {id(t): slot for o in self.optimizers for slot, t in o.state().items()}
        roots = {optimizer.key: optimizer.optimizer for optimizer in self.optimizers}
        self.python_state = PythonState(roots, model.names_by_id() | held)
        self.is_primed = all(optimizer.is_primed for optimizer in self.optimizers)
        self.plateaus = [o.curves for o in self.optimizers if isinstance(o.curves, Plateau)]
        self.averages_weights = any(o.section.swa or o.section.ema for o in self.optimizers)

    def scheduled(self, steps: Steps) -> Values:
        """For each step, a row of all the numbers that change as the run goes on."""
        columns = [column for optimizer in self.optimizers for column in optimizer.scheduled(steps)]
        return np.stack(columns or [np.zeros(len(steps))], axis=1)

    def learning_rates(self, step: int) -> dict[str, float]:
        """A record's keys: `lr` for the first optimizer, and `lr_NAME` for each that has a name."""
        rates = {
            o.name: rate for o in self.optimizers if (rate := o.learning_rate(step)) is not None
        }
        named = {f"lr_{name}": rate for name, rate in rates.items() if name}
        return {"lr": next(iter(rates.values())), **named} if rates else {}

    def __call__(
        self,
        state: NamedState,
        gradients: Named,
        normalizer: torch.Tensor,
        scheduled: torch.Tensor,
        on_host: Values | None = None,
    ) -> tuple[NamedState, Sums]:
        """Divide `gradients` by `normalizer`, and update the weights. Also gives their norms."""
        norms: Sums = {}
        placement = self._model.placement
        state, gradients = placement.gathered((state, placement.stacks.unstack(gradients)))
        scale = torch.where(normalizer > 0, 1 / normalizer, 0)
        with self._model.bound(state), self.bound(state, scheduled, on_host):
            for optimizer in self.optimizers:
                own = {name: g for name, g in gradients.items() if name in optimizer.weights}
                norms |= optimizer.step({name: _upcast(g) * scale for name, g in own.items()})
            return self.finish(state, scheduled), placement.pin_whole(norms)

    @contextmanager
    def bound(
        self, state: NamedState, scheduled: torch.Tensor, on_host: Values | None
    ) -> Iterator[None]:
        """Bind every optimizer. A retraced one gets its settings as the floats `on_host`."""
        settings = list(scheduled.unbind()) if on_host is None else on_host.tolist()
        with ExitStack() as stack:
            for optimizer, own in self._by_optimizer(settings):
                stack.enter_context(optimizer.bound(state.optimizer, own))
            yield

    def finish(self, state: NamedState, scheduled: torch.Tensor) -> NamedState:
        """At the end of `bound`: the new weights and optimizer state."""
        weights, held = self._model.current_weights(state.weights), dict(state.optimizer)
        for optimizer, own in self._by_optimizer(list(scheduled.unbind())):
            held |= {slot: tensor.detach().clone() for slot, tensor in optimizer.state().items()}
            optimizer.average(weights, held, own)
        pin = self._model.placement.pin
        return TrainState(pin(weights), {}, pin(held), {})

    def _by_optimizer(self, numbers: list[Any]) -> Iterator[tuple[ScheduledOptimizer, list[Any]]]:
        start = 0
        for optimizer in self.optimizers:
            yield optimizer, numbers[start : start + optimizer.width]
            start += optimizer.width

    def _tell_of_unmatched(self, worker: Worker) -> None:
        matched = {name for optimizer in self.optimizers for name in optimizer.weights}
        left = [n for n, w in self._model.weights.items() if w.requires_grad and n not in matched]
        if left:
            worker.notice(f"No optimizer's `match` names {first_few(left, 3)}.")


def _is_stock(name: Any) -> bool:
    return is_builtin(name) or getattr(resolve(name), "__module__", "").startswith("torch.optim")


def _upcast(gradient: torch.Tensor) -> torch.Tensor:
    return gradient if gradient.is_complex() else gradient.float()


def _matched(model: nn.Module, patterns: list[str], key: str) -> Named:
    """The parameters that `patterns` name, a tied one by any of its names; with none, all."""
    by_any_name = dict(model.named_parameters(remove_duplicate=False))
    chosen = {id(by_any_name[name]) for name in matching(by_any_name, patterns, key)}
    return {n: w for n, w in model.named_parameters() if id(w) in chosen or not patterns}


def _rowwise(model: nn.Module, weights: Named, patterns: list[str], key: str) -> list[str]:
    sparse = {id(m.weight) for m in model.modules() if isinstance(m, nn.Embedding) and m.sparse}
    named = matching(weights, patterns, key)
    return [n for n, w in weights.items() if w.ndim > 0 and (n in named or id(w) in sparse)]
