"""Attention that keeps its scores and weights in the inputs' type, and takes any mask.

PyTorch's plain form upcasts both to fp32, and moving them is most of its time on a TPU.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_HIDDEN = -1e30


def lean_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float = 0.0
) -> Tensor:
    """`query` is scaled already. One that may see no key gives zeros, as in PyTorch."""
    key, value = (repeat_heads(tensor, query.shape[1]) for tensor in (key, value))
    scores, has_keys = torch.einsum("bhqd,bhkd->bhqk", query, key).float(), None
    if mask is not None and mask.dtype == torch.bool:
        scores, has_keys = scores.masked_fill(~mask, _HIDDEN), mask.any(-1, keepdim=True)
    elif mask is not None:
        # Softmax ignores this shift. Without it, a large bias would round the scores away.
        shift = mask.detach().amax(-1, keepdim=True).float()
        has_keys = shift != -math.inf
        scores = torch.where(has_keys, scores + mask - shift, 0)
    weights = F.dropout(_Softmax.apply(scores.to(query.dtype)), dropout)
    output = torch.einsum("bhqk,bhkd->bhqd", weights, value)
    return output if has_keys is None else output.masked_fill(~has_keys, 0)


def repeat_heads(tensor: Tensor, heads: int) -> Tensor:
    """Repeat each of a key's or value's heads, to make `heads`."""
    times = heads // tensor.shape[1]
    return tensor if times == 1 else tensor[:, :, None].expand(-1, -1, times, -1, -1).flatten(1, 2)


class _Softmax(torch.autograd.Function):
    """Computes in fp32, and keeps only its result, in the input's type."""

    @staticmethod
    def forward(context: Any, scores: Tensor) -> Tensor:
        powers = (scores.float() - scores.amax(-1, keepdim=True).float()).exp()
        weights = (powers / powers.sum(-1, keepdim=True)).to(scores.dtype)
        context.save_for_backward(weights)
        return weights

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        weights = context.saved_tensors[0].float()
        products = weights * gradients[0].float()
        return (products - weights * products.sum(-1, keepdim=True)).to(gradients[0].dtype)
