"""The passes of a model that decoding traces: over the prompts, and over one token."""

import inspect
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from xlatrain.generation.attention import attending_to_cache
from xlatrain.generation.models import refusal
from xlatrain.hf.library import transformers
from xlatrain.hf.wrappers import without_peft
from xlatrain.trees import Tree, map_tensors, tensors_in


class Text(NamedTuple):
    """A batch's tokens as [rows, slots]. `mask` is false for padding."""

    tokens: Tensor
    mask: Tensor
    positions: Tensor


class Source(NamedTuple):
    """What an encoder reads, or what it has made of that. Audio has no mask."""

    values: Tensor
    mask: Tensor | None


class Memory(NamedTuple):
    """What a model keeps of the prompts. Only `cache` changes as tokens are added."""

    # Each layer's keys and values, as [rows * heads, slots, width].
    cache: Tree
    cross_cache: Tree
    encoded: Source | None


def read(model: Any, text: Text, source: Source | None, length: int, copies: int = 1) -> Memory:
    """Run the model over `text`. Give a cache of `length` slots, with each row `copies` times."""
    from xlatrain.generation.cache import empty_cache, layers_of

    cache, encoded = empty_cache(source is not None), source and encode(model, source)
    _logits(model, text, encoded, cache, logits_to_keep=1)
    own, cross = layers_of(cache)
    rows, width = text.tokens.shape
    if {(held.ndim, len(held), held.shape[-2]) for held in tensors_in(own)} != {(4, rows, width)}:
        raise refusal(model, "its cache is not one key and one value for each token")
    own, cross, encoded = map_tensors(partial(_repeat_rows, copies), (own, cross, encoded))
    own = map_tensors(lambda held: F.pad(held.flatten(0, 1), (0, 0, 0, length - width)), own)
    return Memory(own, cross, encoded)


def _repeat_rows(times: int, tensor: Tensor) -> Tensor:
    return tensor[:, None].expand(-1, times, *tensor.shape[1:]).flatten(0, 1).clone()


def step(model: Any, text: Text, slot: Tensor, memory: Memory) -> tuple[Tensor, Tree]:
    """Run the model over the token at `slot`. Give the next one's logits, and the new cache."""
    from xlatrain.generation.cache import layers_of, slot_cache

    tokens, positions = (part.index_select(1, slot[None]) for part in (text.tokens, text.positions))
    one = Text(tokens, up_to(text, slot).mask, positions)
    cache = slot_cache(memory.cache, memory.cross_cache, slot, *text.tokens.shape)
    with attending_to_cache():
        logits = _logits(model, one, memory.encoded, cache, cache_position=slot[None])
    return logits[:, -1].clone(), layers_of(cache)[0]


def uncached(model: Any, text: Text, slot: Tensor, source: Source | None) -> Tensor:
    """The logits that `step` should give, from inputs that transformers' `generate` prepares."""
    inner = without_peft(model)
    inputs = _inputs(model, up_to(text, slot), source and encode(model, source))
    tokens = inputs.pop("decoder_input_ids" if source else "input_ids")
    inputs = inner.prepare_inputs_for_generation(
        tokens, **inputs, use_cache=False, is_first_iteration=True
    )
    if "logits_to_keep" in _parameters(model):
        logits: Tensor = inner(**inputs | {"logits_to_keep": slot[None]}).logits
        return logits[:, 0].clone()
    logits = inner(**inputs).logits
    return logits.index_select(1, slot[None])[:, 0]


def up_to(text: Text, slot: Tensor) -> Text:
    """The text with the slots after `slot` masked."""
    slots = torch.arange(text.mask.shape[1], device=slot.device)
    return text._replace(mask=text.mask & (slots <= slot))


def encode(model: Any, source: Source) -> Source:
    encoder, values = without_peft(model).get_encoder(), source.values
    if source.mask is None:
        output = encoder(values.to(encoder.dtype), return_dict=True)
    else:
        output = encoder(input_ids=values, attention_mask=source.mask.long(), return_dict=True)
    return source._replace(values=output.last_hidden_state)


def _logits(model: Any, text: Text, encoded: Source | None, cache: Any, **optional: Any) -> Tensor:
    parameters = _parameters(model)
    inputs = _inputs(model, text, encoded)
    inputs |= {name: value for name, value in optional.items() if name in parameters}
    inputs["cache" if "cache" in parameters else "past_key_values"] = cache
    logits: Tensor = without_peft(model)(**inputs, use_cache=True, return_dict=True).logits
    return logits


def _inputs(model: Any, text: Text, encoded: Source | None) -> dict[str, Any]:
    inputs: dict[str, Any] = {"input_ids": text.tokens, "attention_mask": text.mask.long()}
    if encoded is not None:
        inputs = {f"decoder_{name}": value for name, value in inputs.items()}
        output = transformers().modeling_outputs.BaseModelOutput(last_hidden_state=encoded.values)
        inputs["encoder_outputs"] = output
        inputs["attention_mask"] = None if encoded.mask is None else encoded.mask.long()
    elif "position_ids" in _parameters(model):
        inputs["position_ids"] = text.positions
    if getattr(without_peft(model).config.get_text_config(), "output_router_logits", False):
        inputs["output_router_logits"] = False
    return inputs


def _parameters(model: Any) -> set[str]:
    return set(inspect.signature(without_peft(model).forward).parameters)
