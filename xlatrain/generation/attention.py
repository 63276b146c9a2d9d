"""Attention for one new token, which reads the cache once and makes no copy of it.

PyTorch's plain form scales the keys, and transformers repeats them for each head of a group.
Either would write more than the whole cache at every token.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from xlatrain.backends.attention.choice import is_ordinary, scaled

_HIDDEN = -1e30


@contextmanager
def attending_to_cache() -> Iterator[None]:
    """Around a pass over one token. The caller keeps other threads from tracing meanwhile."""
    sdpa: Any = sys.modules["transformers.integrations.sdpa_attention"]
    before, sdpa.use_gqa_in_sdpa = sdpa.use_gqa_in_sdpa, lambda *_, **__: True
    try:
        with _OneQuery():
            yield
    finally:
        sdpa.use_gqa_in_sdpa = before


class _OneQuery(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        output = _by_groups(*args, **kwargs) if function is F.scaled_dot_product_attention else None
        return function(*args, **kwargs) if output is None else output


def _by_groups(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """Treat the heads that share keys as that many queries. None leaves the call to PyTorch."""
    if query.shape[-2] != 1 or query.ndim != 4 or dropout_p or is_causal:
        return None
    query, key, mask = scaled(query, scale).to(value.dtype), key.to(value.dtype), attn_mask
    is_grouped = enable_gqa or key.shape[1] == 1
    if not is_ordinary(query, key, value, mask, False, is_grouped, value.dtype):
        return None
    (rows, heads, _, _), (_, groups, slots, _) = query.shape, key.shape
    # Rows and groups share an axis, as they do in the cache.
    query, key, value = (t.reshape(rows * groups, -1, t.shape[-1]) for t in (query, key, value))
    scores = torch.bmm(query, key.mT).float().view(rows, heads, 1, slots)
    if mask is not None:
        scores = scores.masked_fill(~mask, _HIDDEN) if mask.dtype == torch.bool else scores + mask
    weights = scores.softmax(-1).to(value.dtype).view(rows * groups, -1, slots)
    output = torch.bmm(weights, value).view(rows, heads, 1, -1)
    if mask is None or mask.dtype != torch.bool:
        return output
    return output.masked_fill(~mask.any(-1, keepdim=True), 0)  # As PyTorch does.
