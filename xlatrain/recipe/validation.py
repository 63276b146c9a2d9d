"""Turns a draft into a recipe, or into a message that says where it is wrong."""

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from xlatrain.errors import InputError
from xlatrain.recipe.checks import Conflict
from xlatrain.recipe.draft import Draft, dotted, key_path, without_indices
from xlatrain.recipe.lookup import suggest
from xlatrain.recipe.reading import KeyPath
from xlatrain.recipe.schema import Recipe, all_keys
from xlatrain.recipe.values import shown

MAX_PROBLEMS = 5
# Other tools' words for our keys, too far from them for a guess by spelling.
_KNOWN_AS = {"learning_rate": "lr", "scheduler": "schedule", "criterion": "loss", "type": "name"}


def validated(draft: Draft) -> Recipe:
    try:
        return Recipe.model_validate(draft.keys)
    except ValidationError as error:
        problems = error.errors()
    # A misspelt key is also a missing one, which need not be said twice.
    misspelt = {p["loc"][:-1] for p in problems if p["type"] == "extra_forbidden"}
    problems = [p for p in problems if p["type"] != "missing" or p["loc"][:-1] not in misspelt]
    lines = [_message(problem, draft) for problem in problems[:MAX_PROBLEMS]]
    if len(problems) > MAX_PROBLEMS:
        lines.append(f"... and {len(problems) - MAX_PROBLEMS} more.")
    raise InputError("\n".join(lines))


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
