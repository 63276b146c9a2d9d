"""Fills what a recipe leaves out from a LightningModule, or refuses what cannot be honoured."""

import glob
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from xlatrain.errors import InputError
from xlatrain.models.lightning.modules import defines, lightning_modules
from xlatrain.models.lightning.optimizers import Configured
from xlatrain.models.lightning.steps import objective
from xlatrain.recipe.schema import Loss, Named, NamedOptimizer, Optimizer, Recipe, Schedule

# These act around any optimizer. Setting another of its keys asks for the recipe's own.
_AROUND_AN_OPTIMIZER = {"clip_norm", "rowwise", "swa", "lookahead", "ema"}
# Lightning calls these while it fits, and each could change the result. They are listed by what
# does their job in a recipe.
_HOOKS = {
    "Build the model in its __init__": ("setup", "configure_model", "configure_sharded_model"),
    "Use data.collate_fn or data.device_transform": (
        *("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"),
    ),
    "Use the recipe's `schedule`": ("lr_scheduler_step",),
    "Use optimizer.clip_norm": ("configure_gradient_clipping", "clip_gradients"),
    "Write a `step`": (
        *("backward", "on_before_backward", "on_after_backward", "training_step_end"),
        *("optimizer_step", "on_before_optimizer_step", "optimizer_zero_grad"),
        *("on_before_zero_grad", "on_train_batch_start", "on_train_batch_end"),
    ),
    "Use model.keep_eval": ("on_validation_model_eval", "on_validation_model_train"),
    "Use the recipe's `callbacks` or eval.metrics": (
        *("configure_callbacks", "on_fit_start", "on_fit_end", "on_train_start", "on_train_end"),
        *("on_train_epoch_start", "on_train_epoch_end", "on_validation_start", "on_validation_end"),
        *("on_validation_epoch_start", "on_validation_epoch_end"),
        *("on_validation_batch_start", "on_validation_batch_end"),
    ),
}


def keys_from_model(
    recipe: Recipe,
    model: nn.Module,
    trains: bool,
    total_steps: int | None,
    notice: Callable[[str], None],
) -> dict[str, Any]:
    """The recipe's keys that the model's `training_step` and `configure_optimizers` replace."""
    is_left_out = {
        "training_step": _has_no_loss(recipe),
        "configure_optimizers": trains and _has_no_optimizer(recipe),
    }
    defined = [method for method in is_left_out if defines(model, method)]
    used = [method for method in defined if is_left_out[method]]
    if used:
        _refuse_hooks(model)
    keys = _objective(recipe) if "training_step" in used else {}
    if "configure_optimizers" in used:
        keys |= _optimization(recipe, model, total_steps)
    if trains and used:
        notice(f"Training with the model's {' and '.join(used)}.")
    if trains and (unused := [method for method in defined if method not in used]):
        notice(f"The model's {' and '.join(unused)} will not be called: the recipe has its own.")
    return keys


def _has_no_loss(recipe: Recipe) -> bool:
    loss = recipe.loss
    return not recipe.step and loss is not None and _is_default(loss, Loss(), set())


def _has_no_optimizer(recipe: Recipe) -> bool:
    is_default = _is_default(recipe.optimizer, Optimizer(), _AROUND_AN_OPTIMIZER)
    return is_default and not recipe.optimizers


def _is_default(section: Named, default: Named, but: set[str]) -> bool:
    others = (value == getattr(default, key) for key, value in section if key not in but)
    return "name" not in section.model_fields_set and all(others)


def _refuse_hooks(model: nn.Module) -> None:
    if not getattr(model, "automatic_optimization", True):
        raise InputError(
            "The LightningModule sets automatic_optimization to False. Move its training_step "
            "into the recipe's `step`, which calls backward() and its `optimizers` itself."
        )
    found = [
        f"\n  {hook}: {instead}."
        for instead, hooks in _HOOKS.items()
        for hook in hooks
        if defines(model, hook)
    ]
    if found and lightning_modules(model):
        raise InputError(
            f"The LightningModule has hooks that xlatrain would not call:{''.join(found)}\nRemove "
            "them. Or train it as a plain module, with a loss or objective and an optimizer."
        )


def _objective(recipe: Recipe) -> dict[str, Any]:
    if recipe.data.mixup or recipe.data.cutmix:
        raise InputError(
            "data.mixup and data.cutmix have no effect with the model's training_step. Remove "
            "them, or set loss: cross_entropy."
        )
    return {"loss": None, "objective": Named(name=objective)}


def _optimization(recipe: Recipe, model: nn.Module, total_steps: int | None) -> dict[str, Any]:
    length = {"max_epochs": recipe.epochs or -1, "max_steps": recipe.max_steps or -1}
    length |= {"estimated_stepping_batches": total_steps} if total_steps else {}
    configured = Configured(model, length)
    own = {"name": configured.optimizer, "match": list(map(glob.escape, configured.only))}
    keys: dict[str, Any] = {
        "optimizer": NamedOptimizer.model_validate(dict(recipe.optimizer) | own)
    }
    if scheduling := configured.scheduling:
        _require_schedule(recipe, scheduling)
        # The recipe's evaluations step this one.
        follows = isinstance(scheduling["scheduler"], ReduceLROnPlateau)
        interval = None if follows else scheduling["interval"]
        keys["schedule"] = Schedule(name=configured.scheduler, interval=interval)
    return keys


def _require_schedule(recipe: Recipe, scheduling: dict[str, Any]) -> None:
    interval, frequency, monitor = (scheduling[key] for key in ("interval", "frequency", "monitor"))
    problem = None
    if recipe.schedule != Schedule():
        problem = "and so does the recipe. Remove one, or give the recipe an optimizer too"
    elif interval not in ("step", "epoch"):
        problem = f"whose interval is {interval!r}. Make it 'step' or 'epoch'"
    elif isinstance(scheduling["scheduler"], ReduceLROnPlateau):
        steps = frequency if interval == "step" else None
        if monitor != recipe.eval.metric:
            problem = f"that monitors {monitor!r}, but it can follow only eval.metric. Match them"
        elif steps != recipe.eval.every_steps or (steps is None and frequency != 1):
            problem = "whose interval and frequency are not those of eval.every_steps. Match them"
    elif frequency != 1:
        problem = f"with a frequency of {frequency}. Make that 1, and stretch the schedule"
    if problem:
        raise InputError(f"configure_optimizers gives a scheduler, {problem}.")
