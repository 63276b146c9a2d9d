"""Each step's learning rate, and whatever else a schedule moves, as numbers to feed the step."""

import copy
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.optim.lr_scheduler import ReduceLROnPlateau

from xlatrain.compiled.transforms.optimizer_settings import Setting, settings_in
from xlatrain.errors import InputError, StrictWarning
from xlatrain.optim.plateau import Plateau
from xlatrain.recipe.lookup import is_builtin, resolve
from xlatrain.recipe.schema import Schedule

Values = NDArray[np.float64]
Steps = NDArray[np.int64]


# What torch's schedulers call the number of their steps until something happens.
_HORIZONS = ("T_max", "T_0", "step_size", "total_iters", "total_steps")

# Step 0 is the first update.
Curves = dict[Setting, Callable[[Steps], Values]]


def build_schedule(
    section: Schedule,
    groups: list[dict[str, Any]],
    total_steps: int | None,
    steps_per_epoch: int | None,
    notice: Callable[[str], None],
    metric_rises: bool | None = None,
) -> Curves:
    """Give a curve over the steps for each setting in `groups` that the schedule moves.

    `notice` gets a `StrictWarning` if the schedule seems meant for another interval than it gets.
    """
    if is_builtin(section.name) and section.name == "plateau":
        return _plateau(section, groups, metric_rises)
    if total_steps is None and section.name not in ("constant", "step"):
        raise InputError(
            "This schedule needs the run's length, and the data has none. Set max_steps."
        )
    if not is_builtin(section.name):
        assert total_steps is not None
        return _recorded(section, groups, total_steps, steps_per_epoch, notice, metric_rises)
    rates = {
        Setting(i, "lr"): float(g["lr"]) for i, g in enumerate(groups) if g.get("lr") is not None
    }
    if section.name == "one_cycle":
        assert total_steps is not None
        return _one_cycle(section, groups, rates, total_steps)
    factor = _factor(section, total_steps or 1, steps_per_epoch)
    return {setting: _scaled(factor, rate) for setting, rate in rates.items()}


def _scaled(curve: Callable[[Steps], Values], scale: float) -> Callable[[Steps], Values]:
    return lambda steps: scale * curve(steps)


def _factor(section: Schedule, total: int, per_epoch: int | None) -> Callable[[Steps], Values]:
    warmup, final = section.warmup_steps or 0, section.final_factor or 0.0
    period = section.every_steps
    if section.every_epochs is not None:
        if per_epoch is None:
            raise InputError("schedule.every_epochs needs data with a length. Use every_steps.")
        period = section.every_epochs * per_epoch

    def factor(steps: Steps) -> Values:
        progress = np.clip((steps - warmup) / max(total - warmup, 1), 0, 1)
        decay: Any
        match section.name:
            case "cosine":
                decay = _cosine(1.0, final, progress)
            case "linear":
                decay = 1 + (final - 1) * progress
            case "step":
                assert period is not None
                decay = (0.1 if section.gamma is None else section.gamma) ** (steps // period)
            case _:
                decay = np.ones_like(progress)
        return decay * np.minimum((steps + 1) / max(warmup, 1), 1)

    return factor


def _one_cycle(
    section: Schedule, groups: list[dict[str, Any]], rates: dict[Setting, float], total: int
) -> Curves:
    """As torch's OneCycleLR with its defaults, which moves momentum against the rate."""
    peak = (0.3 * total if section.warmup_steps is None else section.warmup_steps) - 1

    def cycle(first: float, middle: float, last: float) -> Callable[[Steps], Values]:
        def curve(steps: Steps) -> Values:
            rising = _cosine(first, middle, steps / max(peak, 1e-9))
            after = np.minimum((steps - peak) / max(total - 1 - peak, 1e-9), 1)
            return np.where(steps < peak, rising, _cosine(middle, last, after))

        return curve

    curves = {setting: cycle(lr / 25, lr, lr / 25e4) for setting, lr in rates.items()}
    for i, group in enumerate(groups):
        if "betas" in group:
            curves[Setting(i, "betas", 0)] = cycle(0.95, 0.85, 0.95)
        elif group.get("momentum"):
            curves[Setting(i, "momentum")] = cycle(0.95, 0.85, 0.95)
    return curves


def _plateau(section: Schedule, groups: list[dict[str, Any]], metric_rises: bool | None) -> Plateau:
    if section.gamma == 1 or any(group.get("lr") is None for group in groups):
        raise InputError("schedule: plateau needs a learning rate, and a gamma below 1.")
    scheduler = ReduceLROnPlateau(
        _shadow(groups),
        "max" if metric_rises else "min",
        factor=section.gamma or 0.1,
        patience=1 if section.patience is None else section.patience,
        min_lr=[float(group["lr"]) * (section.final_factor or 0) for group in groups],
    )
    return Plateau(scheduler, section.warmup_steps or 0)


def _shadow(groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    """An optimizer with these settings and no weights, for a scheduler to act on."""
    # Deep copies, as a scheduler changes a setting in place if that is a tensor.
    copies = [copy.deepcopy(group | {"params": [torch.zeros(())]}) for group in groups]
    return torch.optim.Optimizer(copies, {k: v for k, v in copies[0].items() if k != "params"})


def _cosine(start: float, end: float, progress: Values) -> Values:
    return end + (start - end) * (1 + np.cos(np.pi * progress)) / 2


def _recorded(
    section: Schedule,
    groups: list[dict[str, Any]],
    total: int,
    per_epoch: int | None,
    notice: Callable[[str], None],
    metric_rises: bool | None,
) -> Curves:
    """Run a scheduler to the end beside the real optimizer, and note all that it moves."""
    period = per_epoch if section.interval == "epoch" else 1
    if period is None:
        raise InputError("schedule.interval: epoch needs data with a length. Remove it.")
    count = -(-total // period)
    shadow = _shadow(groups)
    factory = resolve(section.name)
    arguments = dict(section.args)
    if "total_steps" in inspect.signature(factory).parameters:
        arguments.setdefault("total_steps", count)
    scheduler = factory(shadow, **arguments)
    if isinstance(scheduler, tuple):  # timm's factory also gives the number of epochs.
        scheduler = scheduler[0]
    if isinstance(scheduler, ReduceLROnPlateau):
        if (scheduler.mode == "max") != bool(metric_rises):
            raise InputError(
                f"ReduceLROnPlateau has mode='{scheduler.mode}', but eval.metric, which it "
                "follows, improves the other way. Change one of them."
            )
        return Plateau(scheduler)
    if is_timms := hasattr(scheduler, "step_update"):
        period, count = 1, total
    advance = _as_timm_steps(scheduler, per_epoch) if is_timms else lambda _: scheduler.step()

    settings = settings_in(groups)
    table = np.empty((count, len(settings)))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That the shadow optimizer never steps.
        for row in range(count):
            table[row] = [float(setting.get(shadow.param_groups)) for setting in settings]
            if row < count - 1:
                advance(row + 1)
    columns = dict(zip(settings, table.T, strict=True))
    rates = [column for setting, column in columns.items() if setting.key == "lr"]
    if section.interval is None and per_epoch and rates and not is_timms:
        _warn_if_sized_in_epochs(scheduler, np.max(rates, axis=0), per_epoch, notice)
    return {
        setting: _looked_up(column, period)
        for setting, column in columns.items()
        if setting.key == "lr" or (column != float(setting.get(groups))).any()
    }


def _as_timm_steps(scheduler: Any, per_epoch: int | None) -> Callable[[int], None]:
    """timm's schedulers are told of both updates and epochs, and each heeds its own unit."""
    if isinstance(getattr(scheduler, "lr_scheduler", None), ReduceLROnPlateau):
        raise InputError("In place of timm's PlateauLRScheduler, use schedule: plateau.")
    if per_epoch is None and getattr(scheduler, "t_in_epochs", False):
        raise InputError("This scheduler counts epochs, but the data has no length. Count updates.")

    def advance(steps: int) -> None:
        scheduler.step_update(steps)
        if per_epoch and steps % per_epoch == 0:
            scheduler.step(steps // per_epoch)

    return advance


def _looked_up(column: Values, period: int) -> Callable[[Steps], Values]:
    return lambda steps: column[np.minimum(steps // period, len(column) - 1)]


def _warn_if_sized_in_epochs(
    scheduler: Any, rates: Values, per_epoch: int, notice: Callable[[str], None]
) -> None:
    """Its horizon is no longer than the run has epochs, or its rate is spent almost at once."""
    epochs = -(-len(rates) // per_epoch)
    parts = getattr(scheduler, "_schedulers", [scheduler])
    horizons = [getattr(part, key) for part in parts for key in _HORIZONS if hasattr(part, key)]
    horizons += [step for part in parts for step in getattr(part, "milestones", ())]
    is_short = bool(horizons) and max(horizons) <= epochs
    is_spent = rates[len(rates) // 4 :].max() < 0.01 * rates.max()
    if per_epoch > 1 and epochs > 1 and (is_short or is_spent):
        warning = StrictWarning(
            f"{type(scheduler).__name__} is stepped at each of the run's {len(rates):,} steps, but "
            f"seems sized for its {epochs} epochs. Set schedule.interval to epoch, or else to step."
        )
        notice(warning)
