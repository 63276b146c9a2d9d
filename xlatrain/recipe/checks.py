"""Rules that span several keys. A key that would be silently ignored is a mistake."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from xlatrain.recipe import names
from xlatrain.recipe.lookup import is_builtin, suggest
from xlatrain.recipe.values import shown

if TYPE_CHECKING:
    from xlatrain.recipe.schema import Recipe


class Conflict(ValueError):
    """A broken rule. `keys` are the dotted keys that take part, with the one to change first."""

    def __init__(self, message: str, *keys: str) -> None:
        super().__init__(message)
        self.keys = keys


@dataclass(frozen=True)
class Scope:
    """`key` has an effect only if `section` names one of `builtins`, or, with `own`, user code."""

    key: str
    section: str
    builtins: Sequence[str]
    own: bool = False
    wording: str = ""

    def covers(self, name: object) -> bool:
        return name in self.builtins if is_builtin(name) else self.own

    def __str__(self) -> str:
        return self.wording or " or ".join(self.builtins)


_DOWNLOADED = [name for name in names.DATA if name != "digits"]
SCOPES = (
    Scope("model.pretrained", "model", names.TORCHVISION_MODELS, wording="torchvision's models"),
    Scope("data.args", "data", [], own=True, wording="a function of your own"),
    Scope("data.url", "data", _DOWNLOADED, wording="built-in data that is downloaded"),
    Scope("data.transform", "data", names.DATA, wording="built-in data"),
    Scope("data.cache", "data", names.DATA, wording="built-in data"),
    Scope(
        "data.val_fraction",
        "data",
        ["digits", "image_folder"],
        own=True,
        wording="data with no validation split",
    ),
    Scope("data.mixup", "loss", ["cross_entropy"]),
    Scope("loss.label_smoothing", "loss", ["cross_entropy"]),
    Scope("optimizer.momentum", "optimizer", ["sgd", "rmsprop"], own=True),
    Scope("optimizer.nesterov", "optimizer", ["sgd"], own=True),
    Scope("optimizer.betas", "optimizer", ["adam", "adamw"], own=True),
    Scope("optimizer.eps", "optimizer", ["adam", "adamw", "rmsprop"], own=True),
    Scope("schedule.args", "schedule", [], own=True, wording="a schedule of your own"),
    Scope("schedule.final_factor", "schedule", ["cosine", "linear"]),
    Scope("schedule.every_steps", "schedule", ["step"]),
    Scope("schedule.every_epochs", "schedule", ["step"]),
    Scope("schedule.gamma", "schedule", ["step"]),
)
RIVALS = (
    ("objective", "loss"),
    ("global_batch_size", "batch_size"),
    ("optimizer.ema", "optimizer.swa"),
    ("schedule.every_epochs", "schedule.every_steps"),
)


def check(recipe: "Recipe") -> None:
    _check_references(recipe)
    for first, second in RIVALS:
        if _get(recipe, first) is not None and _get(recipe, second) is not None:
            raise Conflict(f"set {first} or {second}, not both.", first, second)
    for scope in SCOPES:
        name = _get(recipe, f"{scope.section}.name")
        if _is_set(recipe, scope.key) and not scope.covers(name):
            used = shown(name) if isinstance(name, str) else "your own code"
            message = f"this is for {scope}, and has no effect with {used}. Remove it."
            raise Conflict(message, scope.key, f"{scope.section}.name")
    _check_batch(recipe)
    _check_optimization(recipe)
    _check_statistics(recipe)


def _get(recipe: "Recipe", key: str) -> Any:
    value: Any = recipe
    for part in key.split("."):
        if value is not None:
            value = value[int(part)] if part.isdigit() else getattr(value, part)
    return value


def _is_set(recipe: "Recipe", key: str) -> bool:
    parent, _, name = key.partition(".")
    section, value = _get(recipe, parent), _get(recipe, key)
    if value is None:
        return False
    return type(section).model_fields[name].default is None or bool(value)


def _check_references(recipe: "Recipe") -> None:
    callbacks = [f"callbacks.{index}" for index in range(len(recipe.callbacks))]
    for key in ("model", "data", "loss", "objective", "optimizer", "schedule", *callbacks):
        if (section := _get(recipe, key)) is not None:
            _check_reference(f"{key}.name", section.name, section.builtins)
    for key in ("data.transform", "data.collate_fn", "data.device_transform"):
        _check_reference(key, _get(recipe, key), ())


def _check_reference(key: str, name: Any, builtins: Sequence[str]) -> None:
    if isinstance(name, list | tuple | dict) and key != "data.name":
        raise Conflict(f"expected one name, not {shown(name)}.", key)
    if not is_builtin(name) or name in builtins:
        return
    module, _, attribute = name.rpartition(".")
    if module and attribute.isidentifier():
        hint = f" Did you mean '{module}:{attribute}'?"
    else:
        known = ", ".join(builtins[:6]) + (", ..." if builtins[6:] else "")
        choices = f"{known} or " if known else ""
        hint = suggest(name, builtins) or f" Use {choices}module:attribute for your own."
    raise Conflict(f"{shown(name)} is not built in.{hint}", key)


def _check_batch(recipe: "Recipe") -> None:
    total = recipe.global_batch_size
    parts = recipe.accumulate * (1 if recipe.cores == "auto" else recipe.cores)
    if total is not None and total % parts:
        below = total - total % parts
        sizes = " or ".join(str(size) for size in (below, below + parts) if size)
        message = (
            f"{total} does not divide by cores x accumulate "
            f"({recipe.cores} x {recipe.accumulate}). Use {sizes}."
        )
        raise Conflict(message, "global_batch_size", "cores", "accumulate")


def _check_optimization(recipe: "Recipe") -> None:
    optimizer, schedule = recipe.optimizer, recipe.schedule
    if optimizer.nesterov and is_builtin(optimizer.name) and not optimizer.momentum:
        message = "this needs optimizer.momentum above 0."
        raise Conflict(message, "optimizer.nesterov", "optimizer.momentum")
    for index, group in enumerate(optimizer.groups):
        if not group.match or (group.lr is None and group.weight_decay is None):
            message = "a group needs a pattern in match, and lr or weight_decay."
            raise Conflict(message, f"optimizer.groups.{index}")
    is_step = is_builtin(schedule.name) and schedule.name == "step"
    if is_step and not (schedule.every_steps or schedule.every_epochs):
        raise Conflict("step needs schedule.every_steps or schedule.every_epochs.", "schedule.name")


def _check_statistics(recipe: "Recipe") -> None:
    normalize = recipe.data.normalize
    if isinstance(normalize, bool):
        return
    means, deviations = len(normalize.mean), len(normalize.std)
    if 0 in (means, deviations) or len({means, deviations} - {1}) > 1:
        message = f"mean has {means} values and std has {deviations}. Give one, or one a channel."
        raise Conflict(message, "data.normalize")
