"""Rules that span several keys. A key that would be silently ignored is a mistake."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from xlatrain.recipe import names
from xlatrain.recipe.lookup import is_builtin, suggest
from xlatrain.recipe.values import shown

if TYPE_CHECKING:
    from xlatrain.recipe.schema import Data, Eval, Model, Recipe

# Each bucket is a program to compile.
MAX_BUCKETS = 8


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
        name = names.TIMM_PREFIX if names.is_timm(name) else name
        return name in self.builtins if is_builtin(name) else self.own

    def __str__(self) -> str:
        return self.wording or " or ".join(self.builtins)


_DOWNLOADED = [name for name in names.IMAGES if name not in ("digits", "webdataset")]
_UNSPLIT = ["digits", *_DOWNLOADED, "text"]
SCOPES = (
    Scope(
        "model.pretrained",
        "model",
        [*names.TORCHVISION_MODELS, names.TIMM_PREFIX, *names.HF_MODELS],
        wording="torchvision's, timm's and Hugging Face's models",
    ),
    Scope("model.config", "model", names.HF_MODELS),
    Scope("data.args", "data", [], own=True, wording="a function of your own"),
    Scope("data.url", "data", _DOWNLOADED, wording="built-in data that is downloaded"),
    Scope("data.transform", "data", names.IMAGES, wording="built-in data sets of images"),
    Scope(
        "data.cache",
        "data",
        ["digits", *_DOWNLOADED],
        wording="built-in images, but not webdataset",
    ),
    Scope("data.shard", "data", ["webdataset"], own=True, wording="webdataset and your own data"),
    Scope(
        "data.fields",
        "data",
        ["text", "webdataset", "image_folder"],
        own=True,
        wording="text, webdataset, image_folder and your own data",
    ),
    *(
        Scope(f"data.{key}", "data", names.IMAGES, own=True, wording="images and your own data")
        for key in (
            "image_size",
            "crop",
            "resized_crop",
            "erase",
            "flip",
            "invariant",
            "collate_fn",
        )
    ),
    Scope("data.labels", "data", ["image_folder"]),
    Scope("data.label_type", "data", ["image_folder"]),
    *(
        Scope(f"data.{key}", "data", ["text"], own=True, wording="text and your own data")
        for key in ("tokenizer", "max_length", "pack", "chat", "preferences")
    ),
    *(
        Scope(f"data.{key}", "data", ["text"])
        for key in ("max_target_length", "corruption", "span_length")
    ),
    *(
        Scope(f"data.{key}", "data", _UNSPLIT, own=True, wording="data with no validation split")
        for key in ("val_fraction", "folds", "fold")
    ),
    Scope(
        "data.val_split",
        "data",
        _DOWNLOADED,
        own=True,
        wording="image folders, MNIST, CIFAR and a DatasetDict",
    ),
    Scope("data.mixup", "loss", ["cross_entropy"]),
    Scope("data.cutmix", "loss", ["cross_entropy"]),
    Scope("loss.label_smoothing", "loss", ["cross_entropy"]),
    Scope("optimizer.momentum", "optimizer", ["sgd", "rmsprop"], own=True),
    Scope("optimizer.nesterov", "optimizer", ["sgd"], own=True),
    Scope("optimizer.betas", "optimizer", ["adam", "adamw"], own=True),
    Scope("optimizer.eps", "optimizer", ["adam", "adamw", "rmsprop"], own=True),
    Scope("schedule.args", "schedule", [], own=True, wording="a schedule of your own"),
    Scope("schedule.interval", "schedule", [], own=True, wording="a schedule of your own"),
    Scope("schedule.warmup_steps", "schedule", names.SCHEDULES, wording="built-in schedules"),
    Scope("schedule.final_factor", "schedule", ["cosine", "linear", "plateau"]),
    Scope("schedule.every_steps", "schedule", ["step"]),
    Scope("schedule.every_epochs", "schedule", ["step"]),
    Scope("schedule.gamma", "schedule", ["step", "plateau"]),
    Scope("schedule.patience", "schedule", ["plateau"]),
)
RIVALS = (
    ("objective", "loss"),
    ("grpo", "loss"),
    ("grpo", "objective"),
    ("grpo", "step"),
    ("global_batch_size", "batch_size"),
    ("model.config", "model.pretrained"),
    ("data.folds", "data.val_fraction"),
    ("data.val_split", "data.val_fraction"),
    ("data.val_split", "data.folds"),
    ("data.val_split", "data.labels"),
    ("data.pack", "data.preferences"),
    ("data.resized_crop", "data.crop"),
    ("optimizer.ema", "optimizer.swa"),
    ("schedule.every_epochs", "schedule.every_steps"),
)
_NOT_FOR_GRPO = (
    *("data.max_length", "data.max_target_length", "data.pack", "data.preferences"),
    *("data.corruption", "data.collate_fn", "data.device_transform"),
    *("eval.metrics", "eval.generate", "eval.keep_outputs", "unroll"),
)


def check(recipe: "Recipe") -> None:
    """Raise Conflict for the first rule that the recipe breaks."""
    _check_references(recipe)
    _check_own_step(recipe)
    for first, second in RIVALS:
        if _get(recipe, first) and _get(recipe, second):
            raise Conflict(f"set {first} or {second}, not both.", first, second)
    for scope in SCOPES:
        name = _get(recipe, f"{scope.section}.name")
        if _is_set(recipe, scope.key) and not scope.covers(name):
            used = shown(name) if isinstance(name, str) else "your own code"
            message = f"this is for {scope}, and has no effect with {used}. Remove it."
            raise Conflict(message, scope.key, f"{scope.section}.name")
    _check_source(recipe.model)
    _check_text(recipe.data)
    _check_chat(recipe)
    _check_generation(recipe.eval)
    _check_grpo(recipe)
    _check_labels_and_folds(recipe.data)
    _check_batch(recipe)
    _check_parallel(recipe)
    _check_optimization(recipe)
    _check_statistics(recipe)


def _check_own_step(recipe: "Recipe") -> None:
    if recipe.step and not recipe.optimizers:
        message = "this needs optimizers, as in {main: {name: adam}}. It gets them by those names."
        raise Conflict(message, "step", "optimizers")
    if recipe.step and recipe.accumulate > 1:
        message = "this has no effect with step, which decides itself when to update. Remove it."
        raise Conflict(message, "accumulate", "step")
    for key in ("data.mixup", "data.cutmix"):
        if recipe.step and _get(recipe, key):
            raise Conflict("this has no effect with step. Remove it.", key, "step")
    if recipe.optimizers and recipe.optimizer != type(recipe.optimizer)():
        raise Conflict("set optimizers or optimizer, not both.", "optimizers", "optimizer")
    for name, section in recipe.optimizers.items():
        if not name.isidentifier():
            raise Conflict(f"{shown(name)} must be letters, digits and underscores.", "optimizers")
        alone = {"optimizer": section, "schedule": section.schedule or recipe.schedule}
        try:  # Each obeys the rules for `optimizer` and `schedule`.
            check(recipe.model_copy(update=alone | {"step": None, "optimizers": {}}))
        except Conflict as conflict:
            within = {"optimizer": f"optimizers.{name}"}
            within |= {"schedule": f"optimizers.{name}.schedule"} if section.schedule else {}
            split = (key.partition(".") for key in conflict.keys)
            keys = (within.get(head, head) + dot + rest for head, dot, rest in split)
            raise Conflict(str(conflict), *keys) from None


def _get(recipe: "Recipe", key: str) -> Any:
    value: Any = recipe
    for part in key.split("."):
        if value is not None:
            value = value[int(part)] if part.isdigit() else getattr(value, part)
    return value


def _is_set(recipe: "Recipe", key: str) -> bool:
    parent, _, name = key.partition(".")
    section, value = _get(recipe, parent), _get(recipe, key)
    if value is None or (
        isinstance(value, str) and value == "auto" == type(section).model_fields[name].default
    ):
        return False
    return type(section).model_fields[name].default is None or bool(value)


def _check_references(recipe: "Recipe") -> None:
    callbacks = [f"callbacks.{index}" for index in range(len(recipe.callbacks))]
    for key in ("model", "data", "loss", "objective", "step", "optimizer", "schedule", *callbacks):
        if (section := _get(recipe, key)) is not None:
            _check_reference(f"{key}.name", section.name, section.builtins)
    for key in ("data.transform", "data.collate_fn", "data.device_transform"):
        _check_reference(key, _get(recipe, key), ())
    for name, metric in recipe.eval.metrics.items():
        _check_reference("eval.metrics", metric, names.METRICS)
        if name in ("loss", "examples"):
            raise Conflict(f"val_{name} is taken. Give the metric another name.", "eval.metrics")


def _check_reference(key: str, name: Any, builtins: Sequence[str]) -> None:
    if isinstance(name, list | tuple | dict) and key != "data.name":
        raise Conflict(f"expected one name, not {shown(name)}.", key)
    if not is_builtin(name) or name in builtins:
        return
    if key == "model.name" and names.is_timm(name):
        return
    module, _, attribute = name.rpartition(".")
    if key == "model.name" and "/" in name:
        hint = (
            f" For a Hugging Face model, write {{name: hf_seq2seq, pretrained: {name[:100]}}}, "
            "or hf_causal_lm or hf_classifier."
        )
    elif module and attribute.isidentifier():
        hint = f" Did you mean '{module}:{attribute}'?"
    else:
        known = ", ".join(builtins[:6]) + (", ..." if builtins[6:] else "")
        choices = f"{known} or " if known else ""
        hint = suggest(name, builtins) or f" Use {choices}module:attribute for your own."
    raise Conflict(f"{shown(name)} is not built in.{hint}", key)


def _check_source(model: "Model") -> None:
    keys = "model.pretrained", "model.name"
    if not (is_builtin(model.name) and model.name in names.HF_MODELS):
        if isinstance(model.pretrained, str):
            raise Conflict(f"expected true or false, not {shown(model.pretrained)}.", *keys)
    elif model.pretrained is True:
        raise Conflict("give a hub name or a folder, such as google-t5/t5-small.", *keys)
    elif not (model.pretrained or model.config or "model_type" in model.args):
        message = f"{model.name} needs model.pretrained, model.config or model.args.model_type."
        raise Conflict(message, "model.name")


def _check_text(data: "Data") -> None:
    for key in ("max_length", "max_target_length"):
        lengths = getattr(data, key)
        if lengths is not None and not (
            0 < len(lengths) <= MAX_BUCKETS and lengths == sorted(lengths)
        ):
            message = f"give one length, or up to {MAX_BUCKETS} from the shortest to the longest."
            raise Conflict(message, f"data.{key}")
    counts = [len(lengths or [0]) for lengths in (data.max_length, data.max_target_length)]
    if min(counts) > 1 and counts[0] != counts[1]:
        message = f"give one length, or one for each of data.max_length's {counts[0]} buckets."
        raise Conflict(message, "data.max_target_length", "data.max_length")
    if data.pack and counts[0] > 1:
        message = "packed rows are full, and need no buckets. Give one data.max_length."
        raise Conflict(message, "data.pack", "data.max_length")
    if is_builtin(data.name) and data.name == "text":
        for key, is_set in (
            ("mixup", data.mixup),
            ("cutmix", data.cutmix),
            ("normalize", not isinstance(data.normalize, bool)),
        ):
            if is_set:
                raise Conflict("this has no effect with text. Remove it.", f"data.{key}")


def _check_chat(recipe: "Recipe") -> None:
    data = recipe.data
    if data.preferences and recipe.loss:
        message = "this needs an objective that compares two answers, as the dpo recipe has."
        raise Conflict(message, "data.preferences", "objective")
    if data.preferences and len(data.fields) not in (0, 3):
        message = "name the prompt's field, the chosen answer's and the rejected one's."
        raise Conflict(message, "data.fields", "data.preferences")
    if recipe.eval.max_new_tokens and not recipe.eval.prompts:
        hint = " For the validation set, set eval.generate.max_new_tokens."
        message = "this needs eval.prompts." + hint * bool(recipe.eval.generate)
        raise Conflict(message, "eval.max_new_tokens", "eval.prompts")


def _check_generation(section: "Eval") -> None:
    generate = section.generate
    for metric in section.metrics.values():
        if is_builtin(metric) and metric in names.TEXT_METRICS:
            if generate is None:
                message = f"{metric} scores generated answers. Set eval.generate: true."
                raise Conflict(message, "eval.metrics", "eval.generate")
            if generate.return_tensors:
                message = f"{metric} scores text. Remove eval.generate.return_tensors."
                raise Conflict(message, "eval.metrics", "eval.generate.return_tensors")
    if generate and generate.args.get("num_return_sequences", 1) != 1:
        message = "each example gets one answer. Remove num_return_sequences."
        raise Conflict(message, "eval.generate.args")


def _check_grpo(recipe: "Recipe") -> None:
    if (section := recipe.grpo) is None:
        return
    if not section.reward_funcs:
        raise Conflict("give at least one function.", "grpo.reward_funcs")
    for function in section.reward_funcs:
        _check_reference("grpo.reward_funcs", function, ())
    if len(section.reward_weights) not in (0, count := len(section.reward_funcs)):
        message = f"give one for each of the {count} in grpo.reward_funcs."
        raise Conflict(message, "grpo.reward_weights", "grpo.reward_funcs")
    if is_builtin(recipe.data.name) and recipe.data.name != "text":
        raise Conflict("grpo needs prompts: text, or data of your own.", "data.name", "grpo")
    if recipe.data.fields[1:]:
        message = "name only the prompt's field. The rewards get all the others."
        raise Conflict(message, "data.fields", "grpo")
    for key in _NOT_FOR_GRPO:
        if _get(recipe, key):
            raise Conflict("this has no effect with grpo. Remove it.", key, "grpo")
    if recipe.steps_per_execution not in ("auto", 1):
        message = "grpo samples before each step, and so runs one at a time. Remove it."
        raise Conflict(message, "steps_per_execution", "grpo")


def _check_labels_and_folds(data: "Data") -> None:
    if data.fold is not None and data.fold >= (data.folds or 0):
        message = f"there are {data.folds} folds, numbered from 0." if data.folds else ""
        raise Conflict(message or "this needs data.folds.", "data.fold", "data.folds")
    if not (is_builtin(data.name) and data.name == "image_folder"):
        return
    for key in ("fields", "label_type"):
        if getattr(data, key) and not data.labels:
            raise Conflict("this needs data.labels.", f"data.{key}", "data.labels")
    if len(data.fields) == 1:
        raise Conflict("name the id's column, and then the label's.", "data.fields")
    if data.labels and data.url:
        raise Conflict("set data.labels or data.url, not both.", "data.labels", "data.url")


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


def _check_parallel(recipe: "Recipe") -> None:
    if recipe.parallel == "replicas":
        for key in ("mesh", "sharding"):
            if _get(recipe, key):
                raise Conflict("this needs parallel: spmd or fsdp.", key, "parallel")
    elif recipe.reduce_dtype != "fp32":
        message = f"this is for replicas; under {recipe.parallel}, the runtime chooses. Remove it."
        raise Conflict(message, "reduce_dtype", "parallel")
    known = list(dict.fromkeys(["data", *recipe.mesh]))
    for pattern, axes in recipe.sharding.items():
        named = [axis for axis in axes if axis is not None]
        for axis in named:
            if axis not in known:
                message = f"{shown(pattern)} names {shown(axis)}, but the mesh's axes are"
                raise Conflict(f"{message} {', '.join(known)}.", "sharding", "mesh")
        if len(set(named)) < len(named):
            raise Conflict(f"{shown(pattern)} names an axis twice.", "sharding")
    used = {"data", *(axis for axes in recipe.sharding.values() for axis in axes)}
    for axis in known:
        if axis not in used and recipe.mesh[axis] > 1:
            message = f"no rule in sharding uses {shown(axis)}, so its cores would repeat work."
            raise Conflict(message, "mesh", "sharding")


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
