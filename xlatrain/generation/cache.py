"""transformers' caches over tensors of fixed shape, so that every token runs the same program.

This imports transformers, so import it only where there is a model.
"""

from typing import Any

import torch
from transformers.cache_utils import DynamicCache, DynamicLayer, EncoderDecoderCache

# Each layer's keys and values, as [rows, heads, slots, width]. None for a layer that keeps none.
Layers = list[tuple[torch.Tensor, torch.Tensor] | None]


class _FilledLayer(DynamicLayer):  # type: ignore[misc]
    """Keeps what one pass gives it. It is never cut to a window, as the mask applies that."""

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> Any:
        # Rotary positions leave the keys in fp32 under autocast, and attention would downcast them.
        self.keys, self.values, self.is_initialized = keys.to(values.dtype), values, True
        return keys, values


class _SlotLayer(DynamicLayer):  # type: ignore[misc]
    """Writes one token at `slot`, and gives every slot back. The mask hides the later ones."""

    is_compileable = True

    def __init__(self, held: Any, slot: torch.Tensor, length: int) -> None:
        super().__init__()
        self.keys, self.values = held or (None, None)
        self.is_initialized, self._slot, self._length = held is not None, slot, length

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> Any:
        self.keys = self.keys.index_copy(2, self._slot[None], keys.to(self.keys.dtype))
        self.values = self.values.index_copy(2, self._slot[None], values)
        return self.keys.to(keys.dtype), self.values

    def get_seq_length(self) -> torch.Tensor:
        return self._slot

    def get_mask_sizes(self, *_: Any) -> tuple[int, int]:
        return self._length, 0


def empty_cache(has_encoder: bool) -> Any:
    """A cache for the pass that reads the prompts."""
    own, cross = DynamicCache(), DynamicCache()
    own.layer_class_to_replicate = cross.layer_class_to_replicate = _FilledLayer
    return EncoderDecoderCache(own, cross) if has_encoder else own


def slot_cache(own: Layers, cross: Layers, slot: torch.Tensor, length: int) -> Any:
    """A cache for a pass over the one token at `slot`. `cross` is of the encoder's output."""
    cache, filled = DynamicCache(), empty_cache(False)
    cache.layers = [_SlotLayer(held, slot, length) for held in own]
    for index, held in enumerate(cross):
        if held is not None:
            filled.update(*held, index)
    return EncoderDecoderCache(cache, filled) if cross else cache


def layers_of(cache: Any) -> tuple[Layers, Layers]:
    """What a cache holds of the text, and of the encoder's output."""
    if isinstance(cache, EncoderDecoderCache):
        return layers_of(cache.self_attention_cache)[0], layers_of(cache.cross_attention_cache)[0]
    return [(each.keys, each.values) if each.is_initialized else None for each in cache.layers], []
