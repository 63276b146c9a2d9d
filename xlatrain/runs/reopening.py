"""A stored run's recipe and summary, to use its model again."""

from collections.abc import Sequence
from typing import Any

from xlatrain.errors import InputError
from xlatrain.recipe.loading import from_plain, read_plain
from xlatrain.recipe.schema import Recipe
from xlatrain.runs.folder import RECIPE, SUMMARY, RunFolder

# These may stand for Python objects, which scoring does not need.
_FOR_TRAINING = ("optimizer", "schedule", "callbacks")


def reopen(location: str, overrides: Sequence[str]) -> tuple[Recipe, dict[str, Any]]:
    """The recipe's `init_from` names the run's own model, unless an override names another."""
    if location.lower().endswith((".yaml", ".yml")):
        raise InputError(f"{location} is a recipe. Name the run's folder, its output_dir.")
    folder = RunFolder(location)
    if not folder.exists(RECIPE):
        raise InputError(f"{folder.location} is not a run's folder: it has no recipe.yaml.")
    with folder.local_copy(RECIPE) as path:
        plain = {key: value for key, value in read_plain(path).items() if key not in _FOR_TRAINING}
    summary = folder.read_json(SUMMARY) if folder.exists(SUMMARY) else {}
    return from_plain(plain | {"init_from": folder.location}, overrides), summary
