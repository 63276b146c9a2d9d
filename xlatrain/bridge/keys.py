"""The recipe's keys that `patch_transformers` takes."""

from typing import Any

from xlatrain.errors import InputError
from xlatrain.recipe.loading import from_plain
from xlatrain.recipe.lookup import suggest

# `TrainingArguments` and the trainer decide all the others.
KEYS = (
    *("cores", "device", "backend", "precision", "reduce_dtype", "matmul_precision", "capture"),
    *("parallel", "mesh", "sharding", "remat", "remat_keeps", "attention", "scan_layers"),
    *("timeout", "profile", "model.frozen_dtype"),
)


def checked_keys(given: dict[str, Any]) -> dict[str, Any]:
    """The keys by their dotted names. Raises InputError for any other key, or a wrong value."""
    keys = dict(given)
    if isinstance(keys.get("model"), dict):
        keys |= {f"model.{name}": value for name, value in keys.pop("model").items()}
    for name in keys.keys() - set(KEYS):
        raise InputError(
            f"patch_transformers does not take {name}.{suggest(name, KEYS)} What to train, and "
            f"how, comes from the script's TrainingArguments. It takes {', '.join(KEYS)}."
        )
    from_plain({"model": "mlp", "data": "digits"}, **keys)
    return keys
