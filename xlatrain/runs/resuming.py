"""Which changes to a recipe still continue the same run."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Any, get_origin

from pydantic import BaseModel

from xlatrain.errors import InputError
from xlatrain.recipe.schema import Recipe, section_in

# These say how or where a run goes, not what it computes.
FREE_KEYS = frozenset(
    {
        "attention",
        "backend",
        "batch_size",  # global_batch_size is compared
        "callbacks",
        "checkpoint",
        "cores",
        "data.cache",
        "data.labels",
        "data.on_device",
        "data.pad_to_buckets",
        "data.root",
        "data.url",
        "data.val_split",  # the data's fingerprint is compared
        "device",
        "eval.generate.batch_size",
        "eval.max_new_tokens",
        "eval.prompts",
        "import_paths",
        "log_every",
        "log_grad_norm",
        "mesh",
        "num_workers",
        "output_dir",
        "parallel",
        "profile",
        "remat",
        "remat_keeps",
        "scan_layers",
        "sharding",
        "steps_per_execution",
        "timeout",
        "unroll",
        "whole_batch_loss",
    }
)
LENGTH_KEYS = frozenset({"epochs", "max_steps"})
SCHEDULES_WITHOUT_LENGTH = ("constant", "step", "plateau")


class _Unset:
    def __repr__(self) -> str:
        return "(not set)"


_UNSET = _Unset()


def compare(
    saved: dict[str, Any], given: dict[str, Any], saved_steps: int, given_steps: int
) -> list[str]:
    """Return notes for the user, or raise InputError if `given` cannot continue `saved`.

    A key that one recipe lacks counts as today's default. So a new key's default must keep the
    behaviour that runs had before the key existed.
    """
    # A run from before this key may need it to go on at all.
    saved = saved | {"data": {"invariant": given["data"].get("invariant", [])} | saved["data"]}
    saved, given = _with_defaults(saved, Recipe), _with_defaults(given, Recipe)
    changes = list(_changes(saved, given, key=""))
    if given_steps < saved_steps:
        changes.append(
            f"epochs, max_steps: {saved_steps} steps -> {given_steps} steps (a run can only grow)"
        )
    if changes:
        listed = "".join(f"\n  {change}" for change in changes)
        raise InputError(
            f"output_dir holds a run with another recipe:{listed}\n"
            "Change these back to resume it. Or choose another output_dir, and set init_from to "
            "this one to start from its weights."
        )
    if given_steps == saved_steps:
        return []
    note = f"Extending the run from {saved_steps} to {given_steps} steps."
    if given["schedule"]["name"] not in SCHEDULES_WITHOUT_LENGTH:
        note += " The learning-rate schedule was recomputed for the new length."
    return [note]


def require_same_classes(trained: list[str] | None, found: list[str] | None) -> None:
    """Raise InputError if the class names differ, as a label is an index into them."""
    if trained and found and trained != found:
        place, old, new = next(
            (i, a, b) for i, (a, b) in enumerate(zip_longest(trained, found)) if a != b
        )
        raise InputError(
            f"The model was trained on {len(trained)} classes, of which number {place} is {old!r}, "
            f"but the data has {len(found)}, and there {new!r}. Give the class folders the same "
            "names as in training."
        )


def _with_defaults(value: Any, annotation: Any) -> Any:
    """Fill in the schema's defaults without validating, and turn tuples into lists."""
    if isinstance(value, BaseModel):
        value = dict(value)
    if isinstance(value, list | tuple):
        return [_with_defaults(item, annotation) for item in value]
    if not isinstance(value, dict):
        return value
    section = section_in(annotation)
    if section and get_origin(annotation) is dict:
        return {name: _with_defaults(item, section) for name, item in value.items()}
    fields = section.model_fields if section else {}
    defaults = {
        key: field.get_default(call_default_factory=True)
        for key, field in fields.items()
        if not field.is_required()
    }
    return {
        key: _with_defaults(item, fields[key].annotation if key in fields else None)
        for key, item in (defaults | value).items()
    }


def _changes(old: Any, new: Any, key: str) -> Iterator[str]:
    if key in FREE_KEYS or key in LENGTH_KEYS:
        return
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            inner = f"{key}.{name}" if key else name
            yield from _changes(old.get(name, _UNSET), new.get(name, _UNSET), inner)
    elif old != new and repr(old) != repr(new):  # NaN differs from itself, but its text does not.
        yield f"{key}: {old!r} -> {new!r}"
