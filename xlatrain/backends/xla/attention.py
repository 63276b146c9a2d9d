"""`scaled_dot_product_attention` on PyTorch/XLA: the splash kernel, the lean form or the plain."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from xlatrain.backends.attention.choice import (
    SHORTEST,
    SILENCE,
    UNKNOWN_MASK,
    Choice,
    MaskCheck,
    in_step,
    is_ordinary,
    scaled,
)
from xlatrain.backends.attention.lean import lean_attention
from xlatrain.backends.attention.masks import CAUSAL, Structure, noted, structure_of
from xlatrain.backends.xla.flops import note_attention
from xlatrain.backends.xla.runtime import is_sharded, lowers_for_cpu
from xlatrain.backends.xla.splash import find_fault, load
from xlatrain.backends.xla.splash_attention import describe, splash_attention

_WIDEST = 256
_INSTALL = "The splash kernel is made for the jax that `pip install 'torch-xla[pallas]'` brings."


def may_use_splash(form: str) -> bool:
    return form == "splash" or (form == "auto" and not lowers_for_cpu())


def scaled_dot_product_attention(plain: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """The fix of PyTorch's operation, which `nn.MultiheadAttention` also calls."""
    if (step := in_step.get()) is None:
        return plain(*args, **kwargs)
    if (output := _in_chosen_form(*step, *args, **kwargs)) is not None:
        return output
    # XLA's autocast leaves it out, and rotary positions make q and k wider than v.
    if torch.is_autocast_enabled("xla"):
        args = (*(tensor.bfloat16() for tensor in args[:3]), *args[3:])
    return plain(*args, **kwargs)


def _in_chosen_form(
    choice: Choice,
    check_mask: MaskCheck,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """The output, or None to leave the call to PyTorch's plain form."""
    dtype = torch.bfloat16 if torch.is_autocast_enabled("xla") else query.dtype
    is_plain = choice.form == "plain"
    if is_plain or not is_ordinary(query, key, value, mask, is_causal, enable_gqa, dtype):
        _count(query, value, mask, is_causal)
        return None
    with torch.autocast("xla", enabled=False):
        query, key, value = (t.to(dtype) for t in (scaled(query, scale), key, value))
        lengths = query.shape[2], key.shape[2]
        pays = dtype == torch.bfloat16 and min(lengths) >= SHORTEST
        if choice.form == "splash" or (may_use_splash(choice.form) and pays):
            unmasked = CAUSAL if is_causal else Structure()
            structure = unmasked if mask is None else structure_of(mask)
            output = _by_splash(choice, query, key, value, structure, dropout)
            if output is not None and structure is not None:
                if mask is not None:
                    check_mask(mask, structure.dense(*lengths, mask.device))
                return output
        _count(query, value, mask, is_causal)
        if is_causal:
            mask = CAUSAL.dense(*lengths, query.device)
        return lean_attention(query, key, value, mask, dropout)


def _by_splash(
    choice: Choice,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    structure: Structure | None,
    dropout: float,
) -> Tensor | None:
    if obstacle := choice.obstacle(dropout) or _splash_obstacle(choice, query, value, structure):
        choice.tell(obstacle, SILENCE)
        return None
    assert structure is not None
    splash = describe(query, key, structure, choice.mesh, lowers_for_cpu())
    if not choice.accepts(splash, partial(find_fault, splash), _INSTALL):
        return None
    return splash_attention(query, key, value, structure, splash, load(splash))


def _splash_obstacle(
    choice: Choice, query: Tensor, value: Tensor, structure: Structure | None
) -> str | None:
    if structure is None:
        return UNKNOWN_MASK
    if any(part.ndim > 2 and part.shape[-3] > 1 for part in structure.tensors.values()):
        return "its mask differs between heads"
    if structure.is_causal and query.shape[2] != value.shape[2]:
        return "it is causal with unequal numbers of queries and keys"
    if not query.shape[3] == value.shape[3] <= _WIDEST:
        return f"its heads are wider than {_WIDEST}, or its values' differ from its keys'"
    if choice.mesh is None and is_sharded():
        return "only `Trainer` can split the kernel over a mesh"
    return None


def _count(query: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool) -> None:
    """Tell the count of FLOPs of a call that no kernel runs."""
    known = None if mask is None else noted(mask)
    is_causal |= isinstance(known, Structure) and known.is_causal
    note_attention(query.shape, value.shape, is_causal)
