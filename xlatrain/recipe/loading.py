"""Makes a recipe from a file, overrides and Python arguments, or says where they are wrong."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from xlatrain.errors import InputError, first_few
from xlatrain.recipe.draft import Draft, dotted, key_path, without_indices
from xlatrain.recipe.lookup import suggest
from xlatrain.recipe.python_objects import lost_objects
from xlatrain.recipe.reading import MAX_BYTES, MAX_DEPTH, KeyPath, read_file, read_value
from xlatrain.recipe.rules import Conflict
from xlatrain.recipe.schema import Recipe, all_keys
from xlatrain.recipe.values import shown

MAX_PROBLEMS = 5
# Other tools' words for our keys, too far from them for a guess by spelling.
_KNOWN_AS = {"learning_rate": "lr", "scheduler": "schedule", "criterion": "loss", "type": "name"}


def load_recipe(path: str | os.PathLike[str], overrides: Sequence[str] = (), **keys: Any) -> Recipe:
    """Read a file, then apply `overrides` such as "optimizer.lr=3e-4", then `keys`."""
    file = Path(os.path.expanduser(path))  # noqa: PTH111 - Path raises for an unknown ~user.
    written, lines = read_file(file)
    origins = {(): str(file)} | {at: f"{file}, line {line}" for at, line in lines.items()}
    draft = Draft(written, origins)
    _refuse_listed_data(draft)
    recipe = _validated(_overridden(draft, overrides, keys))
    folders = dict.fromkeys([str(file.parent.resolve()), *recipe.import_paths])
    return recipe.model_copy(update={"import_paths": list(folders)})


def make_recipe(**keys: Any) -> Recipe:
    return from_plain(keys)


def read_plain(path: str | os.PathLike[str]) -> dict[str, Any]:
    """A file's keys, unchecked, for `from_plain`. Outside `args`, numbers are still text."""
    return read_file(Path(path))[0]


def from_plain(plain: dict[str, Any], overrides: Sequence[str] = (), **keys: Any) -> Recipe:
    """As `load_recipe`, from a dict, which is left unchanged."""
    return _validated(_overridden(Draft(plain, {}), overrides, keys))


def from_stored(plain: dict[str, Any], overrides: Sequence[str] = (), **keys: Any) -> Recipe:
    """As `from_plain`, for a run's own recipe. Objects that are not given again are `Lost`."""
    draft = _overridden(Draft(plain, {}), overrides, keys)
    for lost in list(lost_objects(draft.keys)):
        draft.put(lost.path, lost)
    return _validated(draft)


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


def _validated(draft: Draft) -> Recipe:
    if lines := [draft.message(lost.path, lost.problem) for lost in lost_objects(draft.keys)]:
        raise InputError(first_few(lines, MAX_PROBLEMS, "\n"))
    try:
        return Recipe.model_validate(draft.keys)
    except ValidationError as error:
        problems = error.errors()
    # A misspelt key is also a missing one, which need not be said twice.
    misspelt = {p["loc"][:-1] for p in problems if p["type"] == "extra_forbidden"}
    problems = [p for p in problems if p["type"] != "missing" or p["loc"][:-1] not in misspelt]
    raise InputError(first_few([_message(p, draft) for p in problems], MAX_PROBLEMS, "\n"))


def _message(problem: ErrorDetails, draft: Draft) -> str:
    cause = problem.get("ctx", {}).get("error")
    if isinstance(cause, Conflict):
        paths = [key_path(key) for key in cause.keys]
        latest = next(filter(draft.is_overridden, paths), paths[0])
        return draft.message(paths[0], str(cause), draft.origin(latest))
    path = problem["loc"]
    match problem["type"]:
        case "value_error":
            text = str(cause)
        case "missing":
            text = "this key is required. Add it."
        case "extra_forbidden":
            text = f"there is no such key.{_key_hint(path)}"
        case "model_type" | "dict_type":
            text = f"expected 'key: value' pairs, not {shown(problem['input'])}."
        case _:
            text = f"{problem['msg']}."
    return draft.message(path, text)


def _key_hint(path: KeyPath) -> str:
    parent, written = without_indices(path[:-1]), str(path[-1])
    if written.lower().startswith("resume"):
        return " To resume a run, start it again with the same output_dir."
    word = _KNOWN_AS.get(written.lower(), written)
    keys = [key for key, _ in all_keys()]
    siblings = [key[-1] for key in keys if key[:-1] == parent]
    elsewhere = sorted((key for key in keys if word in (key[-1], dotted(key))), key=len)
    if elsewhere and word not in siblings:
        *section, name = elsewhere[0]
        place = f"under {'.'.join(section)}" if section else "at the top level"
        return f" Did you mean '{dotted(elsewhere[0])}', which is '{name}' {place}?"
    hint = suggest(word, siblings)
    if "args" in siblings:
        return f"{hint} Arguments to pass on go under {dotted(path[:-1])}.args."
    return hint or f" The keys are {', '.join(siblings)}."
