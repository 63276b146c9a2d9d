"""Reading the structure of transformers' masks from the functions that make them.

Any function that is not named here leaves the mask's structure unknown.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import reduce
from typing import Any

import torch

from xlatrain.backends.attention.choice import in_step
from xlatrain.backends.attention.masks import CAUSAL, Structure, note

_MASKS, _SDPA = "transformers.masking_utils", "transformers.integrations.sdpa_attention"


def tracing_flags(is_wanted: Callable[[torch.Tensor], bool]) -> Iterator[tuple[Any, str, Any]]:
    """Attributes to set: the owner, the name and the value of each."""
    if interface := getattr(sys.modules.get(_MASKS), "AttentionMaskInterface", None):
        makers = interface._global_mapping

        def make_mask(*args: Any, **kwargs: Any) -> Any:
            mask = makers["sdpa"](*args, **kwargs)
            is_read = not args and isinstance(mask, torch.Tensor) and is_wanted(mask)
            if is_read and mask.dtype == torch.bool and (structure := _read(mask, **kwargs)):
                note(mask, structure)
            return mask

        yield interface, "_global_mapping", makers | {"sdpa": make_mask}
    if keeps_groups := getattr(sys.modules.get(_SDPA), "use_gqa_in_sdpa", None):

        def keep_groups(mask: Any, key: torch.Tensor, *args: Any, **kwargs: Any) -> bool:
            """With a mask, it would repeat the keys and values for every head of a group."""
            is_ours = in_step.get() is not None and not key.is_cpu
            return is_ours or keeps_groups(mask, key, *args, **kwargs)

        yield sys.modules[_SDPA], "use_gqa_in_sdpa", keep_groups


def _read(
    mask: torch.Tensor,
    mask_function: Any = None,
    attention_mask: torch.Tensor | None = None,
    q_offset: Any = None,
    kv_offset: Any = None,
    **_: Any,
) -> Structure | None:
    rows, _heads, queries, keys = mask.shape
    if any(not isinstance(offset, int) or offset for offset in (q_offset, kv_offset)):
        return None  # There are cached tokens.
    if attention_mask is not None and attention_mask.shape != (rows, keys):
        return None
    if (structure := _structure(mask_function, is_packed=False)) is None:
        return None
    is_self_attention = structure.is_causal or structure.key_ids is not None
    if (is_self_attention and queries != keys) or (structure.window and not structure.is_causal):
        return None
    if attention_mask is not None:
        structure = replace(structure, keys=attention_mask.bool()[:, None, None, :].clone())
    return structure


def _structure(function: Any, is_packed: bool) -> Structure | None:
    """With `is_packed`, the function is only asked of a query and a key in one document."""
    name, held = _name(function), _closure(function)
    if name == "causal_mask_function":
        return CAUSAL
    if name == "bidirectional_mask_function":
        return Structure()
    if name == "sliding_window_overlay":
        window = held.get("sliding_window")
        return Structure(window=window) if isinstance(window, int) and window > 0 else None
    if name == "packed_sequence_mask_function" and "packed_sequence_mask" in held:
        ids = held["packed_sequence_mask"].clone()
        return Structure(query_ids=ids[:, None, :, None], key_ids=ids[:, None, None, :])
    if name == "remap_positions_for_packed_sequence" and is_packed:
        # A document's positions go up by one, so their differences are those of the places.
        return _structure(held.get("mask_function"), is_packed)
    if name == "and_masks" and (functions := held.get("mask_functions")):
        is_packed |= "packed_sequence_mask_function" in map(_name, functions)
        parts = (_structure(inner, is_packed) for inner in functions)
        return reduce(lambda first, second: first and second and first.both(second), parts)
    return None


def _name(function: Any) -> str | None:
    """That of transformers' own function that is, or that made, `function`."""
    is_theirs = inspect.isfunction(function) and function.__module__ == _MASKS
    return function.__qualname__.partition(".")[0] if is_theirs else None


def _closure(function: Any) -> dict[str, Any]:
    return dict(inspect.getclosurevars(function).nonlocals) if _name(function) else {}
