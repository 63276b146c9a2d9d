"""Trying an architecture that no test covers: a cached pass must give an uncached one's logits."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from xlatrain.generation import passes
from xlatrain.generation.models import most_positions
from xlatrain.generation.passes import Source, Text
from xlatrain.hf.wrappers import without_peft
from xlatrain.trees import map_tensors

ROWS = 2
_PADDING = 2
# The share of the logits' spread by which two passes may differ: in fp32, and in 16 bits.
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 5e-2


def cases(
    model: Any, length: int, source: Source | None
) -> Iterator[tuple[Text, Tensor, Source | None]]:
    """Random text in a cache of the real `length`, to be tried at an early, middle and late slot.

    A window or a position that a model takes from the cache's size then shows.
    """
    size = without_peft(model).config.get_text_config(decoder=True).vocab_size
    tokens = torch.randint(size // 2, (ROWS, length), generator=torch.Generator().manual_seed(0))
    mask = torch.arange(length) >= torch.tensor([[0], [0 if source else _PADDING]])
    last = _width(model, length) - 1
    text = Text(tokens, mask, (mask.cumsum(1) - 1).clamp(0, last))
    source = map_tensors(lambda t: t[[0, -1]], source)
    for slot in (min(_PADDING + 2, last), last // 2, last):
        yield text, torch.tensor(slot), source


def both_logits(model: Any, text: Text, slot: Tensor, source: Source | None) -> list[Tensor]:
    """In a trace: the logits after `slot` as decoding computes them, and without a cache."""
    length = text.tokens.shape[1]
    whole = map_tensors(lambda t: t[:, : _width(model, length)], text)
    earlier = passes.up_to(whole, slot - 1)
    memory = passes.read(
        model, earlier._replace(tokens=earlier.tokens * earlier.mask), source, length
    )
    return [passes.step(model, text, slot, memory)[0], passes.uncached(model, whole, slot, source)]


def agree(ours: Tensor, theirs: Tensor, multiplies_in_bf16: bool) -> bool:
    is_half = multiplies_in_bf16 or ours.dtype.itemsize < 4
    ours, theirs = ours.float(), theirs.float()
    is_compared = theirs.abs() < 1e9  # Some models forbid tokens by a huge or infinite logit.
    spread = theirs[is_compared].std()
    difference = (ours - theirs)[is_compared].square().mean().sqrt()
    return bool(difference <= spread * (_HALF_TOLERANCE if is_half else _TOLERANCE))


def _width(model: Any, length: int) -> int:
    return min(length, most_positions(model) or length)
