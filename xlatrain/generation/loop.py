"""The loop that runs on the device: one token for every row, until all rows have stopped."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from xlatrain.backends.protocols import Compiler, Graph
from xlatrain.compiled.asserts import Asserts
from xlatrain.compiled.state import NamedState
from xlatrain.generation import whisper
from xlatrain.generation.batches import Plan
from xlatrain.generation.passes import Memory, Text
from xlatrain.generation.sampling import TokenSets, chances, constrain, draw, penalize
from xlatrain.trees import Tree, map_tensors


class Decoded(NamedTuple):
    """The whole text as [rows, slots], and how many of each row's new tokens count."""

    tokens: Tensor
    counts: Tensor
    # Whether a row was to be sampled from scores that are no distribution.
    is_invalid: Tensor
    asserts: Asserts


class _Carry(NamedTuple):
    goes_on: Tensor
    slot: Tensor
    is_running: Tensor
    # For the repetition penalty, which tokens each row has, as [rows, vocabulary].
    seen: Tensor | None
    decoded: Decoded
    cache: Tree


class _Fixed(NamedTuple):
    state: NamedState
    memory: Memory
    plan: Plan
    masks: TokenSets


def decode(
    backend: Compiler,
    step: Graph,
    state: NamedState,
    memory: Memory,
    plan: Plan,
    pin_rows: Callable[[Tree], Tree],
) -> tuple[Tree, Decoded]:
    """In a trace: follow `plan`, and give the last cache and the text.

    `step` is (state, text, slot, memory) -> ((logits, cache), device-side asserts).
    """
    (logits, _), asserts = step.result_placeholders()
    device = backend.device()
    vocabulary = torch.arange(logits.shape[1], device=device)

    def zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=device)

    def one_token(carry: _Carry, fixed: _Fixed) -> _Carry:
        text = fixed.plan.text._replace(tokens=carry.decoded.tokens)
        memory = fixed.memory._replace(cache=carry.cache)
        (logits, cache), asserts = step(fixed.state, text, carry.slot, memory, seed=carry.slot)
        return _add_token(carry._replace(cache=pin_rows(cache)), fixed, logits.float(), asserts)

    is_running = plan.limits.most > 0
    no_faults = map_tensors(lambda like: zeros(like.shape, like.dtype), asserts)
    counts = torch.zeros_like(plan.limits.most)
    decoded = Decoded(plan.text.tokens, counts, zeros((), torch.bool), no_faults)
    is_penalized = plan.shaping.repetition_penalty is not None
    seen = _seen_before(plan.text, plan.start, len(vocabulary)) if is_penalized else None
    masks = map_tensors(lambda ids: (vocabulary == ids[:, None]).any(0), plan.token_sets)
    last = backend.repeat_while(
        one_token,
        _Carry(is_running.any(), plan.start, is_running, seen, decoded, pin_rows(memory.cache)),
        _Fixed(state, memory._replace(cache=None), plan, masks),
    )
    return pin_rows(last.cache), last.decoded


def _seen_before(text: Text, slot: Tensor, size: int) -> Tensor:
    is_before = text.mask & (torch.arange(text.mask.shape[1], device=slot.device) < slot)
    counts = torch.zeros(len(is_before), size, device=slot.device)
    counted = is_before & (text.tokens < size)
    return counts.scatter_add(1, text.tokens * counted, counted.float()) > 0


def _add_token(carry: _Carry, fixed: _Fixed, logits: Tensor, asserts: Asserts) -> _Carry:
    plan, masks, (tokens, counts, is_invalid, faults) = fixed.plan, fixed.masks, carry.decoded
    slot, seen, scores = carry.slot + 1, carry.seen, logits
    count = slot - plan.first_new  # Negative within an encoder-decoder's prefix.
    is_new = carry.is_running & (count >= 0)

    if seen is not None and plan.shaping.repetition_penalty is not None:
        vocabulary = torch.arange(logits.shape[1], device=slot.device)
        seen = seen | (vocabulary == tokens.index_select(1, carry.slot[None]))
        scores = penalize(scores, seen, plan.shaping.repetition_penalty)
    scores = constrain(scores, count, masks, plan.limits)
    if plan.uniforms is None:
        chosen = scores.argmax(-1, keepdim=True)
    else:
        weights = chances(scores, plan.shaping)
        chosen = draw(weights, plan.uniforms.index_select(1, count.clamp(min=0)[None]))
        is_invalid = is_invalid | (weights.isnan() & is_new).any()

    given = tokens.index_select(1, slot[None])
    if masks.languages is not None:
        language = logits.masked_fill(~masks.languages, -math.inf).argmax(-1, keepdim=True)
        given = torch.where(given == whisper.DETECTED, language, given)
    chosen = torch.where(count < 0, given, chosen)
    tokens = torch.where(torch.arange(tokens.shape[1], device=slot.device) == slot, chosen, tokens)

    is_running = carry.is_running & (count + 1 < plan.limits.most)
    if plan.token_sets.ends is not None:
        is_running = is_running & ~(is_new & (chosen == plan.token_sets.ends).any(1, keepdim=True))
    faults = {kind: torch.where(old != 0, old, asserts[kind]) for kind, old in faults.items()}
    decoded = Decoded(tokens, counts + is_new.long(), is_invalid, faults)
    return _Carry(is_running.any(), slot, is_running, seen, decoded, carry.cache)
