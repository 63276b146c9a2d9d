"""A stored run's recipe, summary and checkpoints, to use its model again."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from xlatrain.errors import InputError
from xlatrain.recipe import names
from xlatrain.recipe.loading import from_stored, make_recipe, read_plain
from xlatrain.recipe.lookup import is_builtin
from xlatrain.recipe.python_objects import refuse_lost
from xlatrain.recipe.schema import WHOLE, Recipe
from xlatrain.runs.checkpoints import CheckpointStore
from xlatrain.runs.folder import LIVE, RECIPE, SUMMARY, RunFolder

_FOR_TRAINING = ("optimizer", "schedule", "callbacks")
_MAY_FALL_BACK_ON_TEST = (*names.WITH_TEST_SPLIT, "image_folder")


class Found(NamedTuple):
    """Where some of a run's weights are, and which they are."""

    location: str
    step: int
    # Such as "step 4 of runs/a (the best; the last is step 16)".
    description: str


@dataclass(frozen=True)
class SavedModel:
    """A trained model: a recipe whose `init_from` names its weights, and its run's summary."""

    recipe: Recipe
    summary: dict[str, Any]
    folder: RunFolder
    weights: Found

    @classmethod
    def of(
        cls, recipe: Recipe, folder: RunFolder, checkpoint: str | int, notice: Callable[[str], None]
    ) -> "SavedModel":
        """The model of "best", "last" or a step, as the run's folder has it at this moment."""
        summary = folder.read_json(SUMMARY) if folder.exists(SUMMARY) else _summary_so_far(folder)
        weights = find_weights(folder, summary, checkpoint, notice)
        if checkpoint == "best" and weights.location != folder.location:
            _tell_of_test_split(recipe, summary, notice)
        recipe = recipe.model_copy(update={"init_from": weights.location})
        return cls(recipe, summary, folder, weights)

    @property
    def is_runs_own(self) -> bool:
        """False if an override of `init_from` has named weights from elsewhere."""
        return self.weights.description != self.weights.location

    def on_all_data(self, **keys: Any) -> "SavedModel":
        """With all of its data as the validation split, after any changes to the `data` keys."""
        data = self.recipe.data
        if keys:
            data = make_recipe(model="mlp", data=dict(data) | {"val_split": None} | keys).data
        data = data.model_copy(update={"val_fraction": WHOLE})
        return replace(self, recipe=self.recipe.model_copy(update={"data": data}))


def reopen(
    location: str,
    checkpoint: str | int,
    notice: Callable[[str], None],
    overrides: Sequence[str] = (),
    **keys: Any,
) -> SavedModel:
    """`checkpoint` is "best", "last" or a step. An override of `init_from` wins over it."""
    if location.lower().endswith((".yaml", ".yml")):
        raise InputError(f"{location} is a recipe. Name the run's folder, its output_dir.")
    folder = RunFolder(location)
    if not folder.exists(RECIPE):
        raise InputError(f"{folder.location} is not a run's folder: it has no recipe.yaml.")
    with folder.local_copy(RECIPE) as path:
        plain = {key: value for key, value in read_plain(path).items() if key not in _FOR_TRAINING}
    recipe = from_stored(plain | {"init_from": None}, overrides, **keys)
    saved = SavedModel.of(recipe, folder, checkpoint, notice)
    refuse_lost(recipe.model)
    if other := recipe.init_from:
        return replace(saved, recipe=recipe, weights=Found(other, saved.weights.step, other))
    return saved


def _tell_of_test_split(
    recipe: Recipe, summary: dict[str, Any], notice: Callable[[str], None]
) -> None:
    """A run that does not record its split may have chosen its best step by a test split."""
    data = recipe.data
    is_held_out = data.val_fraction or data.folds or data.labels
    if (
        "test_split" not in summary
        and is_builtin(data.name)
        and data.name in _MAY_FALL_BACK_ON_TEST
        and not is_held_out
    ):
        notice("If the run had a test split and no validation split, that chose its best step.")


def _summary_so_far(folder: RunFolder) -> dict[str, Any]:
    """What is known of a run that is still training, or was killed. It has no summary.json."""
    summary = {"classes": CheckpointStore(folder, 1).classes()}
    with suppress(FileNotFoundError, ValueError):  # It is written in place, and may be torn.
        summary |= folder.read_json(LIVE)["summary"]
    return summary


def find_weights(
    folder: RunFolder, summary: dict[str, Any], checkpoint: str | int, notice: Callable[[str], None]
) -> Found:
    """Find "best", "last" or a step. The last weights are the final model, if there is one."""
    kept, best = CheckpointStore(folder, 1).kept()
    # A run that is being extended still has its earlier final model.
    has_ended = summary.get("status") in ("finished", "pruned") and folder.final_weights()
    if has_ended or not kept:
        kept[summary.get("steps", 0)] = folder.location
    step = last = max(kept)
    if best not in kept:
        best = summary.get("best_step")
    if checkpoint == "best" and best in kept:
        step = best
    elif checkpoint == "best" and best is not None:
        notice(f"The run did not keep its best step, {best}, so the last one is used.")
    elif checkpoint not in ("best", "last"):
        step = int(checkpoint) if str(checkpoint).isdecimal() else -1
        if step not in kept:
            raise InputError(
                f"{folder.location} has no checkpoint {checkpoint!r}. Give best, last, or a step "
                f"that it kept: {', '.join(map(str, sorted(kept)))}."
            )
    ranks = [(name, at) for name, at in (("best", best), ("last", last)) if at is not None]
    own = " and ".join(f"the {name}" for name, at in ranks if at == step)
    others = [f"the {name} is step {at}" for name, at in ranks if at != step]
    remarks = "; ".join(filter(None, [own, *others]))
    return Found(kept[step], step, f"step {step} of {folder.location} ({remarks})")
