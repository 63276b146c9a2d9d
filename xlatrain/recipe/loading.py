"""Makes a recipe from a file, from overrides and from Python arguments."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from xlatrain.errors import InputError
from xlatrain.recipe.draft import Draft, key_path
from xlatrain.recipe.objects import with_lost_objects
from xlatrain.recipe.reading import MAX_BYTES, MAX_DEPTH, KeyPath, read_file, read_value
from xlatrain.recipe.schema import Recipe
from xlatrain.recipe.validation import validated
from xlatrain.recipe.values import shown


def load_recipe(path: str | os.PathLike[str], overrides: Sequence[str] = (), **keys: Any) -> Recipe:
    """Read a file, then apply `overrides` such as "optimizer.lr=3e-4", then `keys`."""
    file = Path(os.path.expanduser(path))  # noqa: PTH111 - Path raises for an unknown ~user.
    written, lines = read_file(file)
    origins = {(): str(file)} | {at: f"{file}, line {line}" for at, line in lines.items()}
    draft = Draft(written, origins)
    _refuse_listed_data(draft)
    recipe = validated(_overridden(draft, overrides, keys))
    folders = dict.fromkeys([str(file.parent.resolve()), *recipe.import_paths])
    return recipe.model_copy(update={"import_paths": list(folders)})


def make_recipe(**keys: Any) -> Recipe:
    return from_plain(keys)


def read_plain(path: str | os.PathLike[str]) -> dict[str, Any]:
    """A file's keys, unchecked, for `from_plain`. Outside `args`, numbers are still text."""
    return read_file(Path(path))[0]


def from_plain(plain: dict[str, Any], overrides: Sequence[str] = (), **keys: Any) -> Recipe:
    """As `load_recipe`, from a dict, which is left unchanged."""
    return validated(_overridden(Draft(plain, {}), overrides, keys))


def from_stored(plain: dict[str, Any], overrides: Sequence[str] = (), **keys: Any) -> Recipe:
    """As `from_plain`, for a run's own recipe. Objects that are not given again are `Lost`."""
    draft = _overridden(Draft(plain, {}), overrides, keys)
    draft.keys = with_lost_objects(draft.keys)
    return validated(draft)


def _overridden(draft: Draft, overrides: Sequence[str], keys: dict[str, Any]) -> Draft:
    for text in [overrides] if isinstance(overrides, str) else overrides:
        origin = f"override {shown(text)}"
        try:
            path, value = _parsed(text)
        except InputError as error:
            raise InputError(f"{origin}: {error}") from None
        draft.override(path, value, origin)
        if path in (("data",), ("data", "name")):
            _refuse_listed_data(draft)
    for name, value in keys.items():
        draft.override(key_path(name), value, "")
    draft.drop_displaced()
    return draft


def _parsed(override: str) -> tuple[KeyPath, Any]:
    if len(override) > MAX_BYTES:
        raise InputError(f"an override may have {MAX_BYTES // 1024} KiB.")
    key, equals, text = override.partition("=")
    path = key_path(key.strip().removeprefix("--"))
    if not equals or "" in path or len(path) > MAX_DEPTH:
        raise InputError("expected key=value with no spaces, such as optimizer.lr=3e-4.")
    if not text.strip():  # Most often a shell variable that is not set.
        raise InputError("the value is missing. Write null for none.")
    return path, read_value(text.strip(), path)


def _refuse_listed_data(draft: Draft) -> None:
    """From Python a list is the data itself, but in YAML it can only be a slip."""
    name = draft.get(("data", "name"))
    if isinstance(name, list | tuple | dict):
        raise InputError(draft.message(("data", "name"), f"expected one name, not {shown(name)}."))
