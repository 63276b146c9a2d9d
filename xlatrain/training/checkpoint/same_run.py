"""A run's recipe, data and code as fingerprints. Checkpoints store them; resuming compares them."""

from typing import Any, NamedTuple

from torch import nn

from xlatrain.data.fingerprint import data_code, data_fingerprint
from xlatrain.data.sources.text.cache import ENCODER_VERSION
from xlatrain.errors import InputError
from xlatrain.models.frozen import require_same_base
from xlatrain.recipe.lookup import is_builtin, resolve
from xlatrain.recipe.schema import Recipe
from xlatrain.runs.code.fingerprint import CodeFingerprint, code_fingerprint, edits
from xlatrain.runs.fingerprints import (
    Fingerprint,
    differences,
    listed,
    model_fingerprint,
    require_same,
    schedule_fingerprint,
)
from xlatrain.runs.resuming import compare, require_same_classes
from xlatrain.training.build import Inputs
from xlatrain.training.progress import RunSchedule
from xlatrain.training.step.update import Update
from xlatrain.worker.identity import Worker
from xlatrain.worker.job import Job

_PATHS = ("output_dir", "import_paths")
_ON_PURPOSE = (
    "To go on with this run, set checkpoint.edited_code to `same` if the edit computes the same, "
    "or else to `new`."
)


class Resumed(NamedTuple):
    """How a run continues the stored one."""

    # Lines that say how it extends the stored run, such as by more epochs.
    notes: list[str]
    # The edits to its code that `checkpoint.edited_code` has let pass.
    edits: list[str]


def run_identity(
    worker: Worker, job: Job, inputs: Inputs, update: Update, settings: dict[str, Any]
) -> dict[str, Any]:
    """Part of a checkpoint's `meta`. `settings` are the numbers that the step's objects hold."""
    # A recipe knows a Python object only by its name.
    sections = {"model": job.recipe.model, **{o.key: o.section for o in update.optimizers}}
    objects = (key for key, section in sections.items() if not isinstance(section.name, str))
    roots = (*objects, "objective", "step")
    return {
        "recipe": {key: value for key, value in job.plain_recipe.items() if key not in _PATHS},
        "total_steps": update.schedule.total_steps or 0,
        "train_examples": update.schedule.examples,
        "base": inputs.base.reference() if inputs.base else None,
        "classes": inputs.data.classes,
        "settings": {path: value for path, value in settings.items() if path.startswith(roots)},
        "fingerprints": worker.once(lambda: _fingerprints(job.recipe, inputs, update)),
        # The master's, as each process may hold its own ordinal in a variable.
        "code": worker.all_gather(_code(job, inputs, update) if worker.is_master else None)[0],
        "tokenising": ENCODER_VERSION,
        "layout": [worker.hardware.cores, job.batch_size],
    }


def migrate_tokenising(
    saved: dict[str, Any], now: dict[str, Any], schedule: RunSchedule
) -> tuple[dict[str, Any], list[str]]:
    """Migrates the `meta` of a run whose text an earlier release tokenised otherwise.

    Gives that as an edit. Other text would look the same, so only the user can let it pass.
    """
    is_older = saved.get("tokenising", 0) < now["tokenising"]
    if not (is_older and saved["recipe"]["data"]["name"] == "text"):
        return saved, []
    stored, given = saved.get("fingerprints", {}), now["fingerprints"]
    is_resized = saved["train_examples"] != now["train_examples"]
    if not (is_resized or any(differences(stored.get("data", {}), given["data"]))):
        return saved, []
    if now["recipe"]["checkpoint"]["edited_code"] != "new":
        raise InputError(
            "output_dir holds a run with other tokens. Either the text has changed, or this "
            "release tokenises it otherwise than the run's did. To go on with the new tokens, set "
            "checkpoint.edited_code to `new`. For other text, choose another output_dir."
        )
    position = saved["position"]
    if is_resized and (per_epoch := schedule.steps_per_epoch):  # Its step stays, in other epochs.
        epoch, done = divmod(position["step"] - 1, per_epoch)
        is_over = done + 1 == per_epoch
        position = position | {"epoch": epoch, "step_in_epoch": done + 1, "epoch_is_over": is_over}
    return saved | {
        "position": position,
        "train_examples": now["train_examples"],
        "total_steps": min(saved["total_steps"], now["total_steps"]),
        "fingerprints": stored | {"data": {}, "schedule": {}},
    }, ["the text has other tokens"]


def require_same_run(saved: dict[str, Any], now: dict[str, Any]) -> Resumed:
    """Raises InputError unless `now` continues `saved`."""
    recipe = now["recipe"]
    if saved.get("base"):  # It is known by its checksum, so it may have moved.
        moved = {"pretrained": saved["recipe"]["model"]["pretrained"]}
        recipe = recipe | {"model": recipe["model"] | moved}
    notes = compare(saved["recipe"], recipe, saved["total_steps"], now["total_steps"])
    if saved.get("base"):
        require_same_base(saved["base"], now["base"], "output_dir")
    # A variable that holds the number of cores, or each one's batch size, may follow them.
    excused = list(zip(saved.get("layout", ()), now["layout"], strict=False))
    changed = [
        f"{path}: {old} -> {now['settings'][path]}"
        for path, old in saved["settings"].items()
        if repr(now["settings"].get(path, old)) != repr(old)
        if (old, now["settings"][path]) not in excused
    ]
    refuses_edits = recipe["checkpoint"]["edited_code"] == "refuse"
    if changed and refuses_edits:
        raise InputError(
            f"output_dir holds a run with other settings: {'; '.join(changed[:5])}. Change "
            f"them back, or choose another output_dir. {_ON_PURPOSE}"
        )
    require_same_classes(saved.get("classes"), now["classes"])
    if saved["train_examples"] != now["train_examples"]:
        raise InputError(
            f"output_dir holds a run on {saved['train_examples']} training examples, but the "
            f"data now has {now['train_examples']}. Choose another output_dir, and set "
            "init_from to start from its weights."
        )
    stored, given = saved.get("fingerprints", {}), now["fingerprints"]  # Format 1 has none.
    require_same(stored, {subject: given[subject] for subject in ("data", "schedule")})
    changed += differences(stored.get("model", {}), given["model"])
    subject = "another model" if changed else "other code"
    changed += edits(saved.get("code", {}), now["code"], excused)
    if changed and refuses_edits:
        raise InputError(
            listed(f"output_dir holds a run with {subject}:", changed) + "\nChange it back to "
            "resume the run. For a new experiment, choose another output_dir; init_from starts it "
            f"from this one's weights. {_ON_PURPOSE}"
        )
    return Resumed(notes, changed)


def _code(job: Job, inputs: Inputs, update: Update) -> CodeFingerprint:
    recipe = job.recipe
    sections = {"loss": recipe.loss, "objective": recipe.objective, "step": recipe.step}
    sections |= {o.key: o.section for o in update.optimizers}
    given = {key: section.name for key, section in sections.items() if section}
    given["data.device_transform"] = recipe.data.device_transform
    given |= {f"eval.metrics.{name}": metric for name, metric in recipe.eval.metrics.items()}
    roots = {key: resolve(value) for key, value in given.items() if not is_builtin(value)}
    if not is_builtin(recipe.model.name):
        roots["model"] = inputs.cpu_model
    models = [m for m in (inputs.cpu_model, recipe.model.name) if isinstance(m, nn.Module)]
    return code_fingerprint(roots | data_code(inputs.data, recipe.data), models) | job.callers_code


def _fingerprints(recipe: Recipe, inputs: Inputs, update: Update) -> dict[str, Fingerprint]:
    curves = {
        f"{optimizer.key}'s {setting.key}"
        + f" in group {setting.group}" * (setting.group > 0): curve
        for optimizer in update.optimizers
        for setting, curve in optimizer.curves.items()
    }
    # The recipe says all about a built-in model, whose insides a later version may arrange anew.
    is_users = not is_builtin(recipe.model.name)
    return {
        "data": data_fingerprint(inputs.data),
        "model": model_fingerprint(inputs.cpu_model) if is_users else {},
        "schedule": schedule_fingerprint(curves, update.schedule.total_steps),
    }
