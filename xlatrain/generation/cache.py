"""transformers' caches over tensors of fixed shape, so that every token runs the same program.

This imports transformers, so import it only where there is a model.
"""

from typing import Any

import torch
from transformers.cache_utils import DynamicCache, DynamicLayer, EncoderDecoderCache

# Each layer's keys and values, or None for a layer that keeps none.
Layers = list[tuple[torch.Tensor, torch.Tensor] | None]


class _FilledLayer(DynamicLayer):
    """Keeps what one pass gives it. It is never cut to a window, as the mask applies that."""

    held: Any = None

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> Any:
        # Rotary positions leave the keys in fp32 under autocast, and attention would downcast them.
        self.keys, self.values = self.held = keys.to(values.dtype), values
        self.is_initialized = True
        return keys, values


class _SlotLayer(DynamicLayer):
    """Writes one token at `slot`, and gives every slot back. The mask hides the later ones.

    What is `held` has rows and heads on one axis, as attention's products take them. With a
    reshape between the write and a product, XLA:CPU copies the cache twice at every token.
    """

    is_compileable = True

    def __init__(self, held: Any, slot: torch.Tensor, rows: int, length: int) -> None:
        super().__init__()
        self._slot, self._rows, self._length = slot, rows, length
        self.held, self.is_initialized = held, held is not None
        if held is not None:
            self._hold(*held)

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> Any:
        pairs, slot = zip(self.held, (keys, values), strict=True), self._slot[None]
        self._hold(
            *(old.index_copy(1, slot, new.flatten(0, 1).to(old.dtype)) for old, new in pairs)
        )
        return self.keys.to(keys.dtype), self.values

    def _hold(self, *held: torch.Tensor) -> None:
        self.held = held
        self.keys, self.values = (t.reshape(self._rows, -1, *t.shape[1:]) for t in held)

    def get_seq_length(self) -> torch.Tensor:
        return self._slot

    def get_mask_sizes(self, *_: Any) -> tuple[int, int]:
        return self._length, 0


def empty_cache(has_encoder: bool) -> Any:
    """A cache for the pass that reads the prompts."""
    own, cross = DynamicCache(), DynamicCache()
    own.layer_class_to_replicate = cross.layer_class_to_replicate = _FilledLayer
    return EncoderDecoderCache(own, cross) if has_encoder else own


def slot_cache(own: Layers, cross: Layers, slot: torch.Tensor, rows: int, length: int) -> Any:
    """A cache for a pass over the one token at `slot`. `cross` is of the encoder's output."""
    cache, filled = DynamicCache(), empty_cache(False)
    cache.layers = [_SlotLayer(held, slot, rows, length) for held in own]
    for index, held in enumerate(cross):
        if held is not None:
            filled.update(*held, index)
    return EncoderDecoderCache(cache, filled) if cross else cache


def layers_of(cache: Any) -> tuple[Layers, Layers]:
    """What a cache holds of the text, and of the encoder's output."""
    if isinstance(cache, EncoderDecoderCache):
        return layers_of(cache.self_attention_cache)[0], layers_of(cache.cross_attention_cache)[0]
    return [layer.held for layer in cache.layers], []
