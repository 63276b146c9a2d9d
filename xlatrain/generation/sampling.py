"""Choosing each row's next token from its logits, inside the loop on the device.

The settings are tensors, so their values can change with no new compile.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from xlatrain.generation.settings import Settings

# exp() of a score this far below the greatest is 0 in fp32.
_SCORE_RANGE = 128.0
# These leave a threshold within 5e-7, which is fp32's own rounding of a score of 4.
_BISECTIONS = 28


class TokenSets(NamedTuple):
    """The tokens that `Settings` names: as ids, or as masks over the vocabulary. None if empty."""

    ends: Tensor | None
    forced_first: Tensor | None
    forced_last: Tensor | None
    suppressed: Tensor | None
    suppressed_first: Tensor | None
    languages: Tensor | None

    @classmethod
    def of(cls, settings: Settings) -> "TokenSets":
        sets = (getattr(settings, name) for name in cls._fields)
        return cls(*(torch.tensor(ids) if ids else None for ids in sets))


class Shaping(NamedTuple):
    """The numbers that reshape the distribution. One that has no effect is None."""

    repetition_penalty: Tensor | None
    temperature: Tensor | None
    top_k: Tensor | None
    top_p: Tensor | None
    min_p: Tensor | None

    @classmethod
    def of(cls, settings: Settings) -> "Shaping":
        samples = settings.do_sample
        used = {
            "repetition_penalty": settings.repetition_penalty != 1,
            "temperature": samples,
            "top_k": samples and settings.top_k > 0,
            "top_p": samples and settings.top_p < 1,
            "min_p": samples and settings.min_p > 0,
        }
        values = {name: torch.tensor(getattr(settings, name), dtype=torch.float32) for name in used}
        return cls(**{name: value if used[name] else None for name, value in values.items()})


class Limits(NamedTuple):
    """For each row, as [rows, 1]: how many tokens it gets, and whether its text has just one."""

    least: Tensor
    most: Tensor
    has_one_token: Tensor


def penalize(scores: Tensor, seen: Tensor, penalty: Tensor) -> Tensor:
    return torch.where(seen, torch.where(scores < 0, scores * penalty, scores / penalty), scores)


def constrain(scores: Tensor, count: Tensor, masks: TokenSets, limits: Limits) -> Tensor:
    """Force and forbid tokens, in transformers' order, after `count` new ones."""
    is_first = count == 0
    if masks.ends is not None:
        scores = scores.masked_fill(masks.ends & (count < limits.least), -math.inf)
    if masks.forced_first is not None:
        scores = _force(scores, masks.forced_first, is_first & limits.has_one_token)
        is_first = count == limits.has_one_token.long()
    if masks.forced_last is not None:
        scores = _force(scores, masks.forced_last, count + 1 == limits.most)
    if masks.suppressed is not None:
        scores = scores.masked_fill(masks.suppressed, -math.inf)
    if masks.suppressed_first is not None:
        scores = scores.masked_fill(masks.suppressed_first & is_first, -math.inf)
    return scores


def _force(scores: Tensor, tokens: Tensor, when: Tensor) -> Tensor:
    return torch.where(when, torch.zeros_like(scores).masked_fill(~tokens, -math.inf), scores)


def chances(scores: Tensor, shaping: Shaping) -> Tensor:
    """Each token's probability, times a factor for each row that makes the greatest 1."""
    assert shaping.temperature is not None
    scores = (scores - scores.amax(-1, keepdim=True)) / shaping.temperature
    weights = scores.exp()
    if shaping.top_k is not None:
        threshold = _threshold(scores, torch.ones_like(scores), shaping.top_k)
        weights = weights.masked_fill(scores < threshold, 0)
    if shaping.top_p is not None:
        threshold = _threshold(scores, weights, shaping.top_p * weights.sum(-1, keepdim=True))
        weights = weights.masked_fill(scores < threshold, 0)
    if shaping.min_p is not None:
        weights = weights.masked_fill((weights < shaping.min_p) & (scores < 0), 0)
    return weights


def _threshold(scores: Tensor, weights: Tensor, total: Tensor) -> Tensor:
    """The greatest score such that the tokens at or above it weigh `total`. No score is above 0.

    It bisects, as XLA's sort of a vocabulary can take longer than the whole model.
    """
    threshold = torch.full_like(scores[:, :1], -_SCORE_RANGE)
    for halvings in range(1, _BISECTIONS + 1):
        higher = threshold + _SCORE_RANGE / 2**halvings
        weight = weights.masked_fill(scores < higher, 0).sum(-1, keepdim=True)
        threshold = torch.where(weight >= total, higher, threshold)
    return threshold


def draw(weights: Tensor, uniform: Tensor) -> Tensor:
    """Pick a token for each row in proportion to `weights`, by a number from 0 to 1, [rows, 1]."""
    # A parallel sum can round so that it rises at a token of no weight, which must not be picked.
    reached = weights.cumsum(-1).masked_fill(weights == 0, -1)
    is_past = reached >= uniform * reached.amax(-1, keepdim=True)
    tokens = torch.arange(weights.shape[1], dtype=torch.int32, device=weights.device)
    return torch.where(is_past, tokens, weights.shape[1] - 1).amin(-1, keepdim=True).long()
