"""Laying prompts out in tensors of a few fixed shapes, on the host.

A causal model's text has these slots, where `.` is padding, `p` a prompt and `n` room:

    . . p p p n n n n n n n
    p p p p p n n n n n n n
    |-- width ----|

The prompts end together, as transformers wants them. Rounding `width` up adds slots on their
right, which new tokens overwrite, so the model sees what it would under transformers.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from xlatrain.errors import InputError
from xlatrain.generation import whisper
from xlatrain.generation.models import check_length, is_whisper, most_positions
from xlatrain.generation.passes import Source, Text
from xlatrain.generation.sampling import Limits, Shaping, TokenSets
from xlatrain.generation.settings import Settings
from xlatrain.hf.wrappers import without_peft
from xlatrain.seeding import derive
from xlatrain.trees import map_tensors

_LEAST_WIDTH, _LEAST_ROOM, _ROOM_STEP = 32, 16, 128


class Prompts(NamedTuple):
    """Padded prompts, with no mask for audio. `lengths` are what `max_length` counts of each."""

    values: Tensor
    mask: Tensor | None
    lengths: list[int]
    # Where a row's text must end, if it must.
    positions: int | None


class Reading(NamedTuple):
    """The input of the program that reads the prompts, with a row for each."""

    text: Text
    source: Source | None


class Plan(NamedTuple):
    """The input of the loop, with a row for each answer."""

    text: Text
    # The slot whose token the model is given first, and that of the first new token.
    start: Tensor
    first_new: Tensor
    limits: Limits
    token_sets: TokenSets
    shaping: Shaping
    # For sampling, a number from 0 to 1 for each new token.
    uniforms: Tensor | None


def pad_prompts(model: Any, prompts: Sequence[Any]) -> Prompts:
    """Pad lists of ids, or stack Whisper's clips. Each is then answered as if it were alone."""
    inner, positions = without_peft(model), most_positions(model)
    if is_whisper(model):
        clips = [whisper.clip(inner, torch.as_tensor(prompt)) for prompt in prompts]
        return Prompts(torch.stack(clips), None, [], positions)
    lengths = [len(prompt) for prompt in prompts]
    if min(lengths) == 0:
        raise InputError("A prompt has no tokens.")
    values = torch.zeros(len(prompts), max(lengths), dtype=torch.long)
    mask = torch.zeros_like(values, dtype=torch.bool)
    for row, (prompt, length) in enumerate(zip(prompts, lengths, strict=True)):
        slots = slice(length) if inner.config.is_encoder_decoder else slice(-length, None)
        values[row, slots], mask[row, slots] = torch.as_tensor(prompt), True
    return Prompts(values, mask, lengths, positions)


def lay_out(
    model: Any, prompts: Prompts, settings: Settings, seeds: Sequence[int], rows: int, width: int
) -> tuple[Reading, Plan]:
    """Pad `prompts` to `rows`, and to at least `width` tokens."""
    count, copies = len(prompts.values), settings.num_return_sequences
    tokens, mask, lengths, source = prompts.values, prompts.mask, prompts.lengths, None
    if mask is not None:
        _check_ids(model, tokens)
        width = _round_width(max(width, tokens.shape[1]), most_positions(model))
    if settings.prefix:
        source = Source(tokens, mask)
        if mask is not None:
            source = map_tensors(lambda t: F.pad(t, (0, width - t.shape[1])), source)
        tokens, width = torch.tensor(settings.prefix).expand(count, -1), len(settings.prefix)
        mask, lengths = torch.ones_like(tokens, dtype=torch.bool), [width] * count
    assert mask is not None

    least, most = torch.tensor([settings.new_tokens(n, prompts.positions) for n in lengths]).T
    room, first_new = _round_room(settings.room(prompts.positions)), tokens.shape[1]
    text = _text(tokens, mask, most, width + room)
    check_length(model, int(text.positions.max()) + 1)
    # An encoder-decoder's prefix goes through the loop, which can detect a language on the way.
    read = map_tensors(lambda t: t[:, : 1 if source else width], text)
    read = read._replace(mask=read.mask & (torch.arange(read.mask.shape[1]) < first_new))
    read = read._replace(positions=read.positions * read.mask)

    # Spare rows repeat the last prompt, and get no tokens.
    prompt_of = torch.arange(rows).clamp(max=count - 1)
    each = prompt_of.repeat_interleave(copies)
    is_real = torch.arange(len(each)) < count * copies
    limits = Limits(least[each], most[each] * is_real, torch.tensor(lengths)[each] == 1)
    return map_tensors(lambda t: t[prompt_of], Reading(read, source)), Plan(
        map_tensors(lambda t: t[each], text),
        torch.tensor(0 if source else first_new - 1),
        torch.tensor(first_new),
        map_tensors(lambda t: t[:, None], limits),
        TokenSets.of(settings),
        Shaping.of(settings),
        _uniforms(seeds, copies, len(each), room) if settings.do_sample else None,
    )


def _text(tokens: Tensor, mask: Tensor, most: Tensor, length: int) -> Text:
    room = length - tokens.shape[1]
    positions, added = (mask.cumsum(1) - 1) * mask, torch.arange(1, room + 1)
    # A row that has stopped runs on beside the others, and must not leave the model's positions.
    later = (positions[:, -1:] + added) * (added < most[:, None])
    mask = F.pad(mask, (0, room), value=True)
    return Text(F.pad(tokens, (0, room)), mask, torch.cat([positions, later], 1))


def _uniforms(seeds: Sequence[int], copies: int, rows: int, room: int) -> Tensor:
    """Drawn here, so that a seed gives the same answer in any batch, on any core and runtime."""
    uniforms = np.zeros((rows, room), np.float32)
    for row, seed in enumerate(derive(seed, copy) for seed in seeds for copy in range(copies)):
        np.random.default_rng(seed).random(dtype=np.float32, out=uniforms[row])
    return torch.from_numpy(1 - uniforms)


def _check_ids(model: Any, tokens: Tensor) -> None:
    size = getattr(without_peft(model).get_input_embeddings(), "num_embeddings", None)
    if size and (outside := tokens[(tokens < 0) | (tokens >= size)]).numel():
        raise InputError(
            f"A prompt has the token {int(outside[0])}, but the model's are numbered 0 to "
            f"{size - 1}. Use the model's own tokenizer."
        )


def _round_width(width: int, positions: int | None) -> int:
    rounded = max(_LEAST_WIDTH, _power_of_two(width))
    return min(rounded, positions) if positions and width <= positions else rounded


def _round_room(room: int) -> int:
    return min(max(_LEAST_ROOM, _power_of_two(room)), -(-room // _ROOM_STEP) * _ROOM_STEP)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
