"""Attention in as few passes over its scores as plain operations allow. It takes any mask.

PyTorch's plain form upcasts the scores to fp32, searches them for hidden rows, normalizes them,
and repeats grouped keys and values. Moving all that is most of its time.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from xlatrain.backends.fixes.reductions import finite_amax

_HIDDEN = -1e30


def lean_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float = 0.0
) -> Tensor:
    """`query` is scaled already. One that may see no key gives zeros, as in PyTorch."""

    def product(equation: str, by_query: Tensor, by_key: Tensor) -> Tensor:
        """The heads that share a key's head count as one, with all of their queries."""
        grouped = by_query.reshape(*key.shape[:2], -1, by_query.shape[3])
        return torch.einsum(equation, grouped, by_key).reshape(*query.shape[:3], -1).float()

    scores, has_keys = product("bhqd,bhkd->bhqk", query, key), None
    if mask is not None and mask.dtype == torch.bool:
        scores, has_keys = scores.masked_fill(~mask, _HIDDEN), mask.any(-1, keepdim=True)
    elif mask is not None:
        # Softmax ignores this shift. Without it, a large bias would round the scores away.
        shift = mask.detach().amax(-1, keepdim=True).float()
        has_keys = shift != -math.inf
        scores = torch.where(has_keys, scores + mask - shift, 0)
    powers, totals = _Powers.apply(scores.to(query.dtype))
    # Dividing the output, and not the powers, saves a pass forward and another backward.
    output = product("bhqk,bhkd->bhqd", F.dropout(powers, dropout), value) / totals
    return (output if has_keys is None else output.masked_fill(~has_keys, 0)).to(query.dtype)


class _Powers(torch.autograd.Function):
    """Softmax's numerators, in the input's type, and its denominators, in fp32.

    Both are scaled by a row's largest, which cancels in their ratio and so needs no gradient.
    """

    @staticmethod
    def forward(context: Any, scores: Tensor) -> tuple[Tensor, Tensor]:
        powers = (scores.float() - finite_amax(scores).float()).exp().to(scores.dtype)
        totals = powers.float().sum(-1, keepdim=True)
        context.save_for_backward(powers, totals)
        return powers, totals

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        (powers, totals), (by_power, by_total) = context.saved_tensors, gradients
        products = powers.float() * by_power.float()
        if powers.dtype != torch.float32 and not torch.is_grad_enabled():
            # The same in exact arithmetic. But only this cancels the rounding of `by_power`.
            by_total = -products.sum(-1, keepdim=True) / totals
        return (products + powers.float() * by_total).to(powers.dtype)
